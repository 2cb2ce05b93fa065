"""Maps a function over items in worker processes, in order and a few items ahead."""

import os
import signal
import sys
from collections.abc import Callable, Generator, Iterable
from typing import Any, TypeVar

import torch

from ultravox.cli.launcher import exit_with_parent

Item = TypeVar("Item")
Result = TypeVar("Result")


class _Mapper(torch.utils.data.Dataset[Any]):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function

    def __getitem__(self, item: Any) -> Any:
        return self.function(item)


def _unchanged(value: Any) -> Any:
    return value


def _report_unless_hung_up(kind: type[BaseException], *details: Any) -> None:
    """A parent that is killed while it fetches a batch is the launcher's to report."""
    if not issubclass(kind, ConnectionError | EOFError):
        sys.__excepthook__(kind, *details)


def _start_worker(_worker: int) -> None:
    sys.excepthook = _report_unless_hung_up
    # A scheduler signals the whole job, and the run needs its workers until it has saved.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    exit_with_parent(os.getppid())


def prefetch(function: Callable[[Item], Result], items: Iterable[Item], workers: int) -> Generator[Result, None, None]:
    """Close the generator when done with it: its workers ignore the signal that Python would end them with."""
    if workers == 0:
        yield from map(function, items)
        return
    loader = torch.utils.data.DataLoader(
        _Mapper(function),
        batch_size=None,
        sampler=items,
        num_workers=workers,
        collate_fn=_unchanged,
        worker_init_fn=_start_worker,
        multiprocessing_context="fork" if sys.platform == "linux" else None,
    )
    results: Any = iter(loader)
    try:
        yield from results
    finally:
        results._shutdown_workers()
        for worker in results._workers:
            worker.kill()
