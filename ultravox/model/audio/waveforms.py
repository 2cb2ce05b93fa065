"""Turns audio in any form (a path, a file's bytes, or samples at any rate) into 16 kHz mono float32."""

import itertools
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from ultravox.model.audio.audio_files import (
    LENGTH_SLACK_SECONDS,
    AudioFile,
    check_header,
    check_length,
    check_wav_ends,
    describe,
    id3_size,
    length_is_guessed,
    open_track,
    signature,
    stated_seconds,
    with_header,
)
from ultravox.model.input_errors import InputError, require

SAMPLE_RATE = 16_000
# How much of a recording that may be long is decoded at a time.
BLOCK_SECONDS = 5.0
_MAX_CHANNELS = 8
# Lossy codecs need some audio before a segment to settle.
_SEEK_MARGIN_SECONDS = 0.5
# A segment that ends this close to the file's end means that end.
_ROUNDED_END_SECONDS = 0.011
# Float audio may overshoot 1, but not by 36 dB.
_LOUDEST_FLOAT = 64
# Unrelated channels have as much energy in their sum as in their difference.
_CANCELLED_SHARE = 0.1
_MAX_MP3_FRAME_BYTES = 2881
# Samples of all channels that are held before they are mixed and resampled, as a tiny file may decode to gigabytes.
_HELD_SAMPLES = 1 << 22
# A jump in WebM's clock within these bounds is a pause in the recording.
_PAUSE_SECONDS = (0.1, 600)


def as_clips(audio: Any) -> list[Any]:
    """A list of clips as it is, and one clip, even as a list of its samples, in a list."""
    several = isinstance(audio, list | tuple) and not (audio and isinstance(audio[0], int | float))
    return list(audio) if several else [audio]


def to_waveform(audio: Any, sampling_rate: int | None = None) -> np.ndarray:
    """Samples may be integers or floats, and (samples,), (channels, samples) or (samples, channels)."""
    if isinstance(audio, str | os.PathLike | bytes):
        return read_audio(audio)
    if isinstance(audio, dict):
        if audio.get("array") is not None:
            return to_waveform(audio["array"], audio.get("sampling_rate", sampling_rate))
        content = audio.get("bytes")
        return read_audio(with_header(content, audio.get("path") or "") if content else audio["path"])
    samples = np.asarray(audio.detach().cpu() if hasattr(audio, "detach") else audio)
    if samples.ndim == 2 and min(samples.shape) <= _MAX_CHANNELS:
        samples = _mixed(_as_float(samples if np.argmin(samples.shape) == 0 else samples.T))
    if samples.ndim != 1:
        raise InputError(f"Audio has shape {samples.shape}. Give one clip: (samples,) or (channels, samples).")
    return _finish(_as_float(samples), sampling_rate or SAMPLE_RATE)


def _as_float(samples: np.ndarray) -> np.ndarray:
    if samples.dtype.kind == "f":
        return _at_unit_scale(samples.astype(np.float32, copy=False))
    if samples.dtype.kind not in "iu" or samples.dtype.itemsize > 4:
        raise InputError(f"Audio samples are {samples.dtype}. Give floats, or 8, 16 or 32-bit integers.")
    half_range = 2.0 ** (8 * samples.dtype.itemsize - 1)
    return samples.astype(np.float32) / half_range - (samples.dtype.kind == "u")


def _holds_integers(samples: np.ndarray) -> bool:
    """Some programs store 16-bit values as floats without dividing them."""
    return samples.dtype.kind == "f" and 1 < np.abs(samples).max(initial=0) <= 2**15 and (samples % 1 == 0).all()


def _at_unit_scale(samples: np.ndarray) -> np.ndarray:
    if _holds_integers(samples):
        return samples / 2**15
    if not np.isfinite(peak := float(np.abs(samples).max(initial=0))):
        raise InputError("The audio holds NaN or infinite samples.")
    if peak > _LOUDEST_FLOAT:
        raise InputError(f"The audio's samples are floats that reach {peak:g}. Scale them to lie between -1 and 1.")
    return samples


def _mixed(channels: np.ndarray) -> np.ndarray:
    """The mean of (channels, samples). If one of a pair is wired in reverse, their mean would cancel the speech."""
    mean = channels.mean(axis=0)
    if len(channels) == 2:
        difference = (channels[0] - channels[1]) / 2
        if np.square(mean).sum() < _CANCELLED_SHARE * np.square(difference).sum():
            return difference
    return mean


def _finish(samples: np.ndarray, rate: int) -> np.ndarray:
    if samples.size == 0 or (samples := resample(samples, rate, SAMPLE_RATE)).size == 0:
        raise InputError("The audio is empty.")
    return samples


def resample(samples: np.ndarray, rate: float, new_rate: float) -> np.ndarray:
    if rate == new_rate:
        return samples
    return require("soxr", "Resampling").resample(samples, rate, new_rate)


def read_audio(
    file: AudioFile,
    start: float = 0.0,
    end: float | None = None,
    channel: int | None = None,
    max_seconds: float = float("inf"),
    track: int | None = None,
) -> np.ndarray:
    """Decode a file, or only the segment from `start` to `end` seconds; mix its channels, or take one.

    `max_seconds` is checked from the header, and again while decoding, as a header may not know. A file with
    several audio tracks needs a `track`, from 0.
    """
    return np.concatenate(list(stream_audio(file, start, end, channel, max_seconds, track=track)))


def stream_audio(
    file: AudioFile,
    start: float = 0.0,
    end: float | None = None,
    channel: int | None = None,
    max_seconds: float = float("inf"),
    piece_seconds: float = float("inf"),
    track: int | None = None,
) -> Iterator[np.ndarray]:
    """What `read_audio` gives, in pieces of about `piece_seconds`, so that a long recording is never held whole."""
    av, seconds, heard = require("av", "Reading audio files"), 0.0, 0
    with open_track(file, track) as stream:
        check_header(stream, file, (start, end), channel, max_seconds)
        stated = None if length_is_guessed(stream.container, file) else stated_seconds(stream)
        if end is not None and stated is not None and abs(end - stated) <= _ROUNDED_END_SECONDS:
            end = None
        blocks = _decode(stream, file, start, min(end or float("inf"), start + max_seconds + 1))
        resampler, is_unscaled = None, False
        try:
            for rate, channels, is_last in _pieces(blocks, piece_seconds):
                check_length(file, seconds := seconds + channels.shape[1] / rate, max_seconds)
                if channel is not None and channel >= len(channels):
                    raise InputError(f"{describe(file)} loses its channel {channel} midway.")
                is_unscaled = is_unscaled or _holds_integers(channels)  # a quiet piece would not show it
                samples = _as_float(channels / 2**15 if is_unscaled else channels)
                piece = _mixed(samples) if channel is None else np.ascontiguousarray(samples[channel])
                if rate != SAMPLE_RATE:
                    resampler = resampler or require("soxr", "Resampling").ResampleStream(rate, SAMPLE_RATE, 1)
                    piece, resampler = resampler.resample_chunk(piece, is_last), None if is_last else resampler
                heard += len(piece)
                yield piece
        except av.FFmpegError as error:
            raise InputError(f"{describe(file)} is truncated or damaged ({error.strerror}).") from error
    if end is not None and (start + seconds < end - LENGTH_SLACK_SECONDS or (start and not seconds)):
        raise InputError(f"{describe(file)} ends before the segment from {start:g} to {end:g} s does.")
    if end is None and stated is not None and start + seconds < stated - LENGTH_SLACK_SECONDS:
        raise InputError(f"{describe(file)} is truncated: it holds {start + seconds:.2f} of {stated:.2f} s.")
    if not heard:
        raise InputError(f"{describe(file)} {f'ends before {start:g} s' if start else 'is empty'}.")


def _pieces(blocks: Iterator[tuple[int, np.ndarray]], seconds: float) -> Iterator[tuple[int, np.ndarray, bool]]:
    """Joins blocks up to a length, and marks the last at a rate. Files that were joined may each have their own."""
    for (rate, channels), run in itertools.groupby(blocks, lambda block: (block[0], len(block[1]))):
        held: list[np.ndarray] = []
        length = 0
        for _, block in run:
            if length >= min(seconds * rate, _HELD_SAMPLES / channels):
                yield rate, np.concatenate(held, axis=1), False
                held, length = [], 0
            held.append(block)
            length += block.shape[1]
        yield rate, np.concatenate(held, axis=1), True


def _frames(stream: Any, file: AudioFile) -> Iterator[Any]:
    av, container = require("av", "Reading audio files"), stream.container
    decoder, tag_end, last = stream, None, None
    if stream.codec_context.name.endswith("le") and signature(file) == b"RIFX":
        # FFmpeg reads a big-endian WAV's header rightly, and then its samples as little-endian.
        decoder = av.CodecContext.create(stream.codec_context.name.removesuffix("le") + "be", "r")
        decoder.sample_rate, decoder.layout = stream.rate, stream.layout
    for packet in container.demux(stream):
        last = packet if packet.size else last
        # Where MP3s were joined, the next one's tags come as if they were audio.
        place = packet.pos if container.format.name == "mp3" and packet.size else None
        if place is not None and (content := bytes(packet)).startswith((b"ID3", b"TAG", b"APETAGEX")):
            skipped = max(content.find(b"ID3"), 0)
            tag_end = place + max(skipped + id3_size(content[skipped:]), 1)
        if place is not None and tag_end is not None and place < tag_end:
            continue
        try:
            yield from decoder.decode(packet)
        except av.InvalidDataError:
            if place is None or tag_end is None or place > tag_end + _MAX_MP3_FRAME_BYTES:
                raise
    if container.format.name == "wav" and last is not None and last.pos is not None:
        check_wav_ends(file, last.pos + last.size, (stream.bit_rate or 0) / 8 * LENGTH_SLACK_SECONDS)


def _decode(stream: Any, file: AudioFile, start: float, end: float) -> Iterator[tuple[int, np.ndarray]]:
    """Blocks of (channels, samples) between two times, each with its rate."""
    container = stream.container
    origin, may_pause = max(stream.start_time or 0, 0), "webm" in container.format.name
    seeking = start > _SEEK_MARGIN_SECONDS
    if seeking:
        container.seek(origin + int((start - _SEEK_MARGIN_SECONDS) / stream.time_base), stream=stream)
    position, rate = 0, 0
    for frame in _frames(stream, file):
        is_first, position, rate = not rate, round(position * frame.sample_rate / (rate or 1)), frame.sample_rate
        block, pause = frame.to_ndarray(), 0
        block = block if frame.format.is_planar else block.reshape(-1, frame.layout.nb_channels).T
        if frame.pts is not None and ((is_first and seeking) or may_pause):
            clock = round((frame.pts - origin) * stream.time_base * rate)
            if is_first and seeking:
                position = clock
            elif _PAUSE_SECONDS[0] < (clock - position) / rate < _PAUSE_SECONDS[1]:
                pause = clock - position
        silence = (np.zeros((len(block), min(rate, left)), block.dtype) for left in range(pause, 0, -rate))
        for part in itertools.chain(silence, [block]):
            first, position = position, position + part.shape[1]
            stop = None if position <= end * rate else max(round(end * rate) - first, 0)
            if (kept := part[:, max(round(start * rate) - first, 0) : stop]).size:
                yield rate, kept
            if position >= end * rate:
                return
