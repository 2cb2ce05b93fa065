"""Signals and dying processes. ULTRAVOX_TEST_KILLS=20 is the long form."""

import os
import signal

import psutil
import pytest

from tests import runs
from tests.recordings import manifest
from tests.training import kills
from ultravox.model.input_errors import InputError

KILLS = int(os.environ.get("ULTRAVOX_TEST_KILLS", "4"))
FSDP = {"use_fsdp": True, "batch_size": 4}


@pytest.mark.parametrize("backend", ["one_process", "fsdp"])
def test_kills_and_resumes_end_in_the_bits_of_a_straight_run(backend, tmp_path):
    rows = manifest(tmp_path / "data", 45 * KILLS)
    kills.assert_kills_change_nothing(KILLS, rows, tmp_path, **(FSDP if backend == "fsdp" else {"num_workers": 1}))


@pytest.fixture
def running(rows, tmp_path):
    process = kills.start(
        runs.flags(tmp_path / "run", rows, **FSDP, max_steps=100_000, num_workers=1), tmp_path / "log"
    )
    try:
        kills.wait_until(lambda: kills.steps_logged(tmp_path / "run") > 1, process, tmp_path / "log")
        family = psutil.Process(process.pid).children(recursive=True)
        yield process
        kills.assert_all_end(family)
    finally:
        process.kill()


def test_a_second_run_is_refused_and_sigterm_saves_the_last_step(running, rows, tmp_path):
    with pytest.raises(InputError, match="Another command is using"):
        runs.train(tmp_path / "run", rows, resume=True)
    os.killpg(running.pid, signal.SIGTERM)
    assert running.wait(60) == 143
    assert [path.name for path in tmp_path.glob("run/checkpoint-*")] == [
        f"checkpoint-{runs.logged_steps(tmp_path / 'run')[-1]}"
    ]


def test_when_one_rank_dies_the_run_ends_with_its_error(running, tmp_path):
    ranks = {child.environ()["RANK"]: child for child in psutil.Process(running.pid).children()}
    ranks["1"].kill()
    assert running.wait(60) == 137
    assert "rank 1 was killed by SIGKILL" in (tmp_path / "log").read_text()
    assert "Traceback" not in (tmp_path / "log").read_text()
