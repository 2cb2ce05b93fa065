"""SIGTERM ends a command at once, unless the command holds work that it must save first."""

import contextlib
import logging
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

from ultravox.model.input_errors import InputError

log = logging.getLogger(__name__)

STOPPED_STATUS = 128 + signal.SIGTERM


class Stopped(BaseException):
    """SIGTERM ended the work, and all that was finished is saved. Like KeyboardInterrupt, it is no error."""


class StopRequest:
    def __init__(self) -> None:
        self.received = self._deferred = False

    def __call__(self, *_: Any) -> None:
        again, self.received = self.received, True  # a job's ranks hear it from the scheduler and from their launcher
        if not (self._deferred or again):
            raise Stopped

    def raise_if_any(self, ranks: Any) -> None:
        """Every rank stops here, or none does."""
        if any(ranks.gather(self.received)):
            raise Stopped

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """The block calls `raise_if_any` wherever it can save."""
        self._deferred = True
        try:
            yield
        finally:
            self._deferred = False
        if self.received:
            raise Stopped


def is_stop_requested() -> bool:
    return isinstance(handler := signal.getsignal(signal.SIGTERM), StopRequest) and handler.received


@contextlib.contextmanager
def handling_sigterm(handler: Callable[..., None]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # no other gets signals
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, handler))
        yield


@contextlib.contextmanager
def stop_on_sigterm() -> Iterator[StopRequest]:
    with handling_sigterm(stop := StopRequest()):
        try:
            yield stop
        except Stopped:
            log.info("Stopped by SIGTERM, with no finished work lost. Continue with --resume.")
            raise
        except Exception as error:
            if stop.received and not isinstance(error, InputError):  # a peer stopped first
                raise Stopped from error
            raise
