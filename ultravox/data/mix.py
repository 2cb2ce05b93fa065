"""Decides which rows each step uses, and which rank takes each.

All of it is a function of the seed and the step, so a resumed run computes its place and reads nothing to get there.
"""

import functools
import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ultravox.data.data_set import DataSet, Row
from ultravox.data.sources.records import estimated_seconds
from ultravox.model.input_errors import InputError

# Sets are interleaved within stretches of this many rows, so that an epoch's plan is never held whole.
_STRETCH_ROWS = 4096
# A row's fixed cost (its prompt and end of turn), as seconds of speech.
ROW_OVERHEAD_SECONDS = 0.5
_WORTH_MOVING = 0.01


def row_cost(values: dict[str, Any]) -> float:
    return estimated_seconds(values) + ROW_OVERHEAD_SECONDS


def evening_moves(costs: list[list[float]]) -> list[tuple[int, int, int]]:
    """Given the costs of each rank's rows: which rank gives which of its rows to which other, to even their work."""
    loads, movable = np.array([sum(own) for own in costs], float), [dict(enumerate(own)) for own in costs]
    moves: list[tuple[int, int, int]] = []
    while True:
        giver, taker = int(loads.argmax()), int(loads.argmin())
        gap = loads[giver] - loads[taker]
        # A row must narrow the gap by enough to be worth sending.
        gain, place = max(((min(cost, gap - cost), place) for place, cost in movable[giver].items()), default=(0, 0))
        if gain <= _WORTH_MOVING * loads[giver]:
            return moves
        cost = movable[giver].pop(place)
        loads[[giver, taker]] += -cost, cost
        moves.append((giver, place, taker))


@dataclass(frozen=True)
class Draw:
    """The `position`-th row of one pass over one set."""

    set_index: int
    pass_number: int
    position: int


class Mix:
    def __init__(self, sets: list[DataSet], global_batch: int, seed: int, shuffle: bool = True) -> None:
        self.sets, self.global_batch, self.seed, self.shuffle = sets, global_batch, seed, shuffle
        self._counts = np.array([round(data_set.size * data_set.weight) for data_set in sets], np.int64)
        for data_set, count in zip(sets, self._counts, strict=True):
            if count == 0:
                raise InputError(f"A weight of {data_set.weight:g} leaves no row of '{data_set.entry.name}'. Raise it.")
        self.epoch_rows = int(self._counts.sum())
        self.steps_per_epoch = math.ceil(self.epoch_rows / global_batch)
        stretches = math.ceil(self.epoch_rows / _STRETCH_ROWS)
        # (stretches + 1, sets): how many rows each set has given when a stretch begins.
        self._drawn_before = np.arange(stretches + 1)[:, None] * self._counts // stretches
        self._stretch_starts = self._drawn_before.sum(axis=1)
        self._stretch = functools.lru_cache(maxsize=2)(self._plan_stretch)
        self._order = functools.lru_cache(maxsize=2 * len(sets))(self._plan_pass)

    def __reduce__(self) -> tuple[Any, ...]:
        """For a reading process that is not forked, as on macOS."""
        return Mix, (self.sets, self.global_batch, self.seed, self.shuffle)

    @property
    def has_streams(self) -> bool:
        return any(data_set.source.is_stream for data_set in self.sets)

    def _plan_stretch(self, epoch: int, stretch: int) -> list[Draw]:
        before, after = self._drawn_before[stretch : stretch + 2]
        turns = np.repeat(np.arange(len(self.sets)), after - before)
        if self.shuffle:
            np.random.default_rng([self.seed, 0, epoch, stretch]).shuffle(turns)
        counters = [itertools.count(int(start)) for start in epoch * self._counts + before]
        return [Draw(turn, *divmod(next(counters[turn]), self.sets[turn].size)) for turn in turns.tolist()]

    def _plan_pass(self, set_index: int, pass_number: int) -> Any:
        data_set = self.sets[set_index]
        return data_set.source.order(data_set.size, (self.seed, 1, set_index, pass_number) if self.shuffle else None)

    def draws(self, step: int) -> list[Draw]:
        """The global batch of a step, counted from 0. An epoch's last batch may be short."""
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        first = step_in_epoch * self.global_batch
        places = np.arange(first, min(first + self.global_batch, self.epoch_rows))
        stretches = np.searchsorted(self._stretch_starts, places, side="right") - 1
        offsets = places - self._stretch_starts[stretches]
        return [self._stretch(epoch, at)[offset] for at, offset in zip(stretches.tolist(), offsets, strict=True)]

    def _index(self, draw: Draw, world_size: int) -> int:
        data_set, position = self.sets[draw.set_index], draw.position
        if data_set.source.is_stream:
            # Each rank reads its own consecutive part of the pass, so no shard is downloaded by all of them.
            rows_each, longer_parts = divmod(data_set.size, world_size)
            offset, rank = divmod(position, world_size)
            position = rank * rows_each + min(rank, longer_parts) + offset
        return int(self._order(draw.set_index, draw.pass_number)[position])

    def _share(self, draws: list[Draw], rank: int, world_size: int) -> list[Draw]:
        """Longest row first, each to the rank with the least work so far."""
        if world_size == 1:
            return draws
        costs = {
            draw: row_cost(source.metadata(self._index(draw, world_size)))
            for draw in draws
            if not (source := self.sets[draw.set_index].source).is_stream
        }
        owners = {draw: draw.position % world_size for draw in draws if draw not in costs}
        typical = sum(costs.values()) / len(costs) if costs else 1.0
        loads = np.bincount(list(owners.values()), minlength=world_size) * typical
        for draw in sorted(costs, key=costs.__getitem__, reverse=True):
            owners[draw] = int(loads.argmin())
            loads[owners[draw]] += costs[draw]
        return [draw for draw in draws if owners[draw] == rank]

    def rows(self, step: int, rank: int = 0, world_size: int = 1) -> list[Row]:
        return [
            self.sets[draw.set_index].row(
                self._index(draw, world_size), (draw.set_index, draw.pass_number), draw.pass_number
            )
            for draw in self._share(self.draws(step), rank, world_size)
        ]

    def passes_over(self, data_set: DataSet, steps: float) -> float:
        return data_set.weight * steps / self.steps_per_epoch
