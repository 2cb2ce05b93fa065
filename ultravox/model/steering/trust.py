"""Has a transcribing model keep to its hint, except where it is sure of something else."""

from collections.abc import Sequence

import numpy as np
import torch

from ultravox.model.chat.chat_text import ChatText
from ultravox.model.listening.notes import as_written
from ultravox.model.network.config import UltravoxConfig


class _Follower:
    """Finds a reply's place in its hint, by the fewest edits."""

    def __init__(self, hint: list[int]) -> None:
        self.hint, self.places = np.array(hint), np.arange(len(hint) + 1)
        self.read: list[int] = []
        self.edits = self.places

    def places_after(self, reply: list[int]) -> list[int]:
        """None while the reply is off the hint, so that it finishes its own word."""
        if reply[: len(self.read)] != self.read:  # beams change places
            self.read, self.edits = [], self.places
        for token in reply[len(self.read) :]:
            edits = self.edits + 1
            edits[1:] = np.minimum(edits[1:], self.edits[:-1] + (self.hint != token))
            self.edits = np.minimum.accumulate(edits - self.places) + self.places
        self.read = reply
        if not reply:
            return [0]
        return (np.flatnonzero((self.edits[1:] == self.edits.min()) & (self.hint == reply[-1])) + 1).tolist()


class HintTrust:
    """A logits processor that adds `margin` to the score of the hint's next token, or at its end to a stop's."""

    def __init__(self, hints: list[list[int]], margin: float, stop_ids: list[int], prompt_length: int = 0) -> None:
        self.followers = [_Follower(hint) for hint in hints]
        self.margin, self.stop_ids, self.prompt_length = margin, stop_ids, prompt_length

    @classmethod
    def of(
        cls,
        config: UltravoxConfig,
        chat: ChatText,
        hints: Sequence[Sequence[str | None]],
        stop_ids: list[int],
        prompt_length: int = 0,
    ) -> "HintTrust | None":
        """`hints` is for each clip of each row. A reply follows its last clip's."""
        if not (margin := (config.hint_config or {}).get("trust")):
            return None
        texts = (as_written(config, row[-1] or "") if row else "" for row in hints)
        return cls([chat.encode(chat.defuse_data(text)) for text in texts], margin, stop_ids, prompt_length)

    def keep(self, places: list[int]) -> None:
        self.followers = [self.followers[place] for place in places]

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        each = len(ids) // len(self.followers)  # beams, or several replies to one prompt
        rows, tokens = list[int](), list[int]()
        for row, reply in enumerate(ids[:, self.prompt_length :].tolist()):
            follower = self.followers[row // each]
            for place in follower.places_after(reply) if len(follower.hint) else []:
                favoured = follower.hint[place : place + 1].tolist() or self.stop_ids
                rows += [row] * len(favoured)
                tokens += favoured
        favoured_scores = scores.to(torch.float32, copy=True)
        favoured_scores[rows, tokens] += self.margin
        return favoured_scores
