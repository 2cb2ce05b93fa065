"""A whole Whisper model, transcribing with its own decoder."""

import numpy as np
import torch
import transformers
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from ultravox.model.audio.waveforms import SAMPLE_RATE
from ultravox.model.input_errors import InputError
from ultravox.model.weights.model_files import hub_revision, read_backbone_config
from ultravox.runtime.hardware import choose_dtype

_WINDOW_SAMPLES = 30 * SAMPLE_RATE


def whisper_language(name: str | None) -> str | None:
    code = name and TO_LANGUAGE_CODE.get(name.lower(), name.lower())
    if code and code not in LANGUAGES:
        raise InputError(f"Whisper does not know the language '{name}'. Give a code such as en or de.")
    return code


class Transcriber:
    def __init__(
        self,
        source: str,
        language: str | None,
        device: torch.device,
        data_type: str = "auto",
        revision: str | None = None,
    ) -> None:
        if (kind := read_backbone_config(source, "Whisper model", revision).model_type) != "whisper":
            raise InputError(f"'{source}' is a {kind} model. Transcribing needs a Whisper model.")
        language, revision = whisper_language(language), hub_revision(revision) or "main"
        self.processor = transformers.WhisperProcessor.from_pretrained(source, revision=revision)
        self.model = transformers.WhisperForConditionalGeneration.from_pretrained(
            source,
            revision=revision,
            dtype=choose_dtype(data_type, device.type),
            device_map={"": device},
            use_kernels=False,
        )
        multilingual = getattr(self.model.generation_config, "is_multilingual", False)
        if not multilingual and language not in (None, "en"):
            raise InputError(f"'{source}' knows only English.")
        self.options = {"language": language, "task": "transcribe"} if multilingual else {}

    def _batch(self, clips: list[np.ndarray], long: bool) -> list[str]:
        padding = {"truncation": False, "padding": "longest"} if long else {}
        inputs = self.processor.feature_extractor(
            clips, sampling_rate=SAMPLE_RATE, return_attention_mask=True, return_tensors="pt", **padding
        ).to(self.model.device, self.model.dtype)
        # Timestamps are how Whisper moves its 30 s window through a longer clip.
        ids = self.model.generate(**inputs, return_timestamps=long, **self.options)
        texts = self.processor.batch_decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return [text.strip() for text in texts]

    def __call__(self, clips: list[np.ndarray]) -> list[str]:
        texts: dict[int, str] = {}
        for long in (False, True):
            if indices := [index for index, clip in enumerate(clips) if (len(clip) > _WINDOW_SAMPLES) == long]:
                texts.update(zip(indices, self._batch([clips[index] for index in indices], long), strict=True))
        return [texts[index] for index in range(len(clips))]
