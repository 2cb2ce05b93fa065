"""What differs between the families of audio encoder: their features, their frames, and how each is run so that a
chunk's frames never depend on its neighbours in the batch.

Features are (channels, time) for every family: mel bins, or one channel of samples.
"""

import importlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch.nn.utils.rnn import pad_sequence
from transformers.models.whisper.modeling_whisper import WhisperEncoder

from ultravox.model.audio.pauses import cut_at_pauses
from ultravox.model.audio.waveforms import SAMPLE_RATE
from ultravox.model.input_errors import InputError, first_line
from ultravox.model.weights.model_files import hub_revision

WHISPER = "whisper"
HOP = 160
CHUNK_SECONDS = 30
CHUNK_SAMPLES = CHUNK_SECONDS * SAMPLE_RATE


def lengthened(waveform: np.ndarray, samples: int) -> np.ndarray:
    return np.pad(waveform, (0, max(samples - len(waveform), 0)))


def in_chunks(waveform: np.ndarray) -> list[np.ndarray]:
    return [waveform[start : start + CHUNK_SAMPLES] for start in range(0, len(waveform), CHUNK_SAMPLES)]


def padded_chunks(chunks: list[torch.Tensor]) -> torch.Tensor:
    """(channels, time) per chunk -> (chunks, time, channels)."""
    return pad_sequence([chunk.T for chunk in chunks], batch_first=True)


def real_places(lengths: list[int], size: int, device: torch.device) -> torch.Tensor:
    """(chunks, size), true before each length."""
    return (torch.arange(size) < torch.tensor(lengths)[:, None]).to(device, non_blocking=True)


def _after_convolutions(length: int, kernels: Sequence[int], strides: Sequence[int]) -> int:
    for kernel, stride in zip(kernels, strides, strict=True):
        length = (length - kernel) // stride + 1
    return length


class Encoder:
    """One family, for the model of `config`. As it stands, this takes samples and runs one chunk at a time."""

    frames_per_second: float = 50
    least_samples = 880  # two frames in the wav2vec2 family, whose normalisation fails on one
    longest_clip_secs = math.inf
    # Some convolutions read padding whatever the mask says, so their chunks share no batch.
    runs_chunks_alone = True
    # Whether its layers are Whisper's, which the engine runs on chunks laid end to end, and how many of their frames
    # are averaged into one.
    can_pack, pooling = False, 1
    extractor_name = "Wav2Vec2FeatureExtractor"
    # Where its tensors lie in a published model that holds more, if transformers does not know.
    prefix: str | None = None
    ctc_head: str | None = None

    def __init__(self, config: Any) -> None:
        self.config, self.audio = config, config.audio_config

    @classmethod
    def model_class(cls, audio_config: Any) -> Any:
        return transformers.MODEL_MAPPING[type(audio_config)]

    @property
    def width(self) -> int:
        """Of a frame."""
        return self.audio.hidden_size

    @property
    def inner_width(self) -> int:
        return getattr(self.audio, "intermediate_size", None) or 4 * self.audio.hidden_size

    def heard_frames(self, seconds: float) -> float:
        """About how many of a clip's frames reach the projector."""
        padded = CHUNK_SECONDS * math.ceil(seconds / CHUNK_SECONDS) if self.config.pad_audio_to_30s else seconds
        return padded * self.frames_per_second

    def computed_frames(self, seconds: float) -> float:
        """About how many its layers work on."""
        return self.pooling * self.heard_frames(seconds) + self.config.silent_frames

    def extractor(self, **access: Any) -> Any:
        if (source := self.config.audio_model_id) is None:
            return getattr(transformers, self.extractor_name)()
        try:
            revision = hub_revision(self.config.audio_model_revision)
            return transformers.AutoFeatureExtractor.from_pretrained(source, revision=revision, **access)
        except OSError as error:
            raise InputError(f"audio_model '{source}' has no preprocessor_config.json: {first_line(error)}") from error

    def check_length(self, waveform: np.ndarray) -> None:
        if len(waveform) > self.longest_clip_secs * SAMPLE_RATE:
            raise InputError(
                f"A clip lasts {len(waveform) / SAMPLE_RATE:.1f} s, and a {self.config.audio_llm} model hears only the "
                f"first {self.longest_clip_secs:g} s. `prepare segment` cuts recordings."
            )

    def features(self, extractor: Any, waveform: np.ndarray) -> list[torch.Tensor]:
        """One 16 kHz clip as the features of each of its chunks."""
        options = {"sampling_rate": SAMPLE_RATE, "return_tensors": "pt"}
        extracted = (extractor(lengthened(one, self.least_samples), **options) for one in in_chunks(waveform))
        return list(map(self._chunk_of, extracted))

    def _chunk_of(self, extracted: Any) -> torch.Tensor:
        return extracted["input_values"]

    def silence(self) -> torch.Tensor:
        """About the least that it takes."""
        return torch.zeros(1, 1600)

    def frame_count(self, columns: int) -> int:
        return _after_convolutions(columns, self.audio.conv_kernel, self.audio.conv_stride)

    def encode(self, tower: Any, chunks: list[torch.Tensor], latency_block: int | None = None) -> list[torch.Tensor]:
        """(channels, time) per chunk -> (frames, width) per chunk."""
        counts = [self.frame_count(chunk.shape[1]) for chunk in chunks]
        return [row[:count] for row, count in zip(self._run(tower, chunks, counts), counts, strict=True)]

    def _run(self, tower: Any, chunks: list[torch.Tensor], counts: list[int]) -> Any:
        """Each chunk's frames, with any padding after them."""
        return [tower(chunk).last_hidden_state[0] for chunk in chunks]


class Wav2Vec2Alone(Encoder):
    ctc_head = "lm_head"


class Wav2Vec2(Wav2Vec2Alone):
    runs_chunks_alone = False

    def _run(self, tower: Any, chunks: list[torch.Tensor], counts: list[int]) -> Any:
        # The convolutions normalise over time, so each chunk passes them alone.
        projected = tower.feature_projection(padded_chunks([tower.feature_extractor(chunk)[0] for chunk in chunks]))
        projected = projected[0] if isinstance(projected, tuple) else projected
        return tower.encoder(projected, attention_mask=real_places(counts, max(counts), projected.device))[0]


class Wav2Vec2Bert(Wav2Vec2Alone):
    extractor_name = "SeamlessM4TFeatureExtractor"

    def _chunk_of(self, extracted: Any) -> torch.Tensor:
        return extracted["input_features"][0].T

    def silence(self) -> torch.Tensor:
        return torch.zeros(self.audio.feature_projection_input_dim, 2)

    def frame_count(self, columns: int) -> int:
        return columns

    def _run(self, tower: Any, chunks: list[torch.Tensor], counts: list[int]) -> Any:
        return super()._run(tower, [chunk.T[None] for chunk in chunks], counts)


class Moonshine(Encoder):
    frames_per_second = SAMPLE_RATE / 384
    least_samples = 1600
    prefix = r"(?:model\.)?encoder"

    @classmethod
    def model_class(cls, audio_config: Any) -> Any:
        return importlib.import_module("transformers.models.moonshine.modeling_moonshine").MoonshineEncoder

    def frame_count(self, columns: int) -> int:
        return _after_convolutions(columns, (127, 7, 3), (64, 3, 2))


class Parakeet(Encoder):
    runs_chunks_alone = False
    extractor_name = "ParakeetFeatureExtractor"
    prefix, ctc_head = "encoder", "ctc_head"

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.frames_per_second = SAMPLE_RATE / HOP / self.audio.subsampling_factor

    def _chunk_of(self, extracted: Any) -> torch.Tensor:
        return extracted["input_features"][0, extracted["attention_mask"][0]].T

    def silence(self) -> torch.Tensor:
        return torch.zeros(self.audio.num_mel_bins, 2 * self.audio.subsampling_factor)

    def frame_count(self, columns: int) -> int:
        return -(-columns // self.audio.subsampling_factor)

    def _run(self, tower: Any, chunks: list[torch.Tensor], counts: list[int]) -> Any:
        mels = padded_chunks(chunks)
        return tower(mels, real_places([one.shape[1] for one in chunks], mels.shape[1], mels.device)).last_hidden_state


class SpeechEncoder(WhisperEncoder):
    """Whisper's encoder alone, so that its decoder is never read."""

    _keys_to_ignore_on_load_unexpected = ["decoder", "proj_out"]  # noqa: RUF012


class Whisper(Encoder):
    runs_chunks_alone, can_pack = False, True

    @classmethod
    def model_class(cls, audio_config: Any) -> Any:
        return SpeechEncoder

    @property
    def inner_width(self) -> int:
        return self.audio.encoder_ffn_dim

    def extractor(self, **access: Any) -> Any:
        return transformers.WhisperFeatureExtractor(feature_size=self.audio.num_mel_bins)

    def features(self, extractor: Any, waveform: np.ndarray) -> list[torch.Tensor]:
        options = {"sampling_rate": SAMPLE_RATE, "padding": "longest", "truncation": False, "return_tensors": "pt"}
        mels = (extractor(one, **options)["input_features"][0] for one in whisper_stretches(self.config, waveform))
        return [chunk for one in mels for chunk in one.split(2 * self.audio.max_source_positions, dim=1)]

    def silence(self) -> torch.Tensor:
        return torch.zeros(self.audio.num_mel_bins, 2)

    def frame_count(self, columns: int) -> int:
        return (columns + 1) // 2

    def encode(self, tower: Any, chunks: list[torch.Tensor], latency_block: int | None = None) -> list[torch.Tensor]:
        lengths = [chunk.shape[1] for chunk in chunks]
        mels = padded_chunks(chunks).transpose(1, 2)
        frames = encode_padded_whisper(tower, mels, torch.tensor(lengths, device=mels.device), latency_block)
        return [row[: self.frame_count(length)] for row, length in zip(frames, lengths, strict=True)]


ENCODERS: dict[str, type[Encoder]] = {
    WHISPER: Whisper,
    "parakeet_encoder": Parakeet,
    "moonshine": Moonshine,
    **dict.fromkeys(("wav2vec2", "hubert", "wavlm", "unispeech", "unispeech-sat"), Wav2Vec2),
    **dict.fromkeys(("data2vec-audio", "wav2vec2-conformer"), Wav2Vec2Alone),
    "wav2vec2-bert": Wav2Vec2Bert,
}


def encoder_family(audio_config: Any) -> type[Encoder]:
    if audio_config.model_type not in ENCODERS:
        raise InputError(
            f"audio_model is a '{audio_config.model_type}' model. Use one of: {', '.join(ENCODERS)}. A whole audio LLM "
            "is given as model_load_dir."
        )
    return ENCODERS[audio_config.model_type]


def check_encoder(config: Any) -> None:
    if getattr(config.encoder.audio, "add_adapter", False):
        raise InputError("audio_model has a length adapter (add_adapter), which is not supported. Use its base model.")
    for key in ("audio_latency_block_size", "pad_audio_to_30s", "num_projector_layers"):
        if getattr(config, key) and config.audio_config.model_type != WHISPER:
            raise InputError(f"{key} needs a Whisper encoder. Remove it, or change audio_model.")


def whisper_stretches(config: Any, waveform: np.ndarray) -> list[np.ndarray]:
    """What Whisper's log-mel is taken over: the clip or, if chunks end in silence, each of those."""
    step, silence = CHUNK_SAMPLES if config.pad_audio_to_30s else HOP, 2 * HOP * config.silent_frames
    return [
        np.pad(piece, (0, max(-len(piece) % step, 2 * HOP - len(piece)) + silence))
        for piece in (cut_at_pauses([waveform], CHUNK_SAMPLES - silence) if silence else [waveform])
    ]


def latency_mask(frames: int, block_size: int, device: torch.device) -> torch.Tensor:
    """(frames, frames), true where a frame may attend: to its own block and to earlier ones."""
    blocks = torch.arange(frames, device=device) // block_size
    return blocks[None, :] <= blocks[:, None]


def encode_padded_whisper(
    encoder: Any, mels: torch.Tensor, lengths: torch.Tensor, latency_block_size: int | None
) -> torch.Tensor:
    """(chunks, mel bins, time) -> (chunks, frames, width). The stock forward insists on 30 seconds."""
    time = torch.arange(mels.shape[2], device=mels.device)
    hidden = F.gelu(encoder.conv1(mels)) * (time < lengths[:, None])[:, None]
    hidden = F.gelu(encoder.conv2(hidden)).transpose(1, 2)
    frames = hidden.shape[1]
    hidden = hidden + encoder.embed_positions.weight[:frames].to(hidden.dtype)
    allowed = (time[:frames] < ((lengths + 1) // 2)[:, None])[:, None, None, :]
    if latency_block_size is not None:
        allowed = allowed & latency_mask(frames, latency_block_size, mels.device)
    mask = (~allowed).to(mels.dtype) * torch.finfo(mels.dtype).min
    for layer in encoder.layers:
        hidden = layer(hidden, mask)
    return encoder.layer_norm(hidden)
