"""Turns audio in any form (a path, a file's bytes, or samples at any rate) into 16 kHz mono float32."""

import io
import os
from pathlib import Path
from typing import Any

import numpy as np

from .input_errors import InputError, require

SAMPLE_RATE = 16_000
_MAX_CHANNELS = 8
# Lossy codecs need some audio before a segment to settle.
_SEEK_MARGIN_SECONDS = 0.5
# Headers count a lossy codec's padding, and users round a segment's end.
_LENGTH_SLACK_SECONDS = 0.25
# A segment that ends this close to the file's end means that end.
_ROUNDED_END_SECONDS = 0.011
_MAX_OGG_PAGE_BYTES = 65_307

AudioFile = str | os.PathLike[str] | bytes


def to_waveform(audio: Any, sampling_rate: int | None = None) -> np.ndarray:
    """Samples may be integers or floats, and (samples,), (channels, samples) or (samples, channels)."""
    if isinstance(audio, str | os.PathLike | bytes):
        return read_audio(audio)
    if isinstance(audio, dict):
        if audio.get("array") is not None:
            return to_waveform(audio["array"], audio.get("sampling_rate", sampling_rate))
        return read_audio(audio.get("bytes") or audio["path"])
    samples = np.asarray(audio.detach().cpu() if hasattr(audio, "detach") else audio)
    if samples.ndim == 2 and min(samples.shape) <= _MAX_CHANNELS:
        samples = _as_float(samples).mean(axis=int(np.argmin(samples.shape)))
    if samples.ndim != 1:
        raise InputError(f"Audio has shape {samples.shape}. Give one clip: (samples,) or (channels, samples).")
    return _finish(_as_float(samples), sampling_rate or SAMPLE_RATE)


def _as_float(samples: np.ndarray) -> np.ndarray:
    if samples.dtype.kind == "f":
        return samples.astype(np.float32, copy=False)
    if samples.dtype.kind not in "iu" or samples.dtype.itemsize > 4:
        raise InputError(f"Audio samples are {samples.dtype}. Give floats, or 8, 16 or 32-bit integers.")
    half_range = 2.0 ** (8 * samples.dtype.itemsize - 1)
    return samples.astype(np.float32) / half_range - (samples.dtype.kind == "u")


def _finish(samples: np.ndarray, rate: int) -> np.ndarray:
    if samples.size == 0:
        raise InputError("The audio is empty.")
    if not np.isfinite(samples).all():
        raise InputError("The audio holds NaN or infinite samples.")
    return resample(samples, rate, SAMPLE_RATE)


def resample(samples: np.ndarray, rate: float, new_rate: float) -> np.ndarray:
    if rate == new_rate:
        return samples
    # librosa's own resampler, called directly: importing it through librosa takes seconds in every worker.
    return require("soxr", "Resampling", "librosa").resample(samples, rate, new_rate)


def open_audio(file: AudioFile) -> Any:
    """A PyAV container with at least one audio stream."""
    av = require("av", "Reading audio files")
    if not isinstance(file, bytes) and not Path(file).is_file():
        raise InputError(f"The audio file {file} does not exist.")
    try:
        # An absolute path and one protocol, so that no name or playlist makes FFmpeg open a URL.
        source = io.BytesIO(file) if isinstance(file, bytes) else os.path.abspath(file)
        container = av.open(source, options={"protocol_whitelist": "file"}, metadata_errors="ignore")
    except (av.FFmpegError, OSError) as error:
        raise InputError(f"{_describe(file)} is empty, damaged or not audio ({error.strerror}).") from error
    if not container.streams.audio:
        container.close()
        raise InputError(f"{_describe(file)} has no audio track.")
    return container


def _describe(file: AudioFile) -> str:
    return "The audio" if isinstance(file, bytes) else f"The audio file {file}"


def stated_seconds(container: Any) -> float | None:
    stream = container.streams.audio[0]
    if stream.duration is not None:
        return float(stream.duration * stream.time_base)
    return None if container.duration is None else container.duration / 1e6


def check_header(
    container: Any, file: AudioFile, span: tuple[float, float | None], channel: int | None, max_seconds: float
) -> None:
    channels = container.streams.audio[0].channels
    if channel is not None and not 0 <= channel < channels:
        raise InputError(f"{_describe(file)} has no channel {channel}: it has {channels}, counted from 0.")
    _check_length(file, (span[1] or stated_seconds(container) or 0) - span[0] - _LENGTH_SLACK_SECONDS, max_seconds)
    if container.format.name in ("wav", "ogg") and _is_cut_short(file):
        raise InputError(f"{_describe(file)} is truncated.")


def _is_cut_short(file: AudioFile) -> bool:
    """FFmpeg takes the length of a WAV or Ogg file from what is there, so only the file's own framing tells."""
    with io.BytesIO(file) if isinstance(file, bytes) else open(file, "rb") as stream:
        head, size = stream.read(8), stream.seek(0, os.SEEK_END)
        if head.startswith(b"RIFF"):
            # A writer that could not seek back leaves a huge length, and some miscount the header.
            return size + 64 < int.from_bytes(head[4:], "little") < 0x7FFF0000
        stream.seek(max(size - _MAX_OGG_PAGE_BYTES, 0))
        _, found, page = stream.read().rpartition(b"OggS\0")
    # After its signature, a page has 21 more bytes of header, a count of segments, and their sizes.
    return bool(found) and (len(page) < 22 or len(page) < 22 + page[21] + sum(page[22 : 22 + page[21]]))


def read_audio(
    file: AudioFile,
    start: float = 0.0,
    end: float | None = None,
    channel: int | None = None,
    max_seconds: float = float("inf"),
) -> np.ndarray:
    """Decode a file, or only the segment from `start` to `end` seconds; mix its channels, or take one."""
    av = require("av", "Reading audio files")
    with open_audio(file) as container:
        check_header(container, file, (start, end), channel, max_seconds)
        stated = stated_seconds(container)
        if end is not None and stated is not None and abs(end - stated) <= _ROUNDED_END_SECONDS:
            end = None
        try:
            samples, rate = _decode(container, start, min(end or float("inf"), start + max_seconds + 1))
        except (av.FFmpegError, ValueError) as error:
            raise InputError(f"{_describe(file)} is truncated or damaged ({error}).") from error
        # MP3 and raw AAC lengths may be guesses from the bit rate.
        slack = _LENGTH_SLACK_SECONDS + (0.1 * (stated or 0) if container.format.name in ("mp3", "aac") else 0)
    seconds = samples.shape[1] / rate
    _check_length(file, seconds, max_seconds)
    if end is not None and start + seconds < end - _LENGTH_SLACK_SECONDS:
        raise InputError(f"{_describe(file)} ends before the segment from {start:g} to {end:g} s does.")
    if end is None and stated is not None and start + seconds < stated - slack:
        raise InputError(f"{_describe(file)} is truncated: it holds {start + seconds:.2f} of {stated:.2f} s.")
    if samples.size == 0:
        raise InputError(f"{_describe(file)} is empty.")
    return _finish(samples.mean(axis=0) if channel is None else samples[channel], rate)


def _check_length(file: AudioFile, seconds: float, max_seconds: float) -> None:
    if seconds > max_seconds:
        raise InputError(f"{_describe(file)} is too long: the limit is {max_seconds:g} s (max_audio_duration_secs).")


def _decode(container: Any, start: float, end: float) -> tuple[np.ndarray, int]:
    """(channels, samples) between two times, and their rate."""
    stream = container.streams.audio[0]
    origin = max(stream.start_time or 0, 0)
    seeking = start > _SEEK_MARGIN_SECONDS
    if seeking:
        container.seek(origin + int((start - _SEEK_MARGIN_SECONDS) / stream.time_base), stream=stream)
    blocks: list[np.ndarray] = []
    first, position, rate = 0, 0, stream.rate or SAMPLE_RATE
    for frame in container.decode(stream):
        if not blocks:
            rate = frame.sample_rate
            if seeking:
                first = position = round((frame.pts - origin) * frame.time_base * rate)
        elif frame.sample_rate != rate:
            raise ValueError("its sample rate changes midway")
        block = frame.to_ndarray()
        blocks.append(block if frame.format.is_planar else block.reshape(-1, frame.layout.nb_channels).T)
        position += frame.samples
        if position >= end * rate:
            break
    if not blocks:
        return np.zeros((1, 0), np.float32), rate
    stop = None if position <= end * rate else max(round(end * rate) - first, 0)
    return _as_float(np.concatenate(blocks, axis=1)[:, max(round(start * rate) - first, 0) : stop]), rate
