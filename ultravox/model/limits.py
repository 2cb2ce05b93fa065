"""Brings a clip inside the length that a model was trained on, or refuses it."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from ultravox.model.audio.pauses import cut_at_pauses
from ultravox.model.audio.waveforms import SAMPLE_RATE
from ultravox.model.input_errors import InputError
from ultravox.model.network.config import TRANSCRIPT, UltravoxConfig

# A clip's samples, or a function that gives them in blocks, so that a long recording is never held whole.
Audio = np.ndarray | Callable[[], Iterable[np.ndarray]]

# A model is still right a little past its longest clip.
_SLACK = 1.25
# A shorter piece may hold no pause to cut at. A longer one's transcript may not fit a reply's default length.
_SHORTEST_PIECE, _LONGEST_PIECE = 2.0, 30.0
# A model with no record is taken to have learnt from clips of up to 16 s, as the published ones did. It may have had
# only far shorter ones, so its pieces are short.
_UNRECORDED_LONGEST, _UNRECORDED_PIECE = 16.0, 10.0
# A reply that is no transcript needs no word-for-word alignment, and holds up for longer.
_LEAST_TO_ANSWER = 32.0


def _blocks(audio: Audio) -> Iterable[np.ndarray]:
    return [audio] if isinstance(audio, np.ndarray) else audio()


@dataclass(frozen=True)
class ClipLimits:
    """In seconds: a clip up to `whole` is transcribed whole, and a longer one in pieces of up to `piece`.

    Any other reply needs the whole clip at once, which may then last up to `answered`.
    """

    whole: float
    piece: float
    answered: float

    @classmethod
    def of(cls, config: UltravoxConfig, max_clip_secs: float | None = None) -> "ClipLimits":
        limits = cls._learnt(config, max_clip_secs)
        if not config.audio_llm:
            return limits
        most = config.encoder.longest_clip_secs  # its own processor would cut a longer clip
        return cls(min(limits.whole, most), min(limits.piece, most), min(limits.answered, most))

    @classmethod
    def _learnt(cls, config: UltravoxConfig, max_clip_secs: float | None) -> "ClipLimits":
        if max_clip_secs:
            return cls(max(max_clip_secs, _SHORTEST_PIECE), max(max_clip_secs, _SHORTEST_PIECE), max_clip_secs)
        longest = config.longest_clip_secs or _UNRECORDED_LONGEST
        learnt = min(max(longest, _SHORTEST_PIECE), _LONGEST_PIECE)
        piece = learnt if config.longest_clip_secs else _UNRECORDED_PIECE
        # A model that has learnt only to transcribe will do that, however it is asked.
        only_transcribes = config.task == TRANSCRIPT and config.longest_clip_secs
        answered = _SLACK * max(longest, learnt) if only_transcribes else max(2 * longest, _LEAST_TO_ANSWER)
        return cls(_SLACK * learnt, piece, answered)

    def at_once(self, audio: Audio) -> np.ndarray:
        blocks, samples = [], 0
        for block in _blocks(audio):
            blocks.append(block)
            if (samples := samples + len(block)) > self.answered * SAMPLE_RATE:
                raise InputError(
                    f"A clip is too long for this model, which answers up to {self.answered:g} s at once, going by "
                    "what it was trained on. Only a transcript is made in pieces. Shorten it, or raise max_clip_secs."
                )
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)

    def in_pieces(self, audio: Audio) -> Iterator[np.ndarray]:
        blocks, held, samples = iter(_blocks(audio)), list[np.ndarray](), 0
        while samples <= self.whole * SAMPLE_RATE:
            if (block := next(blocks, None)) is None:
                yield held[0] if len(held) == 1 else np.concatenate(held)
                return
            held.append(block)
            samples += len(block)
        yield from cut_at_pauses(itertools.chain(held, blocks), int(self.piece * SAMPLE_RATE))
