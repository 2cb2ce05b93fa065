"""Which tokens of a packed sequence attend to which, as the index tensors that each kind of attention takes.

All of this is worked out in the loader, so that a step has no loop over rows.
"""

from dataclasses import dataclass

import numpy as np
import torch

_HIDDEN, _NO_PREFIX = -2, -1
# Keeps the lanes' shapes few, and aligned.
_LANE_STEP = 8


@dataclass(frozen=True)
class Segment:
    """Consecutive packed tokens, which attend to an earlier prefix segment and to themselves."""

    start: int
    length: int
    prefix_start: int = 0
    prefix_length: int = 0

    def tokens(self) -> np.ndarray:
        return self.start + np.arange(self.length)

    def keys(self) -> np.ndarray:
        return np.concatenate([self.prefix_start + np.arange(self.prefix_length), self.tokens()])


@dataclass(frozen=True)
class Ragged:
    """For a kernel that takes segments of any length."""

    keys: torch.Tensor | None  # each segment's prefix or opening, and its own tokens, in turn; None with neither
    own: torch.Tensor | None  # after an opening, each token's one place in `keys`
    query_bounds: torch.Tensor
    key_bounds: torch.Tensor
    longest: torch.Tensor  # empty, with the most queries and keys as its shape, which compiled code may leave open


@dataclass(frozen=True)
class Selection:
    """Some of a sequence's items in another order, and the way back. Slots that hold nothing repeat the first item."""

    sources: torch.Tensor  # for each slot, its item
    filled: torch.Tensor  # for each slot, whether it holds one
    slots: torch.Tensor  # for each item, its slot
    chosen: torch.Tensor  # for each item, whether it has one

    @classmethod
    def of(cls, sources: np.ndarray, items: int) -> "Selection":
        """`sources` is -1 in empty slots."""
        filled, slots = sources >= 0, np.full(items, -1)
        slots[sources[filled]] = np.flatnonzero(filled)
        return cls(*map(torch.from_numpy, (sources.clip(min=0), filled, slots.clip(min=0), slots >= 0)))


@dataclass(frozen=True)
class Lanes:
    """For a kernel that takes a batch: segments share lanes as long as the longest, and a mask keeps them apart.

    The prefixes are `shared`: they are keys of every lane, and as queries they fill the lanes' gaps. An opening that
    was read earlier takes their place among the keys.
    """

    own: Selection  # of (lanes, length) slots
    shared: Selection | None
    queries: torch.Tensor  # (3, lanes, length): each query's segment, that segment's prefix, and its position
    keys: torch.Tensor  # (2, lanes, shared + length): each key's segment, and its position


@dataclass(frozen=True)
class SegmentLayout:
    ragged: Ragged
    lanes: Lanes


def _bounds(lengths: list[int]) -> torch.Tensor:
    return torch.from_numpy(np.cumsum([0, *lengths], dtype=np.int32))


def _ragged(segments: list[Segment], has_prefixes: bool, opening: int) -> Ragged:
    keys = [np.concatenate([np.arange(opening), opening_keys(opening) + segment.keys()]) for segment in segments]
    queries, counts = [segment.length for segment in segments], list(map(len, keys))
    longest = torch.empty(max(queries), max(counts), 0)
    gathered = torch.from_numpy(np.concatenate(keys)) if has_prefixes or opening else None
    own = torch.from_numpy(np.flatnonzero(np.concatenate(keys) >= opening)) if opening else None
    return Ragged(gathered, own, _bounds(queries), _bounds(counts), longest)


def _fill_lanes(rows: list[Segment], loose: np.ndarray) -> np.ndarray:
    """(lanes, length) of tokens, or -1. Longest first, each row takes the first lane with room for it."""
    longest = max(row.length for row in rows)
    length, lanes = longest + -longest % _LANE_STEP, [np.zeros(0, np.int64)]
    for row in sorted(rows, key=lambda row: -row.length):
        place = next((place for place, lane in enumerate(lanes) if len(lane) + row.length <= length), len(lanes))
        lanes[place : place + 1] = [np.concatenate([*lanes[place : place + 1], row.tokens()])]
    count = max(len(lanes), -(-(sum(map(len, lanes)) + len(loose)) // length))
    slots = np.full((count, length), -1)
    for slot, lane in zip(slots, lanes, strict=False):
        slot[: len(lane)] = lane
    slots.flat[np.flatnonzero(slots < 0)[: len(loose)]] = loose
    return slots


def opening_keys(tokens: int) -> int:
    return tokens + -tokens % _LANE_STEP


def _lanes(segments: list[Segment], tokens: int, prefixes: int | None, opening: int) -> Lanes:
    facts = np.zeros((3, tokens), np.int32)
    for segment in segments:
        prefix = segment.prefix_start if segment.prefix_length else _NO_PREFIX
        facts[:2, segment.tokens()] = [[segment.start], [prefix]]
        facts[2, segment.tokens()] = segment.prefix_length + np.arange(segment.length)
    loose = np.arange(sum(segment.length for segment in segments[: prefixes or 0]))
    slots = _fill_lanes(segments[prefixes or 0 :], loose)
    shared, key_slots = None, np.where(slots < len(loose), -1, slots)
    if prefixes is not None:
        # Never empty, so that one compiled graph serves passes with and without a prefix.
        sources = np.pad(loose, (0, -len(loose) % _LANE_STEP if len(loose) else _LANE_STEP), constant_values=-1)
        shared, key_slots = Selection.of(sources, tokens), np.hstack([np.tile(sources, (len(slots), 1)), key_slots])
    keys = np.stack([np.where(key_slots < 0, _HIDDEN, facts[0, key_slots]), facts[2, key_slots]])
    if opening:  # it stands where no row has a prefix, and so before position 0
        positions = np.arange(opening_keys(opening)) - opening
        earlier = np.stack([np.where(positions < 0, _NO_PREFIX, _HIDDEN), positions]).astype(np.int32)
        keys = np.concatenate([np.tile(earlier[:, None], (1, len(slots), 1)), keys], 2)
    queries = np.ascontiguousarray(facts[:, slots.clip(min=0)])
    return Lanes(Selection.of(slots, tokens), shared, torch.from_numpy(queries), torch.from_numpy(keys))


def lay_out_segments(
    segments: list[Segment], tokens: int, prefixes: int | None = None, opening: int = 0
) -> SegmentLayout:
    """The first `prefixes` segments are those of the others. Tokens after the last segment only fill up a shape.

    In place of prefixes, all may follow an `opening` of so many tokens, which the sequence does not hold.
    """
    end = segments[-1].start + segments[-1].length
    filler = [Segment(end, tokens - end)] if tokens > end else []
    return SegmentLayout(
        _ragged(segments + filler, prefixes is not None, opening), _lanes(segments, tokens, prefixes, opening)
    )
