"""Runs Whisper's encoder over chunks laid end to end, so that no work goes to padding."""

import functools
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers

from ultravox.engine.forward.attention import Reach, attention_for
from ultravox.engine.forward.audio_packing import HOP, WINDOW, PackedClips, with_half_windows
from ultravox.engine.kernels.checking import passes_check
from ultravox.model.audio.waveforms import SAMPLE_RATE

# In powers of ten: how far below a clip's loudest value Whisper's features reach.
_DYNAMIC_RANGE = 8.0


@functools.cache
def _analysis(mel_bins: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    filters = transformers.WhisperFeatureExtractor(feature_size=mel_bins).mel_filters
    return torch.hann_window(WINDOW, device=device), torch.from_numpy(filters.T).to(device, torch.float32)


def log_mels(samples: torch.Tensor, clips: torch.Tensor, mel_bins: int) -> torch.Tensor:
    """What WhisperFeatureExtractor gives for each clip alone, (mel bins, columns), with zeros in the gaps."""
    window, filters = _analysis(mel_bins, samples.device)
    power = torch.fft.rfft(samples.unfold(0, WINDOW, HOP) * window).abs().square()
    mels = (filters @ power.T).clamp(min=1e-10).log10()
    peaks = torch.full_like(mels[0], -torch.inf).scatter_reduce(0, clips, mels.amax(0), "amax")
    return (torch.maximum(mels, peaks[clips] - _DYNAMIC_RANGE) + 4) / 4 * (clips > 0)


@functools.cache
def makes_mels(device: torch.device, mel_bins: int) -> bool:
    """Whether the device takes that work from the loader: a GPU does, if it gives what the feature extractor gives."""
    if device.type != "cuda":
        return False
    waveform = np.random.default_rng(0).normal(0, 0.1, 50 * HOP).astype(np.float32)
    extractor = transformers.WhisperFeatureExtractor(feature_size=mel_bins)
    wanted = extractor(waveform, sampling_rate=SAMPLE_RATE, padding=False, return_tensors="pt").input_features[0]
    samples, clips = with_half_windows(waveform).to(device), torch.ones(wanted.shape[1], dtype=torch.long).to(device)
    return passes_check(
        "the spectrogram", lambda: [log_mels(samples, clips, mel_bins)], lambda: [wanted.to(device)], []
    )


def encode_packed_whisper(
    encoder: Any, clips: PackedClips, latency_block_size: int | None, dtype: torch.dtype
) -> torch.Tensor:
    """(frames, width): the chunks' frames in turn, and then any that only fill up a shape."""
    mels = clips.mels
    if mels is None:
        with torch.autocast(clips.clips.device.type, enabled=False):
            mels = log_mels(clips.samples, clips.clips, encoder.config.num_mel_bins)  # type: ignore[arg-type]
    hidden = F.gelu(encoder.conv1(mels.to(dtype)[None])) * (clips.clips > 0)
    hidden = F.gelu(encoder.conv2(hidden))[0].T[clips.frame_columns]
    hidden = (hidden + encoder.embed_positions(clips.positions).to(hidden.dtype)).contiguous()[None]
    attention = attention_for(clips.segments, Reach(causal=False, block=latency_block_size), encoder.config, dtype)
    for layer in encoder.layers:
        hidden = layer(hidden, None, packed=attention)
    return encoder.layer_norm(hidden[0] if clips.pools is None else hidden[0, clips.pools].mean(1))
