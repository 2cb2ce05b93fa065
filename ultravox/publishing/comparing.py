"""Measures how far an export's replies and logits are from its source's, with the plain forward that exports run."""

from dataclasses import dataclass, replace
from typing import Any

import psutil
import torch

from ultravox.evaluation.metrics.estimates import Answer
from ultravox.evaluation.metrics.text_metrics import error_rate
from ultravox.model.audio.processor import UltravoxProcessor
from ultravox.model.network.composite import UltravoxModel
from ultravox.model.pipeline import UltravoxPipeline
from ultravox.model.request import Options, Request, padded_inputs
from ultravox.model.weights.rounded_layers import rounding_once
from ultravox.runtime.hardware import has_native_bfloat16

_MAX_TOKENS = 64
# Both must be passed to fail. Words alone differ after any near tie, and a sure model's odds can move without harm.
MOST_WORD_ERRORS, MOST_DIVERGENCE = 0.1, 0.05


@dataclass(frozen=True)
class Replies:
    """A reply's `ids` include its stop token. `logits` is (tokens of all replies, vocabulary)."""

    ids: list[list[int]]
    texts: list[str]
    logits: torch.Tensor


@dataclass(frozen=True)
class Comparison:
    """`pairs` is the source's reply and the export's. The last two figures are over the tokens of the source's."""

    pairs: list[tuple[str, str]]
    word_errors: float
    divergence: float
    logit_gap: float

    @property
    def passed(self) -> bool:
        # A NaN is within no limit.
        return self.divergence <= MOST_DIVERGENCE or (self.word_errors <= MOST_WORD_ERRORS and self.divergence >= 0)

    def __str__(self) -> str:
        return (
            f"{sum(ours == theirs for ours, theirs in self.pairs)} of {len(self.pairs)} replies are the source "
            f"model's, with {self.word_errors:.1%} WER against them. KL is {self.divergence:.4f} nats a token, and the "
            f"largest gap in a logit is {self.logit_gap:.3g}."
        )


def _widen(model: UltravoxModel) -> None:
    """Keeps the values, which is what is compared. Emulated 16-bit products are many times slower."""
    is_native = model.dtype == torch.bfloat16 and has_native_bfloat16("cpu")
    if not is_native and sum(weight.nbytes for weight in model.parameters()) * 3 < psutil.virtual_memory().available:
        model.float().compute_dtype = None


class Asker:
    """Asks one model greedily, with no steering, as that would hide a fault."""

    def __init__(self, model: UltravoxModel, processor: UltravoxProcessor, requests: list[Request]) -> None:
        _widen(model)
        self.model, self.chat = model, processor.chat
        pipeline = UltravoxPipeline(model=model, processor=processor, device="cpu")
        whole = Options(max_clip_secs=3600)  # a clip that is padded for llama.cpp is heard at once there
        self.requests = pipeline.preprocess(
            [next(pipeline.preparer.check(replace(one, options=whole))) for one in requests]
        )
        self.stops = list(self.requests[0].options.stop_ids)

    @torch.no_grad()
    def _generate(self) -> list[list[int]]:
        options: Any = {"max_new_tokens": _MAX_TOKENS, "eos_token_id": self.stops, "loop_guard_tokens": 0}
        inputs = padded_inputs(self.model, self.requests)
        rows = self.model.generate_from(**inputs, **options)[:, inputs["input_ids"].shape[1] :].tolist()
        return [row[: next((at for at, token in enumerate(row) if token in self.stops), len(row)) + 1] for row in rows]

    @torch.no_grad()
    def _logits(self, replies: list[list[int]]) -> torch.Tensor:
        read = [replace(one, marks=one.marks + reply[:-1]) for one, reply in zip(self.requests, replies, strict=True)]
        inputs, longest = padded_inputs(self.model, read), max(map(len, replies))
        with rounding_once(self.model.language_model):
            logits = self.model.forward_from(
                inputs["embeddings"], inputs["attention_mask"], logits_to_keep=longest
            ).logits
        return torch.cat([own[-len(reply) :] for own, reply in zip(logits, replies, strict=True)]).float()

    def _texts(self, replies: list[list[int]]) -> list[str]:
        return [self.chat.decode([token for token in reply if token not in self.stops]) for reply in replies]

    def replies(self) -> Replies:
        ids = self._generate()
        return Replies(ids, self._texts(ids), self._logits(ids))

    def compare_with(self, source: Replies) -> Comparison:
        logits = self._logits(source.ids)
        # Where every token is the source's, generating would only find the same again.
        agrees = logits.argmax(-1).tolist() == [token for reply in source.ids for token in reply]
        pairs = list(zip(source.texts, source.texts if agrees else self._texts(self._generate()), strict=True))
        ours, theirs = source.logits.log_softmax(-1), logits.log_softmax(-1)
        divergence = (ours.exp() * (ours - theirs)).sum(-1).mean().clamp(min=0).item()
        word_errors = error_rate("wer", [Answer(*pair) for pair in pairs], {}).details["wer_raw"]
        return Comparison(pairs, word_errors, divergence, (logits - source.logits).abs().max().item())
