"""The keys and values of replies that begin and end at different times. Joining or leaving copies one row."""

from dataclasses import dataclass

import torch

from ultravox.engine.generate.reply_attention import ReplyAttention, causal_masks

_FEWEST_COLUMNS = 128


@dataclass(frozen=True)
class _RaggedAttention(ReplyAttention):
    """Here `column` has one for each row."""

    def write(self, stored: torch.Tensor, new: torch.Tensor) -> None:
        stored.scatter_(2, self.column.view(-1, 1, 1, 1).expand_as(new[:, :, None]), new[:, :, None])


class RowCache:
    """Rows start at column 0, and fill the first places with no gap.

    A row's unused columns are zeros, since a mask cannot hide a NaN that an earlier row left.
    """

    def __init__(self, like: list[torch.Tensor], most_rows: int) -> None:
        self.stored = [one.new_empty(2, most_rows, one.shape[1], _FEWEST_COLUMNS, one.shape[3]) for one in like]
        self.lengths: list[int] = []

    def _resized(self, layer: torch.Tensor, size: int) -> torch.Tensor:
        rows, present = len(self.lengths), layer.shape[3]
        resized = layer.new_empty(*layer.shape[:3], size, layer.shape[4])
        resized[:, :rows, :, :present] = layer[:, :rows, :, :size]
        resized[:, :rows, :, present:] = 0
        return resized

    def _fit(self, columns: int) -> None:
        """Grows by doubling, and shrinks again once a long row has left."""
        present, size = self.stored[0].shape[3], max(_FEWEST_COLUMNS, 1 << (columns - 1).bit_length())
        if size > present or 4 * size <= present:
            self.stored = [self._resized(layer, size) for layer in self.stored]

    def add(self, store: list[torch.Tensor], places: torch.Tensor) -> None:
        """A row that begins with these places of each layer's (2, heads, places, head width)."""
        row, length = len(self.lengths), len(places)
        self._fit(max([length, *self.lengths]) + 1)
        for layer, source in zip(self.stored, store, strict=True):
            layer[:, row, :, :length] = source.index_select(2, places)
            layer[:, row, :, length:] = 0
        self.lengths.append(length)

    def remove(self, place: int) -> None:
        """The last row takes its place."""
        length = self.lengths.pop()
        if place < (last := len(self.lengths)):
            used = max(length, self.lengths[place]) + 1  # a pass that failed may have written one more
            for layer in self.stored:
                layer[:, place, :, :used] = layer[:, last, :, :used]
            self.lengths[place] = length

    def attentions(self, windows: list[int | None]) -> list[ReplyAttention]:
        """Each layer's, for one more token of every row. Call `advance` once all have run."""
        self._fit(used := max(self.lengths) + 1)
        columns = torch.tensor(self.lengths, device=self.stored[0].device)
        masks = causal_masks(columns, used, windows, self.stored[0].dtype)
        layers = zip((layer[:, : len(columns), :, :used] for layer in self.stored), masks, strict=True)
        return [_RaggedAttention(keys, values, columns, mask[:, None, None]) for (keys, values), mask in layers]

    def advance(self) -> None:
        self.lengths = [length + 1 for length in self.lengths]
