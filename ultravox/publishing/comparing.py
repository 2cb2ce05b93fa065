"""Measures how far an export's replies and logits are from its source's, through the pipeline that exports run."""

from dataclasses import dataclass, replace

import psutil
import torch

from ultravox.evaluation.metrics.estimates import Answer
from ultravox.evaluation.metrics.text_metrics import error_rate
from ultravox.model.audio.processor import UltravoxProcessor
from ultravox.model.chat.reply_reading import Reply
from ultravox.model.network.composite import UltravoxModel
from ultravox.model.pipeline import UltravoxPipeline
from ultravox.model.request import Options, Request, padded_inputs
from ultravox.model.weights.rounded_layers import rounding_once

# Clips are not cut into pieces, as vLLM and llama.cpp hear them whole.
_STEERED = Options(max_new_tokens=64, max_clip_secs=3600)
_UNSTEERED = replace(_STEERED, loop_guard_tokens=0, ctc_guide=0, constrain=False, min_confidence=0)
# Both must be passed to fail. Words alone differ after any near tie, and a sure model's odds can move without harm.
MOST_ERRORS, MOST_DIVERGENCE = 0.1, 0.05


@dataclass(frozen=True)
class Replies:
    """A reply's `ids` include its stop token. `logits` is (tokens of all replies, vocabulary), before any steering."""

    ids: list[list[int]]
    read: list[Reply]
    logits: torch.Tensor


@dataclass(frozen=True)
class Comparison:
    """`pairs` is the source's reply and the export's. `divergence` and `logit_gap` are over the source's tokens.

    `call_errors` is the share of replies whose calls differ. `lacks_steering` says that the source's own steering
    changed some reply, and that the export's runtime has none.
    """

    pairs: list[tuple[str, str]]
    word_errors: float
    divergence: float
    logit_gap: float
    call_errors: float = 0.0
    lacks_steering: bool = False

    @property
    def passed(self) -> bool:
        if max(self.word_errors, self.call_errors) <= MOST_ERRORS:
            return self.divergence >= 0  # which a NaN is not
        # Equal odds excuse other words only where the odds alone chose them.
        return self.divergence <= MOST_DIVERGENCE and not self.lacks_steering

    def __str__(self) -> str:
        calls = f" and other calls in {self.call_errors:.0%}" if self.call_errors else ""
        return (
            f"{sum(ours == theirs for ours, theirs in self.pairs)} of {len(self.pairs)} replies are the source "
            f"model's, with {self.word_errors:.1%} WER against them{calls}. KL is {self.divergence:.4f} nats a token, "
            f"and the largest gap in a logit is {self.logit_gap:.3g}."
        )


def widen(model: UltravoxModel) -> None:
    """Computes in float32 from the same values, which are what is compared, if there is room."""
    if sum(weight.nbytes for weight in model.parameters()) * 3 < psutil.virtual_memory().available:
        model.float().compute_dtype = None


def _calls(reply: Reply) -> list[object]:
    return [call["function"] for call in reply.calls]


class Asker:
    """Asks one model greedily. Unless it is `steered`, it has no constraint, CTC guide or loop guard."""

    def __init__(
        self, model: UltravoxModel, processor: UltravoxProcessor, requests: list[Request], steered: bool
    ) -> None:
        self.model, self.pipeline = model, UltravoxPipeline(model=model, processor=processor, device="cpu")
        options = _STEERED if steered else _UNSTEERED
        checked = [next(self.pipeline.preparer.check(replace(one, options=options))) for one in requests]
        self.requests = self.pipeline.preprocess(checked)

    def generate(self) -> tuple[list[list[int]], list[Reply]]:
        written, stops = self.pipeline._forward(self.requests), self.requests[0].options.stop_ids
        ids = [row[: next((at for at, one in enumerate(row) if one in stops), len(row)) + 1] for _, row in written]
        return ids, [replace(reply, confidence=None) for reply in self.pipeline.postprocess(written)]

    @torch.no_grad()
    def _logits(self, replies: list[list[int]]) -> torch.Tensor:
        read = [replace(one, marks=one.marks + reply[:-1]) for one, reply in zip(self.requests, replies, strict=True)]
        inputs, longest = padded_inputs(self.model, read), max(map(len, replies))
        with rounding_once(self.model.language_model):
            logits = self.model.forward_from(
                inputs["embeddings"], inputs["attention_mask"], logits_to_keep=longest
            ).logits
        return torch.cat([own[-len(reply) :] for own, reply in zip(logits, replies, strict=True)]).float()

    def replies(self) -> Replies:
        ids, read = self.generate()
        return Replies(ids, read, self._logits(ids))

    def compare_with(self, source: Replies, lacks_steering: bool) -> Comparison:
        logits, both = self._logits(source.ids), list(zip(source.read, self.generate()[1], strict=True))
        pairs = [(wanted.text, given.text) for wanted, given in both]
        ours, theirs = source.logits.log_softmax(-1), logits.log_softmax(-1)
        return Comparison(
            pairs,
            word_errors=error_rate("wer", [Answer(*pair) for pair in pairs], {}).details["wer_raw"],
            divergence=(ours.exp() * (ours - theirs)).sum(-1).mean().clamp(min=0).item(),
            logit_gap=(logits - source.logits).abs().max().item(),
            call_errors=sum(_calls(wanted) != _calls(given) for wanted, given in both) / len(both),
            lacks_steering=lacks_steering,
        )
