"""The loader under a container's limits, and with workers that die."""

import json
import os
import resource
import signal

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import runs
from tests.recordings import manifest
from ultravox.data.mix import evening_moves
from ultravox.model.input_errors import InputError
from ultravox.runtime.prefetch import prefetch
from ultravox.training.batching.examples import ExampleMaker


def tensors(count):
    kinds = (torch.bfloat16, torch.bool, torch.int64)
    made = [torch.full((3, index % 50), index % 2).to(kinds[index % 3]).T for index in range(count)]
    return {"many": made, "large": torch.arange(20_000_000 * (count > 100), dtype=torch.int32), "one": torch.tensor(7)}


def test_a_batch_of_any_size_takes_no_shared_memory_and_no_more_files():
    files = []
    for count, batch in zip((1, 3000), prefetch(tensors, (1, 3000), workers=1), strict=True):
        files.append(psutil.Process().num_fds())
        torch.testing.assert_close(batch, tensors(count), rtol=0, atol=0)
        assert not batch["large"].is_shared()
        assert len({tensor.untyped_storage().data_ptr() for tensor in [*batch["many"], batch["large"]]}) == 1
    assert files[0] == files[1]


def test_cached_distillation_of_256_rows_a_step_trains_with_1024_open_files(tmp_path):
    keys = runs.KL | {"batch_size": 16, "grad_accum_steps": 16, "num_workers": 2, "cache_max_gb": 1}
    rows, limits = manifest(tmp_path / "data", 32), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        run = runs.train(tmp_path / "run", json.dumps({"name": rows, "weight": 8}), **keys, cache_dir=tmp_path / "kept")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert runs.figures(run, "samples") == [256, 512, 768, 1024]


@pytest.mark.parametrize("deaths", [1, 3])
def test_a_dead_worker_loses_no_finished_step(deaths, rows, tmp_path, monkeypatch, log):
    keys, batch = {"num_workers": 1, "max_steps": 5}, ExampleMaker.batch
    straight = runs.train(tmp_path / "straight", rows, **keys)

    def die_in_the_second_pass(maker, own):
        if own[0].pass_number == 1 and (count := len(list(tmp_path.glob("death-*")))) < deaths:
            (tmp_path / f"death-{count}").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return batch(maker, own)

    monkeypatch.setattr(ExampleMaker, "batch", die_in_the_second_pass)
    if deaths == 3:
        with pytest.raises(InputError, match="3 loader workers in a row died"):
            runs.train(tmp_path / "run", rows, **keys)
        assert [path.name for path in tmp_path.glob("run/checkpoint-*")] == ["checkpoint-3"]
    runs.assert_same_bits(runs.train(tmp_path / "run", rows, **keys, resume=True), straight)
    assert log.text.count("A loader worker died") == deaths


def test_a_workers_own_error_is_raised_with_its_traceback():
    with pytest.raises(RuntimeError, match=r"(?s)loader worker failed.*ZeroDivisionError"):
        list(prefetch(lambda item: 1 / item, [1, 0], workers=1))


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(st.lists(st.floats(0.5, 30), max_size=12), min_size=2, max_size=8))
def test_moving_streamed_rows_leaves_the_ranks_within_a_row_of_each_other(costs):
    loads, moves = np.array([sum(own) for own in costs], float), evening_moves(costs)
    before = loads.max()
    for giver, place, taker in moves:
        loads[[giver, taker]] += -costs[giver][place], costs[giver][place]
    assert len({move[:2] for move in moves}) == len(moves) and loads.max() <= before
    assert loads.max() - loads.min() <= 2 * max(map(max, filter(None, costs)), default=0) + 0.02 * before
