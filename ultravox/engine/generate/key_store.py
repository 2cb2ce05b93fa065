"""The one store of keys and values. Each running row has a slot, and those fill the first places with no gap.

A slot keeps its tokens after its row has left, so a prompt that begins as a recent one did is not read again.
"""

import itertools
from dataclasses import dataclass, field

import torch

from ultravox.model.chat.reply_writing import shared_length

# A slot holds a multiple of this many tokens.
COLUMN_STEP = 128


@dataclass
class Slot:
    """`marks` is the tokens that it holds, as a prepared request marks them."""

    marks: list[int] = field(default_factory=list)
    last_use: int = 0


class KeyStore:
    """Each of `layers` is (2, slots, heads, columns, head width).

    A mask cannot hide a NaN, so the columns that a running row has yet to write are zeros.
    """

    def __init__(self, shapes: list[tuple[int, int]], slots: int, dtype: torch.dtype, device: torch.device) -> None:
        # A CPU plans a 16-bit kernel for each shape, and these shapes keep changing.
        self.dtype = torch.float32 if device.type == "cpu" else dtype
        self.layers = [
            torch.empty(2, slots, heads, 0, width, dtype=self.dtype, device=device) for heads, width in shapes
        ]
        self.slots, self._clock = [Slot() for _ in range(slots)], itertools.count(1)

    @property
    def columns(self) -> int:
        return self.layers[0].shape[3]

    def fit(self, columns: int, running: int) -> None:
        """Grows to hold so many tokens in a slot, and shrinks again once a long row has left."""
        size = columns + -columns % COLUMN_STEP
        if size <= self.columns < 4 * size:
            return
        used = max([running, *(place + 1 for place, slot in enumerate(self.slots) if slot.marks)])
        layers, kept = [], min(size, self.columns)
        for layer in self.layers:
            layers.append(resized := layer.new_empty(*layer.shape[:3], size, layer.shape[4]))
            resized[:, :used, :, :kept] = layer[:, :used, :, :kept]
            resized[:, :running, :, kept:] = 0
        self.layers = layers
        for slot in self.slots:
            del slot.marks[size:]

    def swap(self, first: int, second: int) -> None:
        """The first keeps a running row, if it gets one."""
        one, other = self.slots[first], self.slots[second]
        for layer in self.layers if first != second else []:
            held = layer[:, first, :, : len(one.marks)].clone()
            self._copy(layer, second, first, len(other.marks))
            layer[:, second, :, : len(one.marks)] = held
        self.slots[first], self.slots[second] = other, one

    @staticmethod
    def _copy(layer: torch.Tensor, source: int, target: int, tokens: int) -> None:
        if source != target:
            layer[:, target, :, :tokens] = layer[:, source, :, :tokens]
        layer[:, target, :, tokens:] = 0

    def take(self, place: int, marks: list[int]) -> int:
        """Gives the first free slot as many of these tokens as any slot holds, and returns that number."""

        def loss(free: int) -> tuple[int, int]:
            """Best is a slot whose tokens these go on from, then an empty one, and then the longest unused."""
            held = self.slots[free]
            return (0, -len(held.marks)) if held.marks == marks[: len(held.marks)] else (1, held.last_use)

        self.swap(place, min(range(place, len(self.slots)), key=loss))
        known, _, source = max(
            (shared_length(slot.marks, marks), at == place, at) for at, slot in enumerate(self.slots)
        )
        for layer in self.layers:
            self._copy(layer, source, place, known)
        self.slots[place] = Slot(marks[:known], next(self._clock))
        return known
