"""One pass of the LLM, in which each running row reads some tokens: part of its prompt, its last token, or a draft."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ultravox.engine.forward.attention import additive_mask, masked_attention
from ultravox.engine.forward.runner import ModelRunner
from ultravox.engine.generate.key_store import COLUMN_STEP, KeyStore
from ultravox.engine.kernels.fixed_shapes import fixed_size, has_fixed_shapes
from ultravox.engine.kernels.opaque_attention import OpaqueAttention
from ultravox.model.chat.chat_text import AUDIO_ID

# Rows attend as one padded batch while that takes at most twice their tokens, and this many more for each.
_FREE_PADDING = 4


@dataclass(frozen=True)
class Stretch:
    """A row's `ids`, from position `start`. The scores after its last `scored` tokens are wanted.

    The columns just before `start` may be `borrowed`: filled from these tokens of the pass, which other rows read.
    """

    ids: np.ndarray
    start: int
    scored: int
    borrowed: range | list[int] = range(0)

    @property
    def end(self) -> int:
        return self.start + len(self.ids)


@dataclass(frozen=True)
class _Group:
    """Neighbouring slots that attend together, each with `length` queries over its first `columns`."""

    first: int
    rows: int
    length: int
    columns: int


@dataclass(frozen=True)
class PassShape:
    """`sizes` splits the pass's indices. In a plain pass, nothing is padded or borrowed, and all tokens are scored."""

    sizes: tuple[int, ...]
    groups: tuple[_Group, ...]
    is_plain: bool


def _groups(stretches: list[Stretch], column_step: int) -> list[_Group]:
    members: list[list[Stretch]] = []
    for stretch in stretches:
        lengths = [len(one.ids) for one in (*(members[-1] if members else ()), stretch)]
        if members and len(lengths) * (max(lengths) - _FREE_PADDING) <= 2 * sum(lengths):
            members[-1].append(stretch)
        else:
            members.append([stretch])
    groups, first = [], 0
    for own in members:
        end = max(one.end for one in own)
        groups.append(_Group(first, len(own), max(len(one.ids) for one in own), end + -end % column_step))
        first += len(own)
    return groups


def lay_out_pass(runner: ModelRunner, stretches: list[Stretch]) -> tuple[PassShape, torch.Tensor]:
    """A stretch for each slot in turn -> the shape, and all the indices in one tensor, which is copied once."""
    model, lengths = runner.model, [len(one.ids) for one in stretches]
    groups = _groups(stretches, COLUMN_STEP if model.device.type == "cuda" else 1)  # a GPU plans for each shape too
    ends, tokens = np.cumsum(lengths), sum(lengths)
    own = [np.arange(end - length, end) for end, length in zip(ends, lengths, strict=True)]
    sources = [np.concatenate([np.array(one.borrowed, np.int64), at]) for one, at in zip(stretches, own, strict=True)]
    widths = [group.length for group in groups for _ in range(group.rows)]
    wanted = np.concatenate([at[len(at) - one.scored :] for one, at in zip(stretches, own, strict=True)])
    is_fixed = tokens > len(stretches) and has_fixed_shapes(model.device, model.dtype)
    size = fixed_size(tokens) if is_fixed else max(tokens, 1 + runner.is_compiled)  # torch compiles anew for one token
    ids = np.concatenate([one.ids for one in stretches])
    by_token = [
        ids.clip(min=0),
        np.concatenate([np.arange(one.start, one.end) for one in stretches]),
        np.concatenate(
            [end - width + np.arange(n) for end, width, n in zip(np.cumsum(widths), widths, lengths, strict=True)]
        ),
    ]
    parts = [
        *(np.pad(one, (0, size - tokens)) for one in by_token),
        np.concatenate([np.pad(at, (0, width - len(at)), "edge") for at, width in zip(own, widths, strict=True)]),
        np.flatnonzero(ids == AUDIO_ID),
        np.pad(wanted, (0, (fixed_size(len(wanted)) if is_fixed else len(wanted)) - len(wanted)))
        if len(wanted)
        else [0],
        np.concatenate(sources),
        np.repeat(np.arange(len(stretches)), list(map(len, sources))),
        np.concatenate([np.arange(one.start - len(one.borrowed), one.end) for one in stretches]),
    ]
    is_plain = size == sum(widths) == len(wanted) == sum(map(len, sources))
    return PassShape(tuple(map(len, parts)), tuple(groups), is_plain), torch.from_numpy(np.concatenate(parts))


class _PassAttention:
    """Writes the pass's keys and values into the store, and then has each row attend to its own slot."""

    def __init__(self, shape: PassShape, indices: torch.Tensor) -> None:
        self.shape, parts = shape, indices.split(shape.sizes)
        self.ids, self.positions, self.answers, self.queries, self.audio_at, self.wanted = parts[:6]
        self.sources, self.slots, self.columns = parts[6:]
        self._sizes = [group.rows * group.length for group in shape.groups]
        self._masks: dict[tuple[int | None, int], list[torch.Tensor]] = {}

    def _pick(self, tokens: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
        return tokens if self.shape.is_plain else tokens.index_select(0, places)

    def _masks_for(self, window: int | None, sharing: int, dtype: torch.dtype) -> list[torch.Tensor]:
        if (window, sharing) not in self._masks:
            masks = self._masks[window, sharing] = []
            for group, own in zip(self.shape.groups, self.positions[self.queries].split(self._sizes), strict=True):
                own = own.view(group.rows, 1, -1, 1)
                own = own.repeat_interleave(sharing, 2) if group.length > 1 else own
                columns = torch.arange(group.columns, device=own.device)
                masks.append(additive_mask((columns <= own) & (columns > own - (window or group.columns)), dtype))
        return self._masks[window, sharing]

    def attend(
        self,
        stored: torch.Tensor,
        window: int | None,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        *rest: Any,
    ) -> torch.Tensor:
        stored[:, self.slots, :, self.columns] = self._pick(torch.stack([key, value], 1), self.sources).to(stored.dtype)
        (heads, width), outputs = query.shape[1:], []
        queries = self._pick(query, self.queries).to(stored.dtype).split(self._sizes)
        masks = self._masks_for(window, heads // key.shape[1], stored.dtype)
        for group, own, mask in zip(self.shape.groups, queries, masks, strict=True):
            keys, values = stored[:, group.first : group.first + group.rows, :, : group.columns]
            # The query heads that share a key head pose as its tokens, so that no key is copied.
            own = own.reshape(group.rows, group.length, key.shape[1], -1, width).transpose(1, 2).flatten(2, 3)
            attended = masked_attention(own, keys, values, mask, *rest)
            outputs.append(attended.unflatten(2, (group.length, -1)).transpose(1, 2).reshape(-1, heads, width))
        return self._pick(torch.cat(outputs) if outputs[1:] else outputs[0], self.answers).to(value.dtype)


def run_pass(
    runner: ModelRunner, store: KeyStore, shape: PassShape, indices: torch.Tensor, heard: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Every token's state, and the wanted scores, first. It never waits for the device, so a graph can replay it."""
    llm, own = runner.model.language_model, _PassAttention(shape, indices)
    layers = zip(store.layers, runner.windows(llm), strict=True)
    attentions = [OpaqueAttention.of(functools.partial(own.attend, *layer)) for layer in layers]
    embeddings, wanted = runner.embed(llm, own.ids[None], heard, own.audio_at), None if shape.is_plain else own.wanted
    states = runner.run_packed(llm, embeddings, own.positions[None], attentions, wanted)
    return states, runner.head(llm)(states if wanted is None else states[wanted])
