"""Starts the ranks of a run on this machine, and leaves none behind."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from ultravox.cli.terminal import ERROR_FILE_VARIABLE, RankFailed
from ultravox.model.input_errors import InputError
from ultravox.runtime.cores import threads_for_each_of
from ultravox.runtime.stopping import STOPPED_STATUS, Stopped, handling_sigterm

RENDEZVOUS_VARIABLE = "ULTRAVOX_RENDEZVOUS"
_LAUNCHER_VARIABLE = "ULTRAVOX_LAUNCHER_PID"
_POLL_SECONDS = 0.05


def started_by_launcher() -> bool:
    """Whether torchrun, accelerate, srun or `launch` made this process one of several ranks."""
    return os.environ.keys() >= {"RANK", "WORLD_SIZE"} or int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1


def exit_with_launcher() -> None:
    """A rank that outlived its launcher would go on holding the run folder and the device."""
    if not os.environ.keys() & {_LAUNCHER_VARIABLE, "TORCHELASTIC_RUN_ID"}:
        return  # the parent may be a shell that is free to exit, and Slurm ends its own tasks
    exit_with_parent(int(os.environ.get(_LAUNCHER_VARIABLE, os.getppid())))


def exit_with_parent(parent: int) -> None:
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(2 * _POLL_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def launch(python_arguments: Sequence[str], count: int) -> None:
    """Run `python ARGUMENTS` as `count` ranks that meet through a file and talk over loopback. Raises their error."""
    with tempfile.TemporaryDirectory(prefix="ultravox-ranks-") as scratch:
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        shared = {
            "GLOO_SOCKET_IFNAME": loopback,
            "NCCL_SOCKET_IFNAME": loopback,
            **os.environ,
            **threads_for_each_of(count),
            "WORLD_SIZE": str(count),
            "LOCAL_WORLD_SIZE": str(count),
            "MASTER_ADDR": "127.0.0.1",
            RENDEZVOUS_VARIABLE: f"file://{scratch}/rendezvous",
            _LAUNCHER_VARIABLE: str(os.getpid()),
        }
        errors = [Path(scratch) / f"error-{rank}" for rank in range(count)]
        ranks = [
            subprocess.Popen(
                [sys.executable, *python_arguments],
                env={**shared, "RANK": str(rank), "LOCAL_RANK": str(rank), ERROR_FILE_VARIABLE: str(errors[rank])},
            )
            for rank in range(count)
        ]

        def pass_on(*_: object) -> None:
            for process in ranks:
                process.terminate()

        try:
            with handling_sigterm(pass_on):
                _supervise(ranks, errors)
        finally:
            for process in ranks:
                process.kill()
                process.wait()


def _supervise(ranks: list[subprocess.Popen[bytes]], errors: list[Path]) -> None:
    while True:
        statuses = [process.poll() for process in ranks]
        if killed := [rank for rank, status in enumerate(statuses) if status is not None and status < 0]:
            cause = signal.Signals(-ranks[killed[0]].returncode)
            advice = "To continue, run the command again (train with --resume)."
            raise RankFailed(f"error: rank {killed[0]} was killed by {cause.name}. {advice}", 128 + cause)
        if failed := [rank for rank, status in enumerate(statuses) if status not in (None, 0, STOPPED_STATUS)]:
            # The earliest error is the cause; later ones only say that a peer went away.
            written = sorted((file for file in errors if file.exists()), key=lambda file: file.stat().st_mtime_ns)
            if not written:
                status = ranks[failed[0]].returncode
                raise RankFailed(f"error: rank {failed[0]} exited with status {status}.", status)
            message = written[0].read_text(encoding="utf-8")
            raise (
                InputError(message.removeprefix("error: ")) if message.startswith("error:") else RankFailed(message, 1)
            )
        if None not in statuses:
            if STOPPED_STATUS in statuses:
                raise Stopped
            return
        time.sleep(_POLL_SECONDS)
