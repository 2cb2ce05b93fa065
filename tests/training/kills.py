"""Kills a run again and again, resumes it each time, and compares it with a straight run."""

import contextlib
import itertools
import os
import signal
import subprocess
import sys
import time

import psutil

from tests import runs

MOMENTS = ("cache", "save", "launcher", "step")


def start(words, log):
    with log.open("w") as file:
        command = [sys.executable, "-m", "ultravox.train", *words]
        return subprocess.Popen(command, stderr=file, stdout=file, start_new_session=True)


def wait_until(condition, process, log):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline, log.read_text()
        time.sleep(0.001)


def steps_logged(folder):
    with contextlib.suppress(FileNotFoundError):
        return (folder / "metrics.jsonl").read_text().count('"loss"')
    return 0


def assert_all_end(processes):
    deadline = time.monotonic() + 20
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline, f"{process} was left behind"
                time.sleep(0.05)


def kill_once(moment, words, folder, cache, log):
    def entries():
        return sum(1 for _ in cache.glob("frozen/*/*.entry"))

    cached, steps = entries(), steps_logged(folder)
    process = start(words, log)
    try:
        if moment == "cache":
            wait_until(lambda: entries() > cached, process, log)
        else:
            wait_until(lambda: steps_logged(folder) > steps, process, log)
        family = psutil.Process(process.pid).children(recursive=True)
        if moment == "save":
            wait_until(lambda: any(folder.glob("*-work/*/checkpoint-*.partial/config.json")), process, log)
        (os.kill if moment == "launcher" else os.killpg)(process.pid, signal.SIGKILL)
        process.wait()
        assert_all_end(family)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    if moment == "cache":
        assert steps_logged(folder) == 0, "the kill came after the cache had filled"


def assert_kills_change_nothing(kills, rows, tmp_path, **options):
    steps = 6 * kills
    options |= runs.KL | {"text_model_lora_config": {"r": 2}, "max_dropped_frames": 7, "max_steps": steps, "lr": 1e-3}
    options |= {"save_steps": 2, "cache_max_gb": 1, "resume": True}

    def words(name):
        return runs.flags(tmp_path / name, rows, cache_dir=tmp_path / f"{name}-cache", **options)

    early = ["cache"] * max(kills // 7, 1)
    for moment in itertools.islice(itertools.chain(early, itertools.cycle(MOMENTS[1:])), kills):
        kill_once(moment, words("killed"), tmp_path / "killed", tmp_path / "killed-cache", tmp_path / "log")
    for name in ("killed", "straight"):
        result = runs.command("train", *words(name))
        assert result.returncode == 0, result.stderr
    runs.assert_same_bits(tmp_path / "killed", tmp_path / "straight")
    assert runs.logged_steps(tmp_path / "killed") == list(range(1, steps + 1))
    assert runs.figures(tmp_path / "killed") == runs.figures(tmp_path / "straight")
