"""Hears clips on the packed forward: their frames, their vectors, and Whisper's hints."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ultravox.engine.forward.attention import PACKED_ATTENTION
from ultravox.engine.forward.audio_packing import AudioChunk, AudioPacker, PackedClips
from ultravox.engine.forward.packed_encoder import encode_packed_whisper
from ultravox.engine.forward.runner import ModelRunner
from ultravox.model.audio.processor import UltravoxProcessor
from ultravox.model.listening.heard_clips import AskedClip, HeardClip, as_heard, by_clip
from ultravox.model.listening.hint_config import Cue


@dataclass(frozen=True)
class EncoderInput:
    """Clips as the encoder takes them. `frame_counts` is for each chunk of each clip, with its silence."""

    packed: PackedClips | list[AudioChunk] | None
    frame_counts: list[list[int]]

    @classmethod
    def of(cls, packer: AudioPacker, clips: Sequence[list[AudioChunk]]) -> "EncoderInput":
        chunks = [chunk for clip in clips for chunk in clip]
        counts = [list(map(packer.encoded_frames, clip)) for clip in clips]
        return cls(packer.for_encoder(chunks) if chunks else None, counts)

    def split(self, frames: torch.Tensor) -> list[list[torch.Tensor]]:
        """Each clip's chunks."""
        counts = [count for clip in self.frame_counts for count in clip]
        return by_clip(frames[: sum(counts)].split(counts), map(len, self.frame_counts))


def _whispers_frames(
    runner: ModelRunner, clips: EncoderInput, frames: list[list[torch.Tensor]] | None
) -> list[list[torch.Tensor]]:
    """`frames` is the model's own encoder's, which serve if that is unchanged."""
    model = runner.model
    if frames is not None and model.keeps_whispers_encoder:
        return frames
    if not isinstance(clips.packed, PackedClips):
        features: list[Any] = [chunk.features for chunk in clips.packed or []]
        return model.whispers_frames(by_clip(features, map(len, clips.frame_counts)))
    model.hint_decoder.encoder.set_attn_implementation(PACKED_ATTENTION)
    return clips.split(encode_packed_whisper(model.hint_decoder.encoder, runner.place(clips.packed), None, model.dtype))


def _as_chunks(runner: ModelRunner, clip: list[torch.Tensor]) -> list[AudioChunk]:
    return [AudioChunk(frames=chunk[: len(chunk) - runner.packer.silent_frames]) for chunk in clip]


@torch.no_grad()
def transcribe(runner: ModelRunner, clips: EncoderInput, frames: list[list[torch.Tensor]] | None = None) -> list[str]:
    """Each training clip's hint."""
    if not clips.frame_counts:
        return []
    return runner.model.hint_decoder.of_clips(
        _whispers_frames(runner, clips, frames), [Cue()] * len(clips.frame_counts)
    )


def encodes_with_hints(runner: ModelRunner) -> bool:
    """An encoder that trains has its frames kept only for the warm start, which reads no hints."""
    return bool(runner.model.config.hint_config) and not runner.encoder_trains


@torch.no_grad()
def encode(runner: ModelRunner, clips: EncoderInput) -> list[tuple[list[AudioChunk], str | None]]:
    """Each training clip's frames, and its hint. The encoder runs even with no clips, as a sharded one must."""
    frames = clips.split(runner.encode(clips.packed))
    hints = transcribe(runner, clips, frames) if encodes_with_hints(runner) else [None] * len(frames)
    return [(_as_chunks(runner, clip), hint) for clip, hint in zip(frames, hints, strict=True)]


@torch.no_grad()
def listen(runner: ModelRunner, processor: UltravoxProcessor, clips: Sequence[AskedClip]) -> list[HeardClip]:
    """A sharded model needs `gathered` around this, and every rank to call it."""
    if not (clips or runner.is_sharded):
        return []
    packer = runner.packer
    inputs = EncoderInput.of(packer, [packer.chunks(processor, clip.waveform) for clip in clips])
    frames = inputs.split(runner.encode(inputs.packed))
    chunks = [_as_chunks(runner, clip) for clip in frames]
    audio = packer.lay_out([chunk for clip in chunks for chunk in clip])
    vectors = runner.hear(runner.stacked_frames(audio), audio).split(
        [sum(map(packer.tokens_in, one)) for one in chunks]
    )
    return as_heard(runner.model, clips, vectors, lambda: _whispers_frames(runner, inputs, frames))
