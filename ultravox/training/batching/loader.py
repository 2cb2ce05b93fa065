"""Gives each rank its batches, in step with the other ranks."""

import contextlib
import functools
import math
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import TypeVar

from ultravox.data.data_set import Row
from ultravox.data.mix import Mix, evening_moves, row_cost
from ultravox.data.skip_log import DataFailed
from ultravox.data.sources.streams import BLOCK_ROWS
from ultravox.model.input_errors import InputError
from ultravox.runtime.phases import phase
from ultravox.runtime.prefetch import prefetch
from ultravox.runtime.ranks import Ranks
from ultravox.runtime.stopping import Stopped, is_stop_requested

Batch = TypeVar("Batch")

# While one block of a stream is being read, the steps have this many rows to go on with.
_ROWS_AHEAD, _LEAST_STEPS_AHEAD = 2 * BLOCK_ROWS, 4


class _ReadAbandoned(InputError):
    """SIGTERM came while a step waited for a stream. It travels as a failed read does, so that all ranks hear of it."""


def _abandon_if_stopping() -> None:
    if is_stop_requested():
        raise _ReadAbandoned("Stopped while a stream was being read.")


@dataclass(frozen=True)
class Loader:
    """All ranks have the same number of `workers`, as they read ahead together."""

    ranks: Ranks
    workers: int

    def _evened_out(self, rows: list[Row]) -> list[Row]:
        """A stream's rows are known only to the rank that read them, so ranks with too much work hand some over."""
        ranks, kept = self.ranks, dict(enumerate(rows))
        received = []
        for giver, place, taker in evening_moves(ranks.gather([row_cost(row.record.values) for row in rows])):
            if ranks.rank == giver:
                ranks.send(kept.pop(place), taker)
            elif ranks.rank == taker:
                received.append(ranks.receive(giver))
        return [*kept.values(), *received]

    def _read(self, mix: Mix, steps: range) -> Generator[list[Row], None, None]:
        """Streams are read by a process of their own, which talks to no other rank.

        A thread could not be stopped within a read, and a worker that was forked meanwhile would inherit its locks.
        """
        rows_of = functools.partial(mix.rows, rank=self.ranks.rank, world_size=self.ranks.size)
        ahead = max(math.ceil(_ROWS_AHEAD * self.ranks.size / mix.global_batch), _LEAST_STEPS_AHEAD)
        return prefetch(rows_of, steps, workers=int(mix.has_streams), ahead=ahead, while_waiting=_abandon_if_stopping)

    def _rows(self, read: Iterator[list[Row]], mix: Mix, steps: range) -> Iterator[list[Row] | InputError]:
        ranks = self.ranks
        uneven = ranks.size > 1 and mix.has_streams
        for _ in steps:
            try:
                rows, problem = next(read), None
            except InputError as error:
                rows, problem = [], error
            if problem := next(filter(None, ranks.gather(problem)), None) if uneven else problem:
                yield problem  # in its turn, so that the steps already read ahead are taken
                return
            yield self._evened_out(rows) if uneven else rows

    def _batches(self, make: Callable[[list[Row]], Batch], mix: Mix, steps: range) -> Generator[Batch, None, None]:
        maker = functools.partial(_make_or_raise, make)
        with (
            contextlib.closing(self._read(mix, steps)) as read,
            contextlib.closing(prefetch(maker, self._rows(read, mix, steps), self.workers, self.ranks.device)) as made,
        ):
            for _ in steps:
                with phase("data"):
                    try:
                        batch, problem = next(made), None
                    except InputError as error:
                        problem = error
                    if problem := next(filter(None, self.ranks.gather(problem)), None):
                        raise Stopped if isinstance(problem, _ReadAbandoned) else DataFailed(str(problem))
                yield batch

    def open(
        self, make: Callable[[list[Row]], Batch], mix: Mix, steps: range
    ) -> contextlib.AbstractContextManager[Iterator[Batch]]:
        """What `make` gives for this rank's rows of each step."""
        return contextlib.closing(self._batches(make, mix, steps))


def _make_or_raise(make: Callable[[list[Row]], Batch], rows: list[Row] | InputError) -> Batch:
    if isinstance(rows, InputError):
        raise rows
    return make(rows)
