"""Lays clips out for the encoder, end to end, and their frames for the projector. This runs in the loader."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from ultravox.engine.forward.segments import Segment, SegmentLayout, lay_out_segments
from ultravox.engine.kernels.fixed_shapes import fixed_size
from ultravox.model.audio.processor import UltravoxProcessor
from ultravox.model.network.encoders import HOP, Encoder, whisper_stretches

WINDOW = 400
# Convolution and FFT libraries plan, and keep, a kernel for each new length.
_COLUMN_STEP = 512


@dataclass(frozen=True)
class AudioChunk:
    """Up to 30 s of a clip, as one of: `features` for the encoder, `samples` for the device to turn into those, or the
    encoder's cached `frames`.

    Its first `dropped` frames are left out. `dropout` is a rate, and the seed of what it zeroes.
    """

    features: torch.Tensor | None = None
    frames: torch.Tensor | None = None
    dropped: int = 0
    dropout: tuple[float, int] | None = None
    samples: torch.Tensor | None = None  # with the half window on each side
    starts_clip: bool = True

    @property
    def columns(self) -> int:
        if self.samples is not None:
            return (len(self.samples) - WINDOW) // HOP + 1
        return 0 if self.features is None else self.features.shape[1]

    def kept(self, frames: int, width: int) -> np.ndarray:
        """What dropout leaves. Drawn on the host, so that every device drops the same, and in bytes, which is fast."""
        if self.dropout is None:
            return np.ones((frames, width), bool)
        rate, rng = self.dropout[0], np.random.default_rng(self.dropout[1])
        kept = np.frombuffer(rng.bytes(frames * width), np.uint8).reshape(frames, width) >= round(256 * rate)
        kept[rng.random(frames) < rate / 2] = False
        return kept


@dataclass(frozen=True)
class PackedClips:
    """Whisper's input, with gaps between the chunks. It holds `mels`, or the `samples` that give them."""

    mels: torch.Tensor | None  # (mel bins, columns)
    samples: torch.Tensor | None
    clips: torch.Tensor  # (columns,): each column's clip, counted from 1, or 0 in a gap
    frame_columns: torch.Tensor  # (frames,): each frame's place after the convolutions
    positions: torch.Tensor  # (frames,)
    segments: SegmentLayout
    pools: torch.Tensor | None = None  # (pooled frames, 2): the frames that each is the mean of


@dataclass(frozen=True)
class AudioLayout:
    """The frames are `cached`, then the encoder's of `live`, then one of zeros. `stacking` indexes them."""

    live: PackedClips | list[AudioChunk] | None
    cached: torch.Tensor | None
    stacking: torch.Tensor  # (tokens x stack_factor,)
    kept: torch.Tensor | None  # what dropout leaves of those frames
    counts: list[int]  # each chunk's tokens

    @property
    def tokens(self) -> int:
        return sum(self.counts)


@dataclass(frozen=True)
class AudioPacker:
    """Without `packs`, chunks reach the encoder as they are. With `leaves_mels`, the device computes log-mels."""

    encoder: Encoder
    stack_factor: int
    packs: bool = False
    fixed_shapes: bool = False
    leaves_mels: bool = False
    silent_frames: int = 0

    def chunks(self, processor: UltravoxProcessor, waveform: np.ndarray) -> list[AudioChunk]:
        if not self.leaves_mels:
            return [AudioChunk(features) for features in processor.features(waveform)]
        return [
            chunk
            for stretch in whisper_stretches(processor.config, waveform)
            for chunk in self.chunks_of_samples(stretch)
        ]

    def chunks_of_samples(self, waveform: np.ndarray) -> list[AudioChunk]:
        samples = with_half_windows(waveform)
        step = 2 * self.encoder.audio.max_source_positions * HOP
        return [
            AudioChunk(samples=samples[start : start + step + WINDOW - HOP], starts_clip=start == 0)
            for start in range(0, len(waveform), step)
        ]

    def encoded_frames(self, chunk: AudioChunk) -> int:
        return self.encoder.frame_count(chunk.columns)

    def frames_in(self, chunk: AudioChunk) -> int:
        """Those that reach the projector."""
        return self.encoded_frames(chunk) - self.silent_frames if chunk.frames is None else len(chunk.frames)

    def tokens_in(self, chunk: AudioChunk) -> int:
        return -(-(self.frames_in(chunk) - chunk.dropped) // self.stack_factor)

    def silence(self) -> AudioChunk:
        """For a rank that has no clip, and must still run a sharded encoder."""
        return AudioChunk(self.encoder.silence())

    def for_encoder(self, chunks: list[AudioChunk]) -> PackedClips | list[AudioChunk]:
        if not self.packs:
            return chunks
        lengths = np.array([chunk.columns for chunk in chunks])
        pooling = self.encoder.pooling
        counts = (lengths + 1) // 2 if pooling == 1 else lengths // 2  # Qwen2-Audio's chunks bring a column of padding
        # A gap after each chunk stands in for the convolutions' zero padding, and starts the next on an even column.
        slots = 2 * counts + 2
        starts, frames = np.cumsum(slots) - slots, int(counts.sum())
        slots[-1] += fixed_size(-(-int(slots.sum()) // _COLUMN_STEP) * _COLUMN_STEP) - slots.sum()
        numbers = np.cumsum([chunk.starts_clip for chunk in chunks])
        clips = np.concatenate(
            [(np.arange(slot) < n) * at for slot, n, at in zip(slots, lengths, numbers, strict=True)]
        )
        mels = samples = None
        if chunks[0].samples is None:
            mels = torch.cat([_lengthened(chunk.features, slot) for chunk, slot in zip(chunks, slots, strict=True)], 1)
        else:
            sizes = HOP * slots
            sizes[-1] += WINDOW - HOP
            samples = torch.cat([_lengthened(chunk.samples, size) for chunk, size in zip(chunks, sizes, strict=True)])
        size = fixed_size(frames) if self.fixed_shapes else frames
        positions = np.concatenate([np.arange(count) for count in counts])
        indices = [np.pad(one, (0, size - frames)) for one in (positions + np.repeat(starts // 2, counts), positions)]
        segments = [Segment(int(end - count), int(count)) for end, count in zip(np.cumsum(counts), counts, strict=True)]
        columns, places = map(torch.from_numpy, indices)
        pools = None
        if pooling > 1:
            kept = np.concatenate([one.start + np.arange(one.length - one.length % pooling) for one in segments])
            pools = torch.from_numpy(kept).view(-1, pooling)
        attends = lay_out_segments(segments, size)
        return PackedClips(mels, samples, torch.from_numpy(clips), columns, places, attends, pools)

    def lay_out(self, chunks: list[AudioChunk]) -> AudioLayout:
        cached, live = [one.frames for one in chunks if one.frames is not None], [c for c in chunks if c.frames is None]
        firsts = {
            False: itertools.accumulate(map(len, cached), initial=0),
            True: itertools.accumulate(map(self.encoded_frames, live), initial=sum(map(len, cached))),
        }
        tokens = sum(counts := list(map(self.tokens_in, chunks)))
        # At least one token, so that a trained projector is in every rank's graph.
        size = fixed_size(max(tokens, 1)) if self.fixed_shapes else max(tokens, 1)
        stacking, start = np.full(size * self.stack_factor, -1), 0
        drops = any(chunk.dropout for chunk in chunks)
        kept = np.zeros((len(stacking), self.encoder.width), bool) if drops else None
        for chunk in chunks:
            places = next(firsts[chunk.frames is None]) + np.arange(chunk.dropped, self.frames_in(chunk))
            stacking[start : start + len(places)] = places
            if kept is not None:
                kept[start : start + len(places)] = chunk.kept(len(places), kept.shape[1])
            start += self.tokens_in(chunk) * self.stack_factor
        return AudioLayout(
            live=self.for_encoder(live) if live else None,
            cached=torch.cat(cached) if cached else None,
            stacking=torch.from_numpy(stacking),
            kept=None if kept is None else torch.from_numpy(kept),
            counts=counts,
        )


def with_half_windows(waveform: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.pad(waveform.astype(np.float32), WINDOW // 2, "reflect")[:-HOP])


def _lengthened(values: Any, length: int) -> torch.Tensor:
    return F.pad(values, (0, int(length) - values.shape[-1]))
