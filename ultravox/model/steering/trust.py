"""Has a transcript keep to its hint, except where the model is sure of something else. The hint is its draft too."""

import numpy as np
import torch

from ultravox.model.steering.protocol import Steering


class HintTrust(Steering):
    """Adds `margin` to the score of the hint's next token, or at its end to a stop's."""

    def __init__(self, hint: list[int], margin: float, stop_ids: list[int]) -> None:
        self.hint, self.margin, self.stop_ids = np.array(hint), margin, stop_ids
        self._read: list[int] = []
        # The fewest edits that turn each beginning of the hint into the tokens that were read.
        self._edits = self._places = np.arange(len(hint) + 1)

    def _places_after(self, reply: list[int]) -> list[int]:
        """Where in the hint the reply stands. Nowhere while it is off the hint, so that it finishes its own word."""
        if reply[: len(self._read)] != self._read:
            self._read, self._edits = [], self._places
        for token in reply[len(self._read) :]:
            edits = self._edits + 1
            edits[1:] = np.minimum(edits[1:], self._edits[:-1] + (self.hint != token))
            self._edits = np.minimum.accumulate(edits - self._places) + self._places
        self._read = list(reply)
        if not reply:
            return [0]
        return (np.flatnonzero((self._edits[1:] == self._edits.min()) & (self.hint == reply[-1])) + 1).tolist()

    def steer(self, reply: list[int], scores: torch.Tensor) -> None:
        places = self._places_after(reply) if self.margin else []
        for token in {token for place in places for token in self.hint[place : place + 1].tolist() or self.stop_ids}:
            scores[token] += self.margin

    def draft(self, reply: list[int]) -> list[int]:
        places = self._places_after(reply)
        return self.hint[places[0] :].tolist() if places else []
