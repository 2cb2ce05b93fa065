"""The check that an export makes of itself when it changes the weights, and what the user is told of it."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ultravox.model.audio.processor import UltravoxProcessor
from ultravox.model.audio.waveforms import SAMPLE_RATE
from ultravox.model.network.composite import UltravoxModel
from ultravox.publishing.check_clips import CheckClips
from ultravox.publishing.comparing import Asker, Comparison, Replies
from ultravox.publishing.merging import load_as_stored

log = logging.getLogger(__name__)

# llama.cpp pads a clip to 30 s, and then adds as much silence again.
_LLAMA_CPP_SAMPLES = 60 * SAMPLE_RATE
_MOST_ROUNDED_AWAY = 0.05


@dataclass(frozen=True)
class SelfCheck:
    clips: CheckClips
    source: Replies

    @classmethod
    def begin(cls, source: str, processor: UltravoxProcessor, clips: CheckClips) -> "SelfCheck":
        """The source answers first and is then let go, so that two models are never in memory."""
        log.info("Checking against %s on %d row(s) of %s.", source, len(clips.requests), clips.origin)
        return cls(clips, Asker(load_as_stored(source).eval(), processor, clips.requests).replies())

    def of_folder(self, folder: Path) -> Comparison:
        model, processor = UltravoxModel.from_pretrained(folder), UltravoxProcessor.from_pretrained(folder)
        return Asker(model, processor, self.clips.requests).compare_with(self.source)

    def of_gguf(self, model: UltravoxModel, processor: UltravoxProcessor) -> Comparison:
        """llama.cpp is not at hand, so `model` is given the files' precision and llama.cpp's padding."""
        for weight in model.parameters():
            if weight.is_floating_point() and weight.ndim > 1:
                weight.data = weight.data.half().to(weight.dtype)
        requests = [
            replace(one, waveforms=[np.pad(clip, (0, _LLAMA_CPP_SAMPLES - len(clip))) for clip in one.waveforms])
            for one in self.clips.requests
        ]
        return Asker(model, processor, requests).compare_with(self.source)


def tell_result(comparison: Comparison, remedy: Callable[[], str]) -> None:
    if comparison.passed:
        log.info("The check passed: %s", comparison)
        return
    wanted, given = next((pair for pair in comparison.pairs if pair[0] != pair[1]), comparison.pairs[0])
    log.warning("The check FAILED: %s\n  source: %.100r\n  export: %.100r\n%s", comparison, wanted, given, remedy())


def warn_of_rounding(share: float, dtype: object, comparison: Comparison | None) -> None:
    """`share` is how much of the adapters' change is lost in `dtype`."""
    if share > _MOST_ROUNDED_AWAY:
        log.warning(
            "The adapters are small beside the weights, so %s rounds away %.0f%% of their change%s. To keep it, hand "
            "on the run folder, or load an hf export with dtype=torch.float32.",
            str(dtype).removeprefix("torch."),
            100 * share,
            f", and a logit moves by up to {comparison.logit_gap:.3g}" if comparison else "",
        )
