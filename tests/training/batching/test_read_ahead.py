"""Streams are read beside the steps, and give the same rows."""

import json
import os
import pickle
import signal
import time

import psutil
import pytest
import torch

from tests.data.formats import write_tar
from tests.training.batching import slow_streams
from tests.training.batching.slow_streams import lines, mix_of
from ultravox.cli.launcher import launch
from ultravox.runtime.ranks import Ranks
from ultravox.runtime.stopping import Stopped, stop_on_sigterm
from ultravox.training.batching.loader import Loader

ALONE = Ranks(torch.device("cpu"))


@pytest.fixture(scope="module")
def shard(tmp_path_factory):
    """Four blocks, so 16 steps of 64 rows."""
    path = tmp_path_factory.mktemp("stream") / "0.tar"
    write_tar(path, [{"audio": {"bytes": b"clip"}, "text": f"{row} " * (row % 90)} for row in range(1024)])
    return path


def wait_for(file):
    deadline = time.monotonic() + 30
    while not file.exists():
        assert time.monotonic() < deadline, "nothing was read ahead"
        time.sleep(0.01)


@pytest.mark.parametrize("workers", [0, 1])
def test_slow_blocks_are_read_while_a_step_runs(workers, shard, tmp_path):
    def hinder(block):
        time.sleep(0.5 * (block == 1))
        (tmp_path / str(block)).touch()

    with Loader(ALONE, workers).open(lines, mix_of(shard, hinder=hinder), range(16)) as batches:
        taken = [next(batches)]
        wait_for(tmp_path / "2")  # the first step is still running
        assert not (tmp_path / "3").exists(), "the rows that are held have a limit"
        taken += batches
    plain = mix_of(shard)
    assert taken == [lines(plain.rows(step)) for step in range(16)]


def test_a_read_that_hangs_delays_no_earlier_step_no_other_loader_and_no_stop(shard, tmp_path):
    def hinder(block):
        if block == 2:
            (tmp_path / "hanging").touch()
            time.sleep(60)

    before, began = psutil.Process().children(), time.monotonic()
    with Loader(ALONE, 1).open(lines, mix_of(shard, hinder=hinder), range(16)) as batches:
        taken = [next(batches)]
        wait_for(tmp_path / "hanging")
        taken += [next(batches) for _ in range(3)]
        with Loader(ALONE, 1).open(lines, mix_of(shard), range(4)) as meanwhile:  # as validation does
            assert list(meanwhile) == taken
    assert time.monotonic() - began < 30
    assert psutil.Process().children() == before


@pytest.mark.parametrize("workers", [0, 1])
def test_sigterm_ends_the_wait_for_a_read_that_hangs(workers, shard):
    mix, taken = mix_of(shard, hinder=lambda block: time.sleep(60 * (block == 1))), []
    opened = Loader(ALONE, workers).open(lines, mix, range(16))
    with pytest.raises(Stopped), stop_on_sigterm() as stop, stop.deferred(), opened as batches:
        taken.append(next(batches))
        os.kill(os.getpid(), signal.SIGTERM)
        taken.extend(batches)
    assert 1 <= len(taken) <= 4


def test_readers_and_their_parent_do_not_move_each_others_place_in_a_shard(shard):
    mix, plain = mix_of(shard), mix_of(shard)
    wanted = [plain.rows(step) for step in range(4, 12)]
    mix.rows(0)  # as a survey does, which leaves the shard open at its second block
    for _ in range(2):  # the warm start, and then the steps
        with Loader(ALONE, 0).open(list, mix, range(4, 12)) as batches:
            assert list(batches) == wanted
    assert pickle.loads(pickle.dumps(mix)).rows(4) == wanted[0]
    assert mix.rows(4) == wanted[0]


def test_two_ranks_take_every_step_before_a_failed_block_and_then_stop_together(shard):
    launch([slow_streams.__file__, str(shard)], 2)
    first, second = (json.loads(shard.with_name(f"{rank}.json").read_text()) for rank in range(2))
    assert first["error"] == second["error"] and "the line went dead" in first["error"]
    plain = [mix_of(shard) for _ in range(2)]
    wanted = [sorted(lines(plain[0].rows(step, 0, 2) + plain[1].rows(step, 1, 2))) for step in range(8)]
    assert [sorted(one + other) for one, other in zip(first["batches"], second["batches"], strict=True)] == wanted
