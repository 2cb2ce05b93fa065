"""Maps a function over items in worker processes, in order and a few items ahead. A worker that dies is replaced."""

import collections
import contextlib
import gc
import itertools
import logging
import multiprocessing
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

import torch

from ultravox.cli.launcher import exit_with_parent
from ultravox.model.input_errors import InputError
from ultravox.runtime.flat_messages import receive, send

log = logging.getLogger(__name__)

Item = TypeVar("Item")
Result = TypeVar("Result")

_ITEMS_AHEAD = 2
_TRIES = 3
_POLL_SECONDS = 0.2


def _serve(function: Callable[[Any], Any], connection: socket.socket, parent: int) -> None:
    # A scheduler or a terminal signals the whole job, and the run needs its workers until it has saved.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    exit_with_parent(parent)
    gc.freeze()  # freeing a GPU tensor of the parent would crash a forked process
    torch.set_num_threads(1)
    with contextlib.suppress(EOFError, ConnectionError), connection.makefile("rwb") as stream:
        while True:
            item = receive(stream)
            try:
                reply: tuple[Any, Any] = function(item), None
            except InputError as error:
                reply = None, error
            except Exception:
                reply = None, RuntimeError(f"A loader worker failed:\n{traceback.format_exc()}")
            send(stream, reply)


class _Worker:
    """A process, and the thread that talks to it, so that neither side can wait on the other's full socket."""

    def __init__(self, function: Callable[[Any], Any], device: torch.device | None) -> None:
        self._gpu = device if device is not None and device.type == "cuda" else None
        own, theirs = socket.socketpair()
        context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else None)
        with own, theirs:
            self.process = context.Process(target=_serve, args=(function, theirs, os.getpid()), daemon=True)
            self.process.start()
            self._stream = own.makefile("rwb")
        self._thread = ThreadPoolExecutor(1)

    def _ask(self, item: Any) -> Any:
        send(self._stream, item)
        with torch.cuda.device(self._gpu) if self._gpu else contextlib.nullcontext():
            return receive(self._stream, pinned=self._gpu is not None)

    def submit(self, item: Any) -> Future[Any]:
        return self._thread.submit(self._ask, item)

    def end(self) -> None:
        self.process.kill()
        self.process.join()
        self._thread.shutdown(cancel_futures=True)
        with contextlib.suppress(OSError):  # it may hold bytes for a worker that is gone
            self._stream.close()


def prefetch(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    workers: int,
    device: torch.device | None = None,
    ahead: int = _ITEMS_AHEAD,
    while_waiting: Callable[[], None] | None = None,
) -> Generator[Result, None, None]:
    """Close the generator when done with it, which ends the workers.

    The results are bound for `device`. Each worker goes on for `ahead` items beyond the one that was last taken.
    `while_waiting` may raise, to end a long wait.
    """
    if workers == 0:
        yield from map(function, items)
        return
    pool: list[_Worker] = []
    pending: collections.deque[list[Any]] = collections.deque()  # a worker's place, its item, and the reply to come

    def first_result() -> Result:
        place = pending[0][0]
        for _ in range(_TRIES):
            while while_waiting and not wait([pending[0][2]], _POLL_SECONDS).done:
                while_waiting()
            try:
                result, error = pending[0][2].result()
            except (EOFError, ConnectionError):
                pool[place].end()
                status = pool[place].process.exitcode
                log.warning("A loader worker died with status %s. Another takes over its rows.", status)
                pool[place] = _Worker(function, device)
                for task in pending:
                    task[2] = pool[place].submit(task[1]) if task[0] == place else task[2]
                continue
            pending.popleft()
            if error:
                raise error
            return result
        raise InputError(
            f"{_TRIES} loader workers in a row died on the same rows. If memory ran out, lower num_workers; with "
            "--num_workers 0, a crash shows its cause."
        )

    try:
        pool.extend(_Worker(function, device) for _ in range(workers))
        for place, item in zip(itertools.cycle(range(workers)), items):
            pending.append([place, item, pool[place].submit(item)])
            if len(pending) > ahead * workers:
                yield first_result()
        while pending:
            yield first_result()
    finally:
        for worker in pool:
            worker.end()
