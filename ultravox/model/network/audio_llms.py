"""The published audio LLMs, each of which is an encoder, a projector and an LLM of transformers' own classes.

A family says where those parts are, how its processor hears a clip, and how it is asked for a transcript. A clip is
heard as the stock model hears it alone, so where that attends to its padding, so do we.
"""

import importlib
import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers

from ultravox.model.audio.waveforms import SAMPLE_RATE
from ultravox.model.chat.clip_markup import ClipMarkup
from ultravox.model.chat.messages import AUDIO_PLACEHOLDER
from ultravox.model.input_errors import require
from ultravox.model.network.encoders import (
    CHUNK_SAMPLES,
    CHUNK_SECONDS,
    HOP,
    Encoder,
    in_chunks,
    lengthened,
    padded_chunks,
    real_places,
)

_CHUNK_COLUMNS = CHUNK_SAMPLES // HOP
# Past a clip's own mel columns, the windows of this many still reach into it.
_REACH = 2
# Voxtral is published with no template, as the mistral-common package lays out its prompts. This writes what that does.
_VOXTRAL_TEMPLATE = """{{- "<s>" -}}
{%- for message in messages -%}
  {%- if message.role == "assistant" -%}{{- message.content.rstrip(" ") ~ "</s>" -}}
  {%- elif message.role == "system" -%}{{- "[SYSTEM_PROMPT]" ~ message.content ~ "[/SYSTEM_PROMPT]" -}}
  {%- elif message.role == "user" and message.content is string -%}{{- "[INST]" ~ message.content ~ "[/INST]" -}}
  {%- elif message.role == "user" -%}
    {%- if messages | selectattr("role", "eq", "system") | list -%}
      {{- raise_exception("Voxtral takes no system prompt in a conversation with audio.") -}}
    {%- endif -%}
    {{- "[INST]" -}}
    {%- for part in message.content -%}{{- part.get("text", "[BEGIN_AUDIO][AUDIO]") -}}{%- endfor -%}
    {{- "[/INST]" -}}
  {%- endif -%}
{%- endfor -%}"""


class AudioLlm(Encoder):
    """`stack_factor` frames make one token. They are joined for the projector, unless it does that itself."""

    runs_chunks_alone = False
    least_samples = SAMPLE_RATE // 5  # the stock models miscount a clip of one token, or of none
    class_name: str
    prefix, projector_name, config_name = "audio_tower", "multi_modal_projector", "audio_config"
    stack_factor, projector_stacks = 1, False
    mask_name = "input_features_mask"
    extractor_options: dict[str, Any] = {}  # noqa: RUF012

    @classmethod
    def stock_class(cls) -> Any:
        return getattr(transformers, cls.class_name)

    def chat_template(self, published: str | None) -> str | None:
        """`published` is the processor's. With None, the tokenizer's serves."""
        return published

    def markup(self, tokenizer: Any, **own: Any) -> ClipMarkup:
        token = tokenizer.convert_ids_to_tokens(self.config.whole_config.audio_token_id)
        return ClipMarkup(str(self.config.audio_llm), token, **own)

    @property
    def language(self) -> str | None:
        return (self.config.chat_template_kwargs or {}).get("language")

    def stock_inputs(self, extractor: Any, waveform: np.ndarray) -> dict[str, torch.Tensor]:
        """What the family's processor gives the stock forward for one clip, beside the ids."""
        options = {"sampling_rate": SAMPLE_RATE, "return_tensors": "pt", "return_attention_mask": True}
        extracted = extractor([waveform], **options | self.extractor_options)
        mask = extracted.get("attention_mask", extracted.get(self.mask_name))
        return {"input_features": extracted["input_features"], self.mask_name: mask}

    def features(self, extractor: Any, waveform: np.ndarray) -> list[torch.Tensor]:
        self.check_length(waveform)
        return self._chunks(extractor, lengthened(waveform, self.least_samples))

    def _chunks(self, extractor: Any, waveform: np.ndarray) -> list[torch.Tensor]:
        raise NotImplementedError


def _mels_into_silence(extractor: Any, waveform: np.ndarray, columns: int) -> torch.Tensor:
    """The first columns of a chunk's log-mel when it is padded to 30 s, without computing the rest."""
    padded = lengthened(waveform, min((columns + 2 * _REACH) * HOP, CHUNK_SAMPLES))
    mels = extractor(padded, sampling_rate=SAMPLE_RATE, padding=False, return_tensors="pt")["input_features"]
    return mels[0, :, :columns]


class Qwen2Audio(AudioLlm):
    """Its layers mask the padding, but its convolutions read a column of it."""

    class_name, mask_name = "Qwen2AudioForConditionalGeneration", "feature_attention_mask"
    frames_per_second, longest_clip_secs = 25, CHUNK_SECONDS
    can_pack, pooling = True, 2

    def chat_template(self, published: str | None) -> str | None:
        return published or transformers.Qwen2AudioProcessor.default_chat_template.fget(None)

    def _chunks(self, extractor: Any, waveform: np.ndarray) -> list[torch.Tensor]:
        return [_mels_into_silence(extractor, waveform, 2 * math.ceil(len(waveform) / (2 * HOP)) + 1)]

    def silence(self) -> torch.Tensor:
        return torch.zeros(self.audio.num_mel_bins, 5)

    def frame_count(self, columns: int) -> int:
        return columns // 4

    def _run(self, tower: Any, chunks: list[torch.Tensor], counts: list[int]) -> Any:
        mels = torch.stack([F.pad(chunk, (0, _CHUNK_COLUMNS - chunk.shape[1])) for chunk in chunks])
        real = real_places([chunk.shape[1] // 2 for chunk in chunks], _CHUNK_COLUMNS // 2, mels.device)
        return tower(mels, (~real[:, None, None]).to(mels.dtype) * torch.finfo(mels.dtype).min).last_hidden_state


class Voxtral(AudioLlm):
    """It pads a clip to a multiple of 30 s, and the LLM reads all of that."""

    class_name, stack_factor = "VoxtralForConditionalGeneration", 4
    extractor_options = {"padding": True, "truncation": False, "pad_to_multiple_of": CHUNK_SAMPLES}  # noqa: RUF012

    def chat_template(self, published: str | None) -> str | None:
        return _VOXTRAL_TEMPLATE

    def markup(self, tokenizer: Any, **own: Any) -> ClipMarkup:
        lead = f"lang:{self.language}[TRANSCRIBE]" if self.language else "[TRANSCRIBE]"
        return super().markup(tokenizer, transcription=AUDIO_PLACEHOLDER, lead=lead)

    def heard_frames(self, seconds: float) -> float:
        return super().heard_frames(CHUNK_SECONDS * math.ceil(seconds / CHUNK_SECONDS))

    def stock_inputs(self, extractor: Any, waveform: np.ndarray) -> dict[str, torch.Tensor]:
        mels = super().stock_inputs(extractor, waveform)["input_features"][0]
        return {"input_features": torch.stack(mels.split(_CHUNK_COLUMNS, 1))}

    def _chunks(self, extractor: Any, waveform: np.ndarray) -> list[torch.Tensor]:
        return list(self.stock_inputs(extractor, waveform)["input_features"])

    def silence(self) -> torch.Tensor:
        return torch.zeros(self.audio.num_mel_bins, _CHUNK_COLUMNS)

    def frame_count(self, columns: int) -> int:
        return columns // 2

    def _run(self, tower: Any, chunks: list[torch.Tensor], counts: list[int]) -> Any:
        return tower(torch.stack(chunks)).last_hidden_state


class GlmAsr(AudioLlm):
    """Its layers attend to the padding, which the LLM does not read. A chunk ends in one column of that padding."""

    class_name, stack_factor = "GlmAsrForConditionalGeneration", 4
    longest_clip_secs = 630

    def markup(self, tokenizer: Any, **own: Any) -> ClipMarkup:
        return super().markup(tokenizer, transcription=f"{AUDIO_PLACEHOLDER}Please transcribe this audio into text")

    def computed_frames(self, seconds: float) -> float:
        return super().computed_frames(CHUNK_SECONDS * math.ceil(seconds / CHUNK_SECONDS))

    def _chunks(self, extractor: Any, waveform: np.ndarray) -> list[torch.Tensor]:
        sized = ((one, math.ceil(len(one) / HOP) + _REACH + 1) for one in in_chunks(waveform))
        chunks = (_repeating_the_end(_mels_into_silence(extractor, one, columns), columns) for one, columns in sized)
        return [chunk for chunk in chunks if self.frame_count(chunk.shape[1])]

    def silence(self) -> torch.Tensor:
        return torch.zeros(self.audio.num_mel_bins, 16)

    def frame_count(self, columns: int) -> int:
        return (columns - _REACH) // 2 // self.stack_factor * self.stack_factor

    def _run(self, tower: Any, chunks: list[torch.Tensor], counts: list[int]) -> Any:
        return tower(torch.stack([_repeating_the_end(chunk, _CHUNK_COLUMNS) for chunk in chunks])).last_hidden_state


def _repeating_the_end(mels: torch.Tensor, columns: int) -> torch.Tensor:
    return torch.cat([mels[:, :columns], mels[:, -1:].expand(-1, max(columns - mels.shape[1], 0))], 1)


class Qwen3Asr(AudioLlm):
    """Its convolutions take a second at a time. It writes the language before a transcript, unless it is told that."""

    class_name, frames_per_second = "Qwen3ASRForConditionalGeneration", 13
    extractor_options = {"padding": True, "truncation": False}  # noqa: RUF012

    def markup(self, tokenizer: Any, **own: Any) -> ClipMarkup:
        names = importlib.import_module("transformers.models.qwen3_asr.processing_qwen3_asr").LANGUAGE_CODE_TO_NAME
        lead = f"language {names.get(self.language, self.language)}<asr_text>"
        own = {"lead" if self.language else "written_lead": lead, "lead_end": "<asr_text>", "only_transcribes": True}
        return super().markup(tokenizer, transcription=AUDIO_PLACEHOLDER, **own)

    def _chunks(self, extractor: Any, waveform: np.ndarray) -> list[torch.Tensor]:
        mels, mask = self.stock_inputs(extractor, waveform).values()
        return [mels[0, :, : int(mask.sum())]]

    def silence(self) -> torch.Tensor:
        return torch.zeros(self.audio.num_mel_bins, 16)

    def frame_count(self, columns: int) -> int:
        windows, rest = divmod(columns, 2 * self.audio.n_window)
        return 13 * windows + math.ceil(rest / 8)

    def _run(self, tower: Any, chunks: list[torch.Tensor], counts: list[int]) -> Any:
        mels = padded_chunks(chunks).transpose(1, 2)
        mels = F.pad(mels, (0, -mels.shape[2] % (2 * self.audio.n_window))).contiguous()
        real = real_places([chunk.shape[1] for chunk in chunks], mels.shape[2], mels.device)
        return tower(mels, real.int()).last_hidden_state.split(counts)


class GraniteSpeech(AudioLlm):
    """Its projector reads windows of frames. Each clip's are filled up with zeros, so that none holds two clips."""

    class_name, runs_chunks_alone = "GraniteSpeechForConditionalGeneration", True
    prefix, projector_name, config_name = "encoder", "projector", "encoder_config"
    projector_stacks = True

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.stack_factor, self.window = config.whole_config.downsample_rate, config.whole_config.window_size

    @classmethod
    def model_class(cls, audio_config: Any) -> Any:
        return transformers.GraniteSpeechCTCEncoder

    def extractor(self, **access: Any) -> Any:
        require("torchaudio", "Granite Speech's feature extractor")
        return super().extractor(**access)

    def markup(self, tokenizer: Any, **own: Any) -> ClipMarkup:
        transcription = f"{AUDIO_PLACEHOLDER}can you transcribe the speech into a written format?"
        return super().markup(tokenizer, takes_parts=False, transcription=transcription)

    def stock_inputs(self, extractor: Any, waveform: np.ndarray) -> dict[str, torch.Tensor]:
        extracted = extractor(waveform)
        return {name: extracted[name] for name in ("input_features", self.mask_name)}

    def _chunks(self, extractor: Any, waveform: np.ndarray) -> list[torch.Tensor]:
        return [extractor(waveform)["input_features"][0].T]

    def silence(self) -> torch.Tensor:
        return torch.zeros(self.audio.input_dim, self.window)

    def frame_count(self, columns: int) -> int:
        return columns + -columns % self.window

    def _run(self, tower: Any, chunks: list[torch.Tensor], counts: list[int]) -> Any:
        frames = super()._run(tower, [chunk.T[None] for chunk in chunks], counts)
        return [F.pad(own, (0, 0, 0, count - len(own))) for own, count in zip(frames, counts, strict=True)]


class Gemma4Audio(AudioLlm):
    class_name, projector_name = "Gemma4ForConditionalGeneration", "embed_audio"
    frames_per_second, longest_clip_secs = 25, CHUNK_SECONDS

    @property
    def width(self) -> int:
        return self.audio.output_proj_dims

    def markup(self, tokenizer: Any, **own: Any) -> ClipMarkup:
        return super().markup(tokenizer, around=(tokenizer.boa_token, tokenizer.eoa_token))

    def _chunks(self, extractor: Any, waveform: np.ndarray) -> list[torch.Tensor]:
        mels, mask = self.stock_inputs(extractor, waveform).values()
        return [mels[0, mask[0]].T]

    def silence(self) -> torch.Tensor:
        return torch.zeros(self.audio.subsampling_conv_channels[0], 8)

    def frame_count(self, columns: int) -> int:
        return math.ceil(columns / 4)

    def _run(self, tower: Any, chunks: list[torch.Tensor], counts: list[int]) -> Any:
        mels = padded_chunks(chunks)
        return tower(mels, real_places([one.shape[1] for one in chunks], mels.shape[1], mels.device)).last_hidden_state


AUDIO_LLMS: dict[str, type[AudioLlm]] = {
    "qwen2_audio": Qwen2Audio,
    "qwen3_asr": Qwen3Asr,
    "voxtral": Voxtral,
    "glmasr": GlmAsr,
    "granite_speech": GraniteSpeech,
    "gemma4": Gemma4Audio,
}
