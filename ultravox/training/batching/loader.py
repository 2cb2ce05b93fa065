"""Gives each rank its batches, in step with the other ranks."""

import contextlib
import functools
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import TypeVar

from ultravox.data.data_set import Row
from ultravox.data.mix import Mix, evening_moves, row_cost
from ultravox.data.skip_log import DataFailed
from ultravox.model.input_errors import InputError
from ultravox.runtime.phases import phase
from ultravox.runtime.prefetch import prefetch
from ultravox.runtime.ranks import Ranks

Batch = TypeVar("Batch")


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

    def _rows(self, mix: Mix, steps: range) -> Iterator[list[Row] | InputError]:
        ranks = self.ranks
        uneven = ranks.size > 1 and any(data_set.source.is_stream for data_set in mix.sets)
        for step in steps:
            try:
                rows, problem = mix.rows(step, ranks.rank, ranks.size), None
            except InputError as error:
                rows, problem = [], error
            if problem := next(filter(None, ranks.gather(problem)), None) if uneven else problem:
                yield problem  # in its turn, so that the steps already read ahead are taken
                return
            yield self._evened_out(rows) if uneven else rows

    def _batches(self, make: Callable[[list[Row]], Batch], mix: Mix, steps: range) -> Generator[Batch, None, None]:
        maker = functools.partial(_make_or_raise, make)
        with contextlib.closing(prefetch(maker, self._rows(mix, steps), self.workers, self.ranks.device)) as made:
            for _ in steps:
                with phase("data"):
                    try:
                        batch, problem = next(made), None
                    except InputError as error:
                        problem = error
                    if problem := next(filter(None, self.ranks.gather(problem)), None):
                        raise DataFailed(str(problem))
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
