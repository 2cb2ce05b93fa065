"""Attention for generating: a static cache of each row's keys and values, and a step of fixed shape."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from ultravox.engine.forward.attention import additive_mask, masked_attention
from ultravox.engine.forward.segments import Segment

# The cache holds a multiple of this many columns. A step reads them all, and on a GPU a new size is a new graph.
_COLUMN_STEP = {"cuda": 256}
_SMALL_COLUMN_STEP = 32


def cache_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """A CPU plans a 16-bit kernel for each shape, and a cache's shapes keep changing."""
    return torch.float32 if device.type == "cpu" else dtype


def causal_masks(
    positions: torch.Tensor, length: int, windows: list[int | None], dtype: torch.dtype
) -> list[torch.Tensor]:
    """For each layer, (positions, length): which of a row's first tokens a token at each position sees."""
    distance = positions[:, None] - torch.arange(length, device=positions.device)
    masks = {one: additive_mask((distance >= 0) & (distance < (one or length)), dtype) for one in set(windows)}
    return [masks[window] for window in windows]


@dataclass(frozen=True)
class PromptAttention:
    """Attends as `inner` does, and leaves the keys and values in `kept`."""

    inner: Any
    kept: torch.Tensor  # (2, tokens, heads, head width)

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float, cap: float | None
    ) -> torch.Tensor:
        self.kept.copy_(torch.stack([key, value]))
        return self.inner.attend(query, key, value, scale, cap)


@dataclass(frozen=True)
class ContinuedAttention:
    """The new tokens of one row, whose keys and values go at the end of `kept`, after the earlier ones."""

    kept: torch.Tensor
    mask: torch.Tensor  # (new tokens, all tokens)

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float, cap: float | None
    ) -> torch.Tensor:
        self.kept[:, -len(key) :] = torch.stack([key, value])
        query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query, *self.kept))
        return masked_attention(query, key, value, self.mask[None, None], scale, cap)[0].transpose(0, 1)


@dataclass(frozen=True)
class ReplyAttention:
    """One new token of every row, written at `column`."""

    stored_keys: torch.Tensor  # (rows, heads, columns, head width)
    stored_values: torch.Tensor
    column: torch.Tensor  # (1,)
    column_mask: torch.Tensor  # (rows, 1, 1, columns)

    def write(self, stored: torch.Tensor, new: torch.Tensor) -> None:
        stored.index_copy_(2, self.column, new[:, :, None])

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float, cap: float | None
    ) -> torch.Tensor:
        keys, values = self.stored_keys, self.stored_values
        self.write(keys, key.to(keys.dtype))
        self.write(values, value.to(keys.dtype))
        # The query heads that share a key head pose as its tokens.
        query = query.unflatten(1, (keys.shape[1], -1)).to(keys.dtype)
        return masked_attention(query, keys, values, self.column_mask, scale, cap).flatten(1, 2).to(value.dtype)


class ReplyCache:
    """Rows are padded on the left, so that all of them write to the same column."""

    def __init__(self, kept: list[torch.Tensor], rows: list[Segment], windows: list[int | None]) -> None:
        keys, sample = [row.keys() for row in rows], kept[0]
        self.windows, self.used = windows, max(map(len, keys))
        self.step = _COLUMN_STEP.get(sample.device.type, _SMALL_COLUMN_STEP)
        room = self.step - self.used % self.step
        sources = torch.from_numpy(np.stack([np.pad(row, (self.used - len(row), room)) for row in keys]))
        self.padding = torch.tensor([self.used - len(row) for row in keys], device=sample.device)
        self.column = torch.tensor([self.used], device=sample.device)
        dtype, sources = cache_dtype(sample.device, sample.dtype), sources.to(sample.device)
        self.stored = [[part.to(dtype)[sources].transpose(1, 2).contiguous() for part in layer] for layer in kept]

    def first_tokens(self, count: int, length: int) -> list[torch.Tensor]:
        """Each layer's keys and values of the only row, laid out as `kept`, with room for `length` tokens."""
        known = (torch.cat(pair)[:, :, :count].transpose(1, 2) for pair in self.stored)
        return [F.pad(tensor, (0, 0, 0, 0, 0, length - count)) for tensor in known]

    def make_room(self) -> bool:
        """For one more token of each row. Returns whether the cache's tensors were replaced."""
        self.used += 1
        if full := self.used > self.stored[0][0].shape[2]:
            self.stored = [[F.pad(tensor, (0, 0, 0, self.step)) for tensor in pair] for pair in self.stored]
        return full

    def keep(self, places: list[int]) -> None:
        rows = torch.tensor(places, device=self.padding.device)
        self.padding = self.padding[rows]
        for pair in self.stored:
            pair[:] = [tensor.index_select(0, rows) for tensor in pair]

    def attentions(self) -> tuple[torch.Tensor, list[ReplyAttention]]:
        """The new tokens' positions, and each layer's attention. This runs on the device alone."""
        sample, masks = self.stored[0][0], {}
        columns = torch.arange(sample.shape[2], device=sample.device)
        seen = (columns >= self.padding[:, None]) & (columns <= self.column)
        for window in set(self.windows):
            within = seen & (columns > self.column - window) if window else seen
            masks[window] = additive_mask(within, sample.dtype)[:, None, None]
        layers = zip(self.stored, self.windows, strict=True)
        return self.column - self.padding, [ReplyAttention(k, v, self.column, masks[one]) for (k, v), one in layers]
