"""Makes tokens that have already occurred less likely, and moves the odds of those that a caller names."""

from collections import Counter
from collections.abc import Iterable, Mapping

import torch

from ultravox.model.steering.protocol import Steering, sent


class RepetitionPenalty(Steering):
    """As in transformers, the prompt's tokens count too."""

    def __init__(self, factor: float, prompt: Iterable[int]) -> None:
        self.factor, self.prompt = factor, {token for token in prompt if token >= 0}

    def steer(self, reply: list[int], scores: torch.Tensor) -> None:
        seen = sent(list(self.prompt.union(reply)), scores.device)
        scores[seen] = torch.where(scores[seen] < 0, scores[seen] * self.factor, scores[seen] / self.factor)


class TokenBiases(Steering):
    """OpenAI's `logit_bias`, and its penalties, which count only the reply's tokens: for each use, and for any use."""

    def __init__(self, biases: Mapping[int, float], frequency: float, presence: float) -> None:
        self.biases, self.frequency, self.presence = biases, frequency, presence

    def steer(self, reply: list[int], scores: torch.Tensor) -> None:
        added = {token: -count * self.frequency - self.presence for token, count in Counter(reply).items()}
        added |= {token: added.get(token, 0) + bias for token, bias in self.biases.items()}
        scores[sent(list(added), scores.device)] += sent(list(added.values()), scores.device, scores.dtype)
