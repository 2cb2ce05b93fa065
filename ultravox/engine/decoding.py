"""How a batch's replies are chosen, so that a row's reply does not depend on the rows beside it."""

from dataclasses import dataclass

import numpy as np
import torch


@dataclass(frozen=True)
class Decoding:
    """Greedy at temperature 0. Otherwise each row samples from its own seed."""

    max_new_tokens: int
    temperature: float = 0.0
    seeds: tuple[tuple[int, ...], ...] = ()


class RowSampler:
    """A logits processor whose highest score is a sample: the Gumbel-max trick, with a generator for each row."""

    def __init__(self, decoding: Decoding, device: torch.device) -> None:
        self.temperature = decoding.temperature
        numbers = (int(np.random.SeedSequence(seed).generate_state(1)[0]) for seed in decoding.seeds)
        self.generators = [torch.Generator(device).manual_seed(number) for number in numbers if self.temperature]

    def keep(self, places: list[int]) -> None:
        self.generators = [self.generators[place] for place in places] if self.temperature else []

    def __call__(self, _ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if not self.temperature:
            return scores
        noise = [
            row.float().clone().exponential_(generator=own) for row, own in zip(scores, self.generators, strict=True)
        ]
        return scores.float() / self.temperature - torch.stack(noise).log()
