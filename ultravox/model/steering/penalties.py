"""Makes tokens that have already occurred less likely."""

from collections.abc import Iterable

import torch

from ultravox.model.steering.protocol import Steering


class RepetitionPenalty(Steering):
    """As in transformers, the prompt's tokens count too."""

    def __init__(self, factor: float, prompt: Iterable[int]) -> None:
        self.factor, self.prompt = factor, {token for token in prompt if token >= 0}

    def steer(self, reply: list[int], scores: torch.Tensor) -> None:
        seen = torch.tensor(list(self.prompt.union(reply)), dtype=torch.long).to(scores.device, non_blocking=True)
        scores[seen] = torch.where(scores[seen] < 0, scores[seen] * self.factor, scores[seen] / self.factor)
