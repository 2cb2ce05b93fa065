"""Lays rows of tokens out for the LLM: packed into one sequence with shared prefixes, or padded."""

import os
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import torch

from ultravox.data.tokenization import AUDIO_ID, LOSS, TokenSequence
from ultravox.engine.forward.segments import Segment, SegmentLayout, lay_out_segments
from ultravox.engine.kernels.fixed_shapes import fixed_size


@dataclass(frozen=True)
class TokenLayout:
    """`ids` and `positions` are (1, tokens) when packed, and (rows, tokens) when `segments` is None.

    `audio_at` and `predict_at` index the flattened tokens, in the order of the rows.
    """

    ids: torch.Tensor
    positions: torch.Tensor
    audio_at: torch.Tensor
    predict_at: torch.Tensor
    segments: SegmentLayout | None = None
    # Each token of `predict_at` once, and others that only fill up a shape.
    wanted: torch.Tensor | None = None
    # What every row begins with, if `ids` leaves that out.
    opening: tuple[int, ...] = ()


def _layout(ids: np.ndarray, positions: np.ndarray, predict_at: np.ndarray) -> TokenLayout:
    arrays = (ids.clip(min=0), positions, np.flatnonzero(ids == AUDIO_ID), predict_at)
    ids_tensor, positions_tensor, audio_at, predicted = map(torch.from_numpy, arrays)
    return TokenLayout(ids_tensor, positions_tensor, audio_at, predicted)


def shared_prefixes(rows: list[np.ndarray]) -> list[tuple[int, ...]]:
    """For each row, the leading tokens that it shares with others: its whole prompt, or else what the rest share."""
    heads = [tuple(row[: np.append(row[:-1], AUDIO_ID).argmin()].tolist()) for row in rows]
    shared = sorted((head for head, uses in Counter(heads).items() if uses > 1), key=len, reverse=True)
    # A row that reads its transcript in place of a clip goes on past the prompt that it shares.
    found = [next((prefix for prefix in shared if head[: len(prefix)] == prefix), None) for head in heads]
    rest = [head for head, prefix in zip(heads, found, strict=True) if prefix is None]
    common = tuple(os.path.commonprefix(rest)) if len(rest) > 1 else ()
    return [common if prefix is None else prefix for prefix in found]


def to_continue(ids: np.ndarray) -> TokenSequence:
    """A row that predicts only from its last token."""
    return TokenSequence(np.append(ids, 0), np.append(np.zeros(len(ids), np.int8), LOSS))


def _only_shares(opening: tuple[int, ...], row: TokenSequence, prefix: tuple[int, ...]) -> bool:
    """The row must need none of the opening's states to predict from."""
    begins = tuple(row.inputs[: len(opening)].tolist()) == opening
    return begins and len(prefix) <= len(opening) < row.targets[0]


def pack(
    sequences: list[TokenSequence],
    prefixes: list[tuple[int, ...]],
    fixed_shapes: bool = False,
    opening: tuple[int, ...] = (),
) -> TokenLayout:
    """`opening` is left out if it is all that the rows share."""
    if opening and all(_only_shares(opening, *pair) for pair in zip(sequences, prefixes, strict=True)):
        sequences = [TokenSequence(row.ids[len(opening) :], row.marks[len(opening) :]) for row in sequences]
        prefixes = [()] * len(sequences)
    else:
        opening = ()
    parts: list[np.ndarray] = []
    segments: list[Segment] = []

    def append(ids: np.ndarray, prefix: Segment) -> Segment:
        start = segments[-1].start + segments[-1].length if segments else 0
        parts.append(ids)
        segments.append(Segment(start, len(ids), prefix.start, prefix.length))
        return segments[-1]

    nothing = Segment(0, 0)
    placed = {prefix: append(np.array(prefix), nothing) if prefix else nothing for prefix in dict.fromkeys(prefixes)}
    pairs = list(zip(sequences, prefixes, strict=True))
    rows = [append(sequence.inputs[len(prefix) :], placed[prefix]) for sequence, prefix in pairs]
    predict_at = np.concatenate(
        [row.keys()[sequence.targets - 1] for row, sequence in zip(rows, sequences, strict=True)]
    )
    ids, wanted = np.concatenate(parts), np.unique(predict_at)
    positions = np.concatenate([segment.prefix_length + np.arange(segment.length) for segment in segments])
    if fixed_shapes:
        ids, positions = (np.pad(one, (0, fixed_size(len(one)) - len(one))) for one in (ids, positions))
        wanted = np.append(wanted, np.setdiff1d(np.arange(len(ids)), wanted))[: fixed_size(len(wanted))]
    attends = lay_out_segments(segments, len(ids), None if opening else len(segments) - len(rows), len(opening))
    layout = _layout(ids[None], positions[None] + len(opening), predict_at)
    return replace(layout, segments=attends, wanted=torch.from_numpy(wanted), opening=opening)


def pad(sequences: list[TokenSequence]) -> TokenLayout:
    """Padding is on the right, where a causal model never looks, so it needs no mask."""
    width = max(len(sequence.inputs) for sequence in sequences)
    ids = np.stack([np.pad(sequence.inputs, (0, width - len(sequence.inputs))) for sequence in sequences])
    predict_at = [row * width + sequence.targets - 1 for row, sequence in enumerate(sequences)]
    return _layout(ids, np.tile(np.arange(width), (len(ids), 1)), np.concatenate(predict_at))
