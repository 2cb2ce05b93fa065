"""An encoder's own CTC head, writing the transcripts that a model reads as hints, in one pass over its frames."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from ultravox.model.audio.processor import load_tokenizer
from ultravox.model.input_errors import InputError
from ultravox.model.listening.hint_config import Cue, HintConfig
from ultravox.model.network.encoders import encoder_family
from ultravox.model.weights.backbones import Backbone
from ultravox.model.weights.model_files import check_revision, hub_revision, open_weights, read_backbone_config


def ctc_head(hints: HintConfig, audio_config: Any, **access: Any) -> list[Any]:
    """Its weight and its bias, as lazy tensors."""
    name = encoder_family(audio_config).ctc_head
    weights = open_weights(hints.model, revision=hub_revision(hints.revision), **access) if name else {}
    if f"{name}.weight" not in weights:
        raise InputError(
            f"hint_config needs a whole Whisper or an encoder with a CTC head, and '{hints.model}' is neither."
        )
    return [weights[f"{name}.weight"], weights[f"{name}.bias"]]


class CtcHints:
    """It reads no cue: hot words reach only the LLM."""

    def __init__(
        self, hints: HintConfig, audio_config: Any, device: torch.device, dtype: torch.dtype, **access: Any
    ) -> None:
        source, revision = hints.model, hints.revision
        check_revision(source, "audio_model", revision)
        weight, bias = (one[...].to(device, torch.float32) for one in ctc_head(hints, audio_config, **access))
        self.languages = [hints.language or "en"]
        self.weight, self.bias, self.dtype = weight.flatten(1), bias, dtype
        whole = read_backbone_config(source, "audio_model", revision, **access)
        self.tokenizer = load_tokenizer(source, whole, revision=hub_revision(revision), **access)
        self._published, self._access = Backbone("audio_tower", "audio_model", audio_config, source, revision), access

    @functools.cached_property
    def encoder(self) -> Any:
        """As it was published, for a model whose own has been changed."""
        return self._published.load(self.dtype, device_map={"": self.weight.device}, **self._access)

    def check(self, cue: Cue) -> None:
        """A CTC head takes no language."""

    @torch.no_grad()
    def of_clips(self, clips: Sequence[list[torch.Tensor]], cues: Sequence[Cue]) -> list[str]:
        """Each clip is given as the frames of its chunks."""
        if not (chunks := [chunk for clip in clips for chunk in clip]):
            return [""] * len(clips)
        ids = F.linear(torch.cat(chunks).to(self.weight), self.weight, self.bias).argmax(1).cpu()
        # These tokenizers join repeats and drop blanks themselves. Skipping special tokens would join across a blank.
        texts = (self.tokenizer.decode(own.tolist()) for own in ids.split(list(map(len, chunks))))
        joined = (" ".join([next(texts) for _ in clip]) for clip in clips)
        return [" ".join(text.replace(str(self.tokenizer.unk_token), " ").split()) for text in joined]
