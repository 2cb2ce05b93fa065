"""Profiles a few steps: a torch trace, and a table of where their time went."""

import contextlib
import logging
import time
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TypeVar

import torch

from ultravox.runtime.durable_files import explained_write_errors, write_atomically
from ultravox.runtime.phases import timed_phases

log = logging.getLogger(__name__)

Batch = TypeVar("Batch")

# The first steps start workers, compile and allocate.
_UNTYPICAL_STEPS = 2
_PHASES = {
    "data": "Waiting for data",
    "encoder": "Encoder",
    "teacher": "Teacher",
    "student": "Student, and all of the backward pass",
    "loss": "Head and loss",
    "optimizer": "Optimizer",
}


def _table(seconds: dict[str, float], total: float, steps: int) -> str:
    parts = {label: seconds[name] for name, label in _PHASES.items()}
    parts |= {"Logging, validating, saving and the rest": total - sum(parts.values()), "Whole step": total}
    lines = [f"| {label} | {1000 * spent / steps:.1f} | {spent / total:.0%} |\n" for label, spent in parts.items()]
    return "".join([f"| Mean of {steps} step(s) | ms | Share |\n", "|---|---|---|\n", *lines])


def profiled(batches: Iterator[Batch], steps_left: int, count: int, folder: Path) -> Generator[Batch, None, None]:
    """`batches`, with the steps that take `count` of them profiled. Close it after the last step."""
    count, taken = min(count, steps_left), 0
    for _ in range(min(_UNTYPICAL_STEPS, steps_left - count) if count else 0):
        yield next(batches)
    if count:
        with contextlib.ExitStack() as stack:
            trace, seconds = stack.enter_context(torch.profiler.profile()), stack.enter_context(timed_phases())
            began = time.perf_counter()
            try:
                for taken in range(1, count + 1):  # noqa: B007
                    yield next(batches)
            finally:  # the run's last step asks for no more batches
                table = _table(seconds, time.perf_counter() - began, taken)
                stack.close()
                with explained_write_errors(folder / "trace.json"):
                    folder.mkdir(exist_ok=True)
                    trace.export_chrome_trace(str(folder / "trace.json"))
                write_atomically(folder / "steps.md", table)
                log.info("Wrote trace.json and this table in %s:\n%s", folder, table)
    yield from batches
