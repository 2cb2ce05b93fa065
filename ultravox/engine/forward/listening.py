"""Hears clips before their prompts are tokenized, as a model with hints must: Whisper's transcript is part of those."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from ultravox.engine.forward.attention import PACKED_ATTENTION
from ultravox.engine.forward.audio_packing import AudioChunk, AudioPacker, PackedClips
from ultravox.engine.forward.packed_encoder import encode_packed_whisper
from ultravox.engine.forward.runner import ModelRunner
from ultravox.engine.generate.decoding import Decoding
from ultravox.model.audio.processor import UltravoxProcessor
from ultravox.model.chat.chat_text import AUDIO_ID
from ultravox.model.chat.messages import Message
from ultravox.model.listening.notes import is_muted, note_ids, note_of
from ultravox.model.steering.ctc_guide import CtcGuide, is_guided
from ultravox.model.steering.trust import HintTrust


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

    def split(self, frames: torch.Tensor) -> list[torch.Tensor]:
        counts = [count for clip in self.frame_counts for count in clip]
        return list(frames[: sum(counts)].split(counts))


@dataclass(frozen=True)
class HeardClip:
    """What stands for a clip in a prompt: `vectors` in the LLM's space, (tokens, width), and then `note`."""

    vectors: torch.Tensor
    note: str = ""
    hint: str | None = None


@torch.no_grad()
def transcribe(
    runner: ModelRunner,
    clips: EncoderInput,
    hot_words: Sequence[Sequence[str]] | None = None,
    frames: list[torch.Tensor] | None = None,
) -> list[str]:
    """Each clip's hint. `frames` is each chunk's from the model's own encoder, which serve if that is unchanged."""
    model = runner.model
    if not isinstance(clips.packed, PackedClips):
        return []
    if frames is None or not model.keeps_whispers_encoder:
        model.hint_decoder.encoder.set_attn_implementation(PACKED_ATTENTION)
        packed = runner.place(clips.packed)
        frames = clips.split(encode_packed_whisper(model.hint_decoder.encoder, packed, None, model.dtype))
    counts = list(map(len, clips.frame_counts))
    return model.hint_decoder.of_clips(frames, counts, hot_words or [[]] * len(counts))


@torch.no_grad()
def encode(
    runner: ModelRunner, clips: EncoderInput, hints: bool, hot_words: Sequence[Sequence[str]] | None = None
) -> list[tuple[list[AudioChunk], str | None]]:
    """Each clip's chunks as frames, and its hint. The encoder runs even with no clips, as a sharded one must."""
    frames = clips.split(runner.encode(clips.packed))
    texts = transcribe(runner, clips, hot_words, frames) if hints else [None] * len(clips.frame_counts)
    chunks = (AudioChunk(frames=chunk[: len(chunk) - runner.packer.silent_frames]) for chunk in frames)
    return [
        (list(itertools.islice(chunks, len(counts))), text)
        for counts, text in zip(clips.frame_counts, texts, strict=True)
    ]


@torch.no_grad()
def listen(
    runner: ModelRunner,
    processor: UltravoxProcessor,
    waveforms: Sequence[np.ndarray],
    hot_words: Sequence[Sequence[str]] | None = None,
    hints: bool = True,
) -> list[HeardClip]:
    """`hot_words` is for each clip. A sharded model needs `gathered` around this, and a clip on every rank."""
    if not waveforms:
        return []
    packer, config, hot_words = runner.packer, runner.model.config, hot_words or [[]] * len(waveforms)
    clips = EncoderInput.of(packer, [packer.chunks(processor, waveform) for waveform in waveforms])
    encoded = encode(runner, clips, hints and bool(config.hint_config), hot_words)
    audio = packer.lay_out([chunk for chunks, _ in encoded for chunk in chunks])
    counts = [sum(map(packer.tokens_in, chunks)) for chunks, _ in encoded]
    vectors = runner.hear(runner.stacked_frames(audio), audio).split(counts)
    return [
        HeardClip(own[:0] if is_muted(config, hint) else own, note_of(config, hint, terms), hint)
        for own, (_, hint), terms in zip(vectors, encoded, hot_words, strict=True)
    ]


def prompt_ids(processor: UltravoxProcessor, text: str, clips: Sequence[HeardClip]) -> np.ndarray:
    """Chat text as tokens, with an AUDIO_ID for each of its clips' vectors."""
    ids, *pieces = processor.chat.encode_around_audio(text)
    for clip, piece in zip(clips, pieces, strict=True):
        ids += [AUDIO_ID] * len(clip.vectors) + note_ids(processor.chat, clip.note) + piece
    return np.array(ids, np.int64)


def guided(
    decoding: Decoding,
    runner: ModelRunner,
    processor: UltravoxProcessor,
    rows: Sequence[tuple[Sequence[Message], Sequence[HeardClip]]],
) -> Decoding:
    """`decoding`, for a batch whose rows have these turns and clips."""
    model, chat, hints = runner.model, processor.chat, [[clip.hint for clip in clips] for _, clips in rows]
    heard = [
        clips[-1].vectors if is_guided(model.config, turns, own) else None
        for (turns, clips), own in zip(rows, hints, strict=True)
    ]
    guides = HintTrust.of(model.config, chat, hints, model.stop_ids), CtcGuide.of(model, chat, heard, model.stop_ids)
    return replace(decoding, guides=guides)


def joined_vectors(runner: ModelRunner, clips: Sequence[HeardClip]) -> torch.Tensor:
    model = runner.model
    none = torch.zeros(0, model.multi_modal_projector.text_width, dtype=model.dtype, device=model.device)
    return torch.cat([none, *(clip.vectors for clip in clips)])
