"""Hears the clips of several requests in one pass, and remembers them, as a conversation sends its clips every turn."""

import hashlib
from collections import OrderedDict
from dataclasses import dataclass, field, replace

import numpy as np

from ultravox.engine.forward.listening import HeardClip, listen
from ultravox.engine.forward.runner import ModelRunner
from ultravox.model.audio.processor import UltravoxProcessor


@dataclass(frozen=True)
class Clip:
    """Equal clips are heard alike. `mark` stands for the samples, and is negative so that it is no token's id."""

    mark: int
    hot_words: tuple[str, ...]
    hints: bool
    waveform: np.ndarray = field(compare=False)

    @classmethod
    def of(cls, waveform: np.ndarray, hot_words: list[str], hints: bool) -> "Clip":
        digest = hashlib.blake2b(waveform.tobytes(), digest_size=16).digest()
        return cls(-1 - int.from_bytes(digest), tuple(hot_words), hints, waveform)


def _size(heard: HeardClip) -> int:
    """A muted clip has no vectors, and must still count."""
    return max(len(heard.vectors), 1)


class Hearing:
    """It keeps the most recent clips, up to `kept_tokens` of them."""

    def __init__(self, runner: ModelRunner, processor: UltravoxProcessor, kept_tokens: int) -> None:
        self._runner, self._processor, self._room = runner, processor, kept_tokens
        self._kept: OrderedDict[Clip, HeardClip] = OrderedDict()

    def __call__(self, clips: list[Clip]) -> dict[Clip, HeardClip]:
        for hints in (True, False):
            new = [clip for clip in dict.fromkeys(clips) if clip.hints == hints and clip not in self._kept]
            waveforms, hot_words = [clip.waveform for clip in new], [clip.hot_words for clip in new]
            for clip, heard in zip(
                new, listen(self._runner, self._processor, waveforms, hot_words, hints), strict=True
            ):
                # Neither the samples nor the rest of the pass's vectors need stay.
                self._kept[replace(clip, waveform=np.zeros(0))] = replace(heard, vectors=heard.vectors.clone())
                self._room -= _size(heard)
        found = {clip: self._kept[clip] for clip in clips}
        for clip in found:
            self._kept.move_to_end(clip)
        while self._room < 0:
            self._room += _size(self._kept.popitem(last=False)[1])
        return found
