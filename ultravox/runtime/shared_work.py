"""The first rank leads a job and hands its items out in rounds. The others only assist, and keep no state."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ultravox.model.input_errors import InputError
from ultravox.runtime.ranks import Ranks


@dataclass(frozen=True)
class _End:
    problem: InputError | None = None


def _attempt(work: Callable[[Any], Any], item: Any) -> Any:
    try:
        return work(item)
    except InputError as error:
        return error


def map_on_ranks(ranks: Ranks, work: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    """For the first rank. Results and errors come in the items' order, and only while the other ranks are idle."""
    pending = iter(items)
    while taken := list(itertools.islice(pending, ranks.size)):
        for rank in range(1, len(taken)):
            ranks.send(taken[rank], rank)
        for result in [_attempt(work, taken[0]), *map(ranks.receive, range(1, len(taken)))]:
            if isinstance(result, InputError):
                raise result
            yield result


@contextlib.contextmanager
def leading(ranks: Ranks) -> Iterator[None]:
    """For the first rank. The others assist until the block has ended, and get its InputError."""

    def dismiss(problem: InputError | None) -> None:
        for rank in range(1, ranks.size):
            ranks.send(_End(problem), rank)

    try:
        yield
    except InputError as error:
        dismiss(error)
        raise
    dismiss(None)


def assist(ranks: Ranks, work: Callable[[Any], Any]) -> None:
    while not isinstance(item := ranks.receive(0), _End):
        ranks.send(_attempt(work, item), 0)
    if item.problem:
        raise item.problem
