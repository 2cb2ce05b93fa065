"""The check that an export makes of itself, as its own runtime will decode it, and the verdict."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ultravox.model.audio.processor import UltravoxProcessor
from ultravox.model.audio.waveforms import SAMPLE_RATE
from ultravox.model.input_errors import InputError
from ultravox.model.network.composite import UltravoxModel
from ultravox.publishing.check_clips import CheckClips
from ultravox.publishing.comparing import Asker, Comparison, Replies, widen
from ultravox.publishing.merging import load_as_stored
from ultravox.publishing.runtimes import dropped_steering, loaded_dtype, runs_our_code
from ultravox.runtime.hardware import has_native_bfloat16

log = logging.getLogger(__name__)

_LLAMA_CPP_SAMPLES = 30 * SAMPLE_RATE  # it pads each clip to this


def _padded(clip: Any) -> np.ndarray:
    return np.pad(clip, (0, _LLAMA_CPP_SAMPLES - len(clip)))


def _quick(model: UltravoxModel) -> UltravoxModel:
    """Emulated 16-bit products are many times slower."""
    if not (model.dtype == torch.bfloat16 and has_native_bfloat16("cpu")):
        widen(model)
    return model.eval()


@dataclass(frozen=True)
class SelfCheck:
    clips: CheckClips
    export_format: str
    source: Replies
    lacks_steering: bool

    @classmethod
    def begin(cls, source: str, processor: UltravoxProcessor, clips: CheckClips, export_format: str) -> "SelfCheck":
        """The source answers first and is then let go, so that two models are never in memory."""
        log.info("Checking against %s on %d row(s) of %s.", source, len(clips.requests), clips.origin)
        model = _quick(load_as_stored(source))
        replies = Asker(model, processor, clips.requests, steered=True).replies()
        unsteered = replies.read
        if dropped_steering(model.config, export_format):
            _, unsteered = Asker(model, processor, clips.requests, steered=False).generate()
        return cls(clips, export_format, replies, unsteered != replies.read)

    def of_folder(self, folder: Path) -> Comparison:
        processor = UltravoxProcessor.from_pretrained(folder)
        model = _quick(UltravoxModel.from_pretrained(folder, dtype=loaded_dtype(processor.config, self.export_format)))
        asker = Asker(model, processor, self.clips.requests, steered=runs_our_code(model.config, self.export_format))
        return asker.compare_with(self.source, self.lacks_steering)

    def of_gguf(self, model: UltravoxModel, processor: UltravoxProcessor) -> Comparison:
        """llama.cpp is not at hand, so `model` is given the files' precision and llama.cpp's padding."""
        for weight in model.parameters():
            if weight.is_floating_point() and weight.ndim > 1:
                weight.data = weight.data.to(loaded_dtype(model.config, "gguf")).to(weight.dtype)
        widen(model)
        requests = [replace(one, waveforms=list(map(_padded, one.waveforms))) for one in self.clips.requests]
        return Asker(model, processor, requests, steered=False).compare_with(self.source, self.lacks_steering)


def give_verdict(comparison: Comparison, remedy: Callable[[Comparison], str], keep_failed: bool) -> None:
    if comparison.passed:
        log.info("The check passed: %s", comparison)
        return
    wanted, given = next((pair for pair in comparison.pairs if pair[0] != pair[1]), comparison.pairs[0])
    failure = (
        f"The check FAILED: {comparison}\n  source: {wanted!r:.100}\n  export: {given!r:.100}\n{remedy(comparison)}"
    )
    if not keep_failed:
        raise InputError(f"{failure}\nNothing was written or uploaded. To have this export anyway, add --keep_failed.")
    log.warning("%s\nThe export is kept, as --keep_failed asks, and its card says that it failed.", failure)
