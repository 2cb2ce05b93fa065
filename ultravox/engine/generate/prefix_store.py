"""The keys and values of recent prompts, so that a beginning that prompts share is computed once."""

from collections import OrderedDict
from dataclasses import dataclass

import torch

from ultravox.engine.forward.attention import masked_attention

_ROOT = -1


@dataclass(frozen=True)
class StoredAttention:
    """A prompt's new tokens, which take the last of its `places` in the store."""

    stored: torch.Tensor  # (2, heads, places, head width)
    places: torch.Tensor
    mask: torch.Tensor  # (new tokens, all tokens)

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float, cap: float | None
    ) -> torch.Tensor:
        self.stored.index_copy_(2, self.places[-len(key) :], torch.stack([key, value]).transpose(1, 2).to(self.stored))
        keys, values = self.stored.index_select(2, self.places)[:, None]
        query = query.transpose(0, 1)[None].to(keys.dtype)
        return masked_attention(query, keys, values, self.mask[None, None], scale, cap)[0].transpose(0, 1)


class PrefixStore:
    """A tree of tokens, each with a place in `stored`. When that is full, the least recently used leaf makes way."""

    def __init__(self, stored: list[torch.Tensor]) -> None:
        self.stored, self.capacity = stored, stored[0].shape[2]  # each layer's (2, heads, places, head width)
        # By the parent's place and the token's mark. A parent always comes after its children.
        self._places: OrderedDict[tuple[int, int], int] = OrderedDict()

    def place(self, marks: list[int], most_new: int) -> tuple[list[int], int]:
        """The places of a prompt's first tokens, and how many of them had one. The caller must fill the others."""
        path: list[tuple[int, int]] = []
        parent, known = _ROOT, 0
        for mark in marks:
            if (node := (parent, mark)) in self._places:
                self._places.move_to_end(node)
                known += 1
            elif len(path) - known == most_new:
                break
            else:
                is_full = len(self._places) == self.capacity
                self._places[node] = self._places.popitem(last=False)[1] if is_full else len(self._places)
            path.append(node)
            parent = self._places[node]
        for node in reversed(path):
            self._places.move_to_end(node)
        return [self._places[node] for node in path], known

    def clear(self) -> None:
        self._places.clear()
