"""A clip as a request asks for it to be heard, and what then stands for it in the prompt."""

import hashlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ultravox.model.audio.waveforms import SAMPLE_RATE
from ultravox.model.listening.hint_config import Cue
from ultravox.model.listening.notes import as_written, is_muted, note_of


@dataclass(frozen=True)
class AskedClip:
    """Equal clips are heard alike. `mark` stands for the samples, and is negative so that it is no token's id."""

    mark: int
    cue: Cue
    is_hinted: bool
    waveform: np.ndarray = field(compare=False)

    @classmethod
    def of(cls, waveform: np.ndarray, cue: Cue, is_hinted: bool) -> "AskedClip":
        digest = hashlib.blake2b(waveform.tobytes(), digest_size=16).digest()
        return cls(-1 - int.from_bytes(digest, "big"), cue, is_hinted, waveform)

    @property
    def seconds(self) -> float:
        return len(self.waveform) / SAMPLE_RATE


@dataclass(frozen=True)
class HeardClip:
    """The prompt gets `vectors`, (tokens, the LLM's width), and then the text `note`. A muted clip has no vectors.

    `transcript` is the hint as the note writes it, and `whispers_text` as Whisper did, if there is one.
    """

    vectors: torch.Tensor
    note: str = ""
    transcript: str | None = None
    whispers_text: str | None = None


def by_clip(chunks: Iterable[Any], counts: Iterable[int]) -> list[list[Any]]:
    pending = iter(chunks)
    return [list(itertools.islice(pending, count)) for count in counts]


def as_heard(
    model: Any,
    clips: Sequence[AskedClip],
    vectors: Sequence[torch.Tensor],
    whispers_frames: Callable[[], list[list[torch.Tensor]]],
) -> list[HeardClip]:
    """`whispers_frames` gives each clip's chunks as Whisper's decoder reads them. It is called only for hints."""
    hints: dict[int, str] = {}
    if places := [place for place, clip in enumerate(clips) if clip.is_hinted]:
        frames, cues = whispers_frames(), [clips[place].cue for place in places]
        hints = dict(zip(places, model.hint_decoder.of_clips([frames[place] for place in places], cues), strict=True))
    config, heard = model.config, []
    for place, (clip, own) in enumerate(zip(clips, vectors, strict=True)):
        hint = hints.get(place)
        note = note_of(config, hint, clip.cue.hot_words, clip.cue.values)
        transcript = hint and as_written(config, hint)
        heard.append(HeardClip(own[:0] if is_muted(config, hint) else own, note, transcript, hint))
    return heard


@torch.no_grad()
def listen_plainly(model: Any, processor: Any, clips: Sequence[AskedClip]) -> list[HeardClip]:
    """With the model's own padded forward. The engine has a packed one."""
    if not clips:
        return []
    features = [processor.features(clip.waveform) for clip in clips]
    frames = model.encode([chunk for clip in features for chunk in clip])
    vectors = [torch.cat(own) for own in by_clip(model.project(frames), map(len, features))]

    def whispers_frames() -> list[list[torch.Tensor]]:
        return by_clip(frames, map(len, features)) if model.keeps_whispers_encoder else model.whispers_frames(features)

    return as_heard(model, clips, vectors, whispers_frames)
