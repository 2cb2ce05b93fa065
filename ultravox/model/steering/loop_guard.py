"""Ends a reply that goes round in a loop, as a small LLM that has lost its place in the audio may.

Right answers repeat themselves too: the zeros of a number, two calls to one tool. So no token is ever forbidden. A
reply is only stopped once it has repeated far longer than an answer does, and then loses its repeats.
"""

import torch

from ultravox.model.steering.protocol import Steering

# A loop is this many copies of a stretch, end to end, that cover this many times the guard's size.
_COPIES, _SIZES = 8, 16


def _repeated(ids: list[int], period: int) -> int:
    """How many of the last tokens each equal the one `period` before."""
    count = 0
    while count + period < len(ids) and ids[-1 - count] == ids[-1 - count - period]:
        count += 1
    return count


def looping(ids: list[int], copies: int, least: int) -> int:
    """How many tokens follow the first copy, if `ids` ends in `copies` of a stretch that cover `least` tokens."""
    for period in range(1, len(ids) // copies + 1):
        if (count := _repeated(ids, period)) + period >= max(copies * period, least):
            return count
    return 0


def without_loop(ids: list[int], size: int, has_ended: bool) -> list[int]:
    """A reply that never ended is no right answer, so two copies that cover twice `size` are taken for its loop."""
    count = size and (looping(ids, _COPIES, _SIZES * size) or (0 if has_ended else looping(ids, 2, 2 * size)))
    return ids[: len(ids) - count]


def settled(ids: list[int], size: int) -> list[int]:
    """The part of an unfinished reply that `without_loop` will keep, however the reply goes on."""
    return ids[: len(ids) - max((_repeated(ids, period) for period in range(1, len(ids))), default=0)] if size else ids


class LoopGuard(Steering):
    """Leaves a looping reply only its stop token."""

    def __init__(self, size: int, stop_id: int) -> None:
        self.least, self.stop_id = _SIZES * size, stop_id

    def steer(self, reply: list[int], scores: torch.Tensor) -> None:
        if len(reply) >= self.least and looping(reply, _COPIES, self.least):
            scores.fill_(-torch.inf)[self.stop_id].zero_()
