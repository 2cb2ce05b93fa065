"""Hears the clips of several requests in one pass, and remembers them, as a conversation sends its clips every turn."""

from collections import OrderedDict
from dataclasses import replace

import numpy as np

from ultravox.engine.forward.listening import listen
from ultravox.engine.forward.runner import ModelRunner
from ultravox.model.audio.processor import UltravoxProcessor
from ultravox.model.listening.heard_clips import AskedClip, HeardClip


def _size(heard: HeardClip) -> int:
    """A muted clip has no vectors, and must still count."""
    return max(len(heard.vectors), 1)


class Hearing:
    """It keeps the most recent clips, up to `kept_tokens` of them."""

    def __init__(self, runner: ModelRunner, processor: UltravoxProcessor, kept_tokens: int) -> None:
        self._runner, self._processor, self._room = runner, processor, kept_tokens
        self._kept: OrderedDict[AskedClip, HeardClip] = OrderedDict()

    def knows(self, clip: AskedClip) -> bool:
        return clip in self._kept

    def __call__(self, clips: list[AskedClip]) -> list[HeardClip]:
        new = [clip for clip in dict.fromkeys(clips) if clip not in self._kept]
        for clip, heard in zip(new, listen(self._runner, self._processor, new), strict=True):
            # Neither the samples nor the rest of the pass's vectors need stay.
            self._kept[replace(clip, waveform=np.zeros(0))] = replace(heard, vectors=heard.vectors.clone())
            self._room -= _size(heard)
        found = [self._kept[clip] for clip in clips]
        for clip in clips:
            self._kept.move_to_end(clip)
        while self._room < 0:
            self._room += _size(self._kept.popitem(last=False)[1])
        return found
