"""Attention for generating on the packed forward. It keeps each row's keys and values, and drops finished rows."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from ultravox.engine.attention import CausalLayout, explicit_attention
from ultravox.engine.cpu_shapes import for_any_shape
from ultravox.engine.packing import Segment

# Room for this many more tokens is made at a time, so that a step does not copy the cache.
_GROWTH = 32


class ReplyLayout:
    """Reads the packed prompts first, and after each `advance` one new token of every row.

    Rows are kept padded on the left, so that all of them write to the same column.
    """

    def __init__(self, prompts: CausalLayout, rows: list[Segment]) -> None:
        self.prompts, keys = prompts, [row.keys() for row in rows]
        self.width, self.replying = max(map(len, keys)), False
        padded = np.stack([np.pad(row, (self.width - len(row), _GROWTH)) for row in keys])
        self._sources = torch.from_numpy(padded).to(prompts.device)
        self._padding = torch.tensor([self.width - len(row) for row in keys], device=prompts.device)
        self._stored: dict[int, list[torch.Tensor]] = {}  # keys and values: (rows, heads, columns, head width)
        self._masks: dict[int | None, torch.Tensor] = {}

    def advance(self) -> torch.Tensor:
        """Make room for the next token, and return its position in each row."""
        self.width, self.replying, self._masks = self.width + 1, True, {}
        for layer, pair in self._stored.items():
            if pair[0].shape[2] < self.width:
                self._stored[layer] = [F.pad(tensor, (0, 0, 0, _GROWTH)) for tensor in pair]
        return self.width - 1 - self._padding

    def keep(self, places: list[int]) -> None:
        rows = torch.tensor(places, device=self._padding.device)
        self._padding = self._padding[rows]
        for layer, pair in self._stored.items():
            self._stored[layer] = [tensor.index_select(0, rows) for tensor in pair]

    def _mask(self, window: int | None, dtype: torch.dtype) -> torch.Tensor:
        if window not in self._masks:
            first = self._padding.clamp(min=self.width - window if window else 0)
            hidden = torch.arange(self.width, device=first.device) < first[:, None]
            self._masks[window] = hidden[:, None, None].to(dtype) * torch.finfo(dtype).min
        return self._masks[window]

    def attend(
        self, module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float, cap: float | None
    ) -> torch.Tensor:
        layer = module.layer_idx
        if not self.replying:
            self._stored[layer] = [
                for_any_shape(tensor)[self._sources].transpose(1, 2).contiguous() for tensor in (key, value)
            ]
            return self.prompts.attend(module, query, key, value, scale, cap)
        keys, values = (tensor[:, :, : self.width] for tensor in self._stored[layer])
        keys[:, :, -1], values[:, :, -1] = key, value
        mask = self._mask(self.prompts.windows[layer], keys.dtype)
        return explicit_attention([query[:, :, None].to(keys.dtype), keys, values], mask, scale, cap)[:, :, 0].to(
            value.dtype
        )
