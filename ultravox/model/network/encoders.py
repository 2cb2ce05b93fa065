"""What differs between the families of audio encoder: their features, their frames, and how each is run so that a
chunk's frames never depend on its neighbours in the batch.

Features are (channels, time) for every family: mel bins for Whisper, one channel of samples for wav2vec2.
"""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch.nn.utils.rnn import pad_sequence

from ultravox.model.audio.pauses import cut_at_pauses
from ultravox.model.audio.waveforms import SAMPLE_RATE
from ultravox.model.input_errors import InputError, first_line
from ultravox.model.weights.model_files import hub_revision

FRAMES_PER_SECOND = 50
WHISPER = "whisper"
W2V_BERT = "wav2vec2-bert"
MASKABLE_TYPES = ("wav2vec2", "hubert", "wavlm", "unispeech", "unispeech-sat")
# Convolutions inside these read padding whatever the mask says, so they run one chunk at a time.
ONE_BY_ONE_TYPES = ("data2vec-audio", "wav2vec2-conformer", W2V_BERT)
HOP = 160
_CHUNK_SAMPLES = 30 * SAMPLE_RATE
# Enough for two frames in every member of the wav2vec2 family, whose normalisation fails on one.
_MIN_WAV2VEC2_SAMPLES = 880


def check_encoder(config: Any) -> None:
    audio_config, supported = config.audio_config, (WHISPER, *MASKABLE_TYPES, *ONE_BY_ONE_TYPES)
    if audio_config.model_type not in supported:
        raise InputError(f"audio_model is a '{audio_config.model_type}' model. Use one of: {', '.join(supported)}.")
    if getattr(audio_config, "add_adapter", False):
        raise InputError("audio_model has a length adapter (add_adapter), which is not supported. Use its base model.")
    for key in ("audio_latency_block_size", "pad_audio_to_30s", "num_projector_layers"):
        if getattr(config, key) and audio_config.model_type != WHISPER:
            raise InputError(f"{key} needs a Whisper encoder. Remove it, or change audio_model.")


def load_feature_extractor(config: Any, **access: Any) -> Any:
    source, audio_config = config.audio_model_id, config.audio_config
    if audio_config.model_type == WHISPER:
        return transformers.WhisperFeatureExtractor(feature_size=audio_config.num_mel_bins)
    if source is None:
        bert = audio_config.model_type == W2V_BERT
        return transformers.SeamlessM4TFeatureExtractor() if bert else transformers.Wav2Vec2FeatureExtractor()
    try:
        revision = hub_revision(config.audio_model_revision)
        return transformers.AutoFeatureExtractor.from_pretrained(source, revision=revision, **access)
    except OSError as error:
        raise InputError(f"audio_model '{source}' has no preprocessor_config.json: {first_line(error)}") from error


def whisper_stretches(config: Any, waveform: np.ndarray) -> list[np.ndarray]:
    """What Whisper's log-mel is taken over: the clip or, if chunks end in silence, each of those."""
    step, silence = _CHUNK_SAMPLES if config.pad_audio_to_30s else HOP, 2 * HOP * config.silent_frames
    return [
        np.pad(piece, (0, max(-len(piece) % step, 2 * HOP - len(piece)) + silence))
        for piece in (cut_at_pauses([waveform], _CHUNK_SAMPLES - silence) if silence else [waveform])
    ]


def encoder_inputs(config: Any, extractor: Any, waveform: np.ndarray) -> list[torch.Tensor]:
    """One 16 kHz clip as the features of each chunk of up to 30 seconds."""
    audio_config = config.audio_config
    if audio_config.model_type == WHISPER:
        options = {"sampling_rate": SAMPLE_RATE, "padding": "longest", "truncation": False, "return_tensors": "pt"}
        mels = (extractor(one, **options)["input_features"][0] for one in whisper_stretches(config, waveform))
        return [chunk for one in mels for chunk in one.split(2 * audio_config.max_source_positions, dim=1)]
    chunks = []
    for start in range(0, len(waveform), _CHUNK_SAMPLES):
        samples = waveform[start : start + _CHUNK_SAMPLES]
        samples = np.pad(samples, (0, max(_MIN_WAV2VEC2_SAMPLES - len(samples), 0)))
        values = extractor(samples, sampling_rate=SAMPLE_RATE, return_tensors="pt")
        chunks.append(values["input_features"][0].T if audio_config.model_type == W2V_BERT else values["input_values"])
    return chunks


def silent_features(audio_config: Any) -> torch.Tensor:
    """About the least that the encoder takes."""
    if audio_config.model_type == WHISPER:
        return torch.zeros(audio_config.num_mel_bins, 2)
    is_bert = audio_config.model_type == W2V_BERT
    return torch.zeros(audio_config.feature_projection_input_dim, 2) if is_bert else torch.zeros(1, 1600)


def encoded_seconds(seconds: float, padded: bool) -> float:
    return 30 * math.ceil(seconds / 30) if padded else seconds


def frame_count(audio_config: Any, feature_length: int) -> int:
    if audio_config.model_type == WHISPER:
        return (feature_length + 1) // 2
    if audio_config.model_type != W2V_BERT:
        for kernel, stride in zip(audio_config.conv_kernel, audio_config.conv_stride, strict=True):
            feature_length = (feature_length - kernel) // stride + 1
    return feature_length


def latency_mask(frames: int, block_size: int, device: torch.device) -> torch.Tensor:
    """(frames, frames), true where a frame may attend: to its own block and to earlier ones."""
    blocks = torch.arange(frames, device=device) // block_size
    return blocks[None, :] <= blocks[:, None]


def encode_chunks(encoder: Any, chunks: list[torch.Tensor], latency_block_size: int | None) -> list[torch.Tensor]:
    """(channels, time) per chunk -> (frames, width) per chunk."""
    model_type = encoder.config.model_type
    if model_type in ONE_BY_ONE_TYPES:
        inputs = [chunk.T[None] if model_type == W2V_BERT else chunk for chunk in chunks]
        return [encoder(chunk).last_hidden_state[0] for chunk in inputs]
    counts = [frame_count(encoder.config, chunk.shape[1]) for chunk in chunks]
    device = chunks[0].device
    real = torch.arange(max(counts), device=device) < torch.tensor(counts, device=device)[:, None]
    if model_type == WHISPER:
        lengths = torch.tensor([chunk.shape[1] for chunk in chunks], device=device)
        mels = pad_sequence([chunk.T for chunk in chunks], batch_first=True).transpose(1, 2)
        frames = encode_padded_whisper(encoder, mels, lengths, latency_block_size)
    else:
        # The convolutions normalise over time, so each chunk passes them alone.
        features = pad_sequence([encoder.feature_extractor(chunk)[0].T for chunk in chunks], batch_first=True)
        projected = encoder.feature_projection(features)
        projected = projected[0] if isinstance(projected, tuple) else projected
        frames = encoder.encoder(projected, attention_mask=real).last_hidden_state
    return [row[:count] for row, count in zip(frames, counts, strict=True)]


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
