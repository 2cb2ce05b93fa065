"""Names the parts of a step, so that a profile can say where its time went. Otherwise the names cost nothing."""

import collections
import contextlib
import contextvars
import time
from collections.abc import Iterator

import torch

_SECONDS: contextvars.ContextVar[dict[str, float] | None] = contextvars.ContextVar("phase_seconds", default=None)


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


@contextlib.contextmanager
def phase(name: str) -> Iterator[None]:
    """Phases do not nest."""
    if (seconds := _SECONDS.get()) is None:
        yield
        return
    began = _now()
    with torch.profiler.record_function(name):
        yield
        seconds[name] += _now() - began


@contextlib.contextmanager
def timed_phases() -> Iterator[dict[str, float]]:
    """Yields the seconds spent in each phase so far."""
    seconds: dict[str, float] = collections.defaultdict(float)
    token = _SECONDS.set(seconds)
    try:
        yield seconds
    finally:
        _SECONDS.reset(token)
