"""How a batch's replies are chosen, so that a row's reply does not depend on the rows beside it."""

from dataclasses import dataclass

import numpy as np
import torch
import transformers

from ultravox.model.network.composite import UltravoxModel
from ultravox.model.steering.call_constraint import CallConstraint
from ultravox.model.steering.ctc_guide import CtcGuide
from ultravox.model.steering.loop_guard import LoopGuard
from ultravox.model.steering.trust import HintTrust


@dataclass(frozen=True)
class Decoding:
    """Greedy at temperature 0. Otherwise each row has its own seed. `constraint` and `guides` serve one batch."""

    max_new_tokens: int
    temperature: float = 0.0
    seeds: tuple[tuple[int, ...], ...] = ()
    constraint: CallConstraint | None = None
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float | None = None
    loop_guard_tokens: int | None = None  # None: the model's own
    guides: tuple[HintTrust | CtcGuide | None, ...] = ()


class _RowSampler:
    """A logits processor whose highest score is a sample: the Gumbel-max trick, with a generator for each row."""

    def __init__(self, decoding: Decoding, device: torch.device) -> None:
        self.temperature, self.cuts = decoding.temperature, transformers.LogitsProcessorList()
        self.cuts += [transformers.TopKLogitsWarper(decoding.top_k)] if decoding.top_k else []
        self.cuts += [transformers.TopPLogitsWarper(decoding.top_p)] if decoding.top_p else []
        numbers = (int(np.random.SeedSequence(seed).generate_state(1)[0]) for seed in decoding.seeds)
        self.generators = [torch.Generator(device).manual_seed(number) for number in numbers if self.temperature]

    def keep(self, places: list[int]) -> None:
        self.generators = [self.generators[place] for place in places] if self.temperature else []

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if not self.temperature:
            return scores
        noise = [
            row.float().clone().exponential_(generator=own) for row, own in zip(scores, self.generators, strict=True)
        ]
        return self.cuts(ids, scores.float() / self.temperature) - torch.stack(noise).log()


class TokenChooser:
    """All that decides a batch's next tokens: each is the highest of the scores that this returns.

    It is called with each row's ids so far, of which the first `prompt_length` are not the reply's.
    """

    def __init__(self, decoding: Decoding, model: UltravoxModel, device: torch.device, prompt_length: int = 0) -> None:
        self.prompt_length = prompt_length
        self.steering = [one for one in (*decoding.guides, decoding.constraint) if one]
        guard = model.config.loop_guard_tokens if decoding.loop_guard_tokens is None else decoding.loop_guard_tokens
        self.guard = LoopGuard(guard, next(iter(model.stop_ids), 0))
        penalty = decoding.repetition_penalty
        self.penalty = penalty and transformers.RepetitionPenaltyLogitsProcessor(float(penalty))
        self.sampler = _RowSampler(decoding, device)

    def keep(self, places: list[int]) -> None:
        """Only these rows of the batch go on."""
        self.sampler.keep(places)
        for one in self.steering:
            one.keep(places)

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        written = ids[:, self.prompt_length :]
        scores = self.penalty(ids, scores) if self.penalty else scores
        for one in self.steering:
            scores = one(written, scores)
        return self.sampler(written, self.guard(written, scores))
