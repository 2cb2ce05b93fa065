"""Finds where a recording can be cut, with Silero's voice activity detector."""

import functools
import itertools
from typing import Any

import numpy as np
import torch

from ultravox.data.clips import Clip
from ultravox.model.audio.waveforms import SAMPLE_RATE, stream_audio
from ultravox.model.input_errors import require

Span = tuple[float, float]

# Kept on each side of speech, whose soft ends the detector misses.
MARGIN_SECONDS = 0.25
_FRAME_SAMPLES = 512
_PIECE_SECONDS = 60
# The detector starts afresh on each piece, so it first hears the end of the one before.
_WARM_UP_FRAMES = 100
_SHORTEST_SPEECH_MS = 100
# A whole clip holds speech if the detector is this sure of so many frames.
_SURE_CHANCE, _SURE_FRAMES = 0.8, 3


@functools.cache
def _detector() -> tuple[Any, Any]:
    """Silero's package, and its model."""
    threads, silero = torch.get_num_threads(), require("silero_vad", "Finding speech", "'silero-vad[onnx-cpu]'")
    torch.set_num_threads(threads)  # importing it sets one thread for the whole process
    return silero, silero.load_silero_vad(sequence=True)


def has_speech(samples: np.ndarray) -> bool:
    """The detector misses faint speech, and takes the onset of a hum for a voice. So the clip is made loud, and is led
    in by its own first second, backwards."""
    lead = samples[:SAMPLE_RATE][::-1]
    heard = np.concatenate([lead, samples]) * (0.5 / max(np.abs(samples).max(), 1e-9))
    chances = _detector()[1].audio_forward(heard.astype(np.float32))[len(lead) // _FRAME_SAMPLES :]
    return bool(np.count_nonzero(chances > _SURE_CHANCE) >= _SURE_FRAMES)


def join_spans(spans: list[Span], max_seconds: float, pause_seconds: float) -> list[range]:
    """Groups spans that are in order of time: cuts at each long pause, then at the longest others until all fit."""
    ends = list(itertools.accumulate((end for _, end in spans), max))
    pauses = {place: spans[place][0] - ends[place - 1] for place in range(1, len(spans))}
    # Joined across the shortest pause first. Each group is known by its two ends.
    last_of, first_of = list(range(len(spans))), list(range(len(spans)))
    cuts = []
    for place in sorted(pauses, key=pauses.__getitem__):
        first, last = first_of[place - 1], last_of[place]
        if pauses[place] < pause_seconds and ends[last] - spans[first][0] <= max_seconds:
            last_of[first], first_of[last] = last, first
        else:
            cuts.append(place)
    return [range(*bounds) for bounds in itertools.pairwise([0, *sorted(cuts), len(spans)]) if spans]


class SpeechFinder:
    def __init__(self, threshold: float, max_seconds: float, pause_seconds: float) -> None:
        self.threshold, self.pause_seconds = threshold, pause_seconds
        self.max_speech_seconds = max_seconds - 2 * MARGIN_SECONDS
        self._silero, self._model = _detector()

    def _probabilities(self, clip: Clip) -> tuple[np.ndarray, int]:
        """That of speech in each frame, and the number of samples."""
        found, held, warm_frames, length = [], np.zeros(0, np.float32), 0, 0
        for piece in stream_audio(
            clip.file, clip.start, clip.end, clip.channel, piece_seconds=_PIECE_SECONDS, track=clip.track
        ):
            held, length = np.concatenate([held, piece]), length + len(piece)
            frames = len(held) // _FRAME_SAMPLES
            found.append(self._model.audio_forward(held[: frames * _FRAME_SAMPLES])[warm_frames:])
            warm_frames = min(_WARM_UP_FRAMES, frames)
            held = held[(frames - warm_frames) * _FRAME_SAMPLES :]
        return np.concatenate(found), length

    def __call__(self, clip: Clip) -> list[Span]:
        """Segments that hold the clip's speech, in seconds from the start of its file."""
        probabilities, length = self._probabilities(clip)
        stamps = self._silero.get_speech_timestamps_from_probs(
            probabilities,
            threshold=self.threshold,
            min_speech_duration_ms=_SHORTEST_SPEECH_MS,
            max_speech_duration_s=self.max_speech_seconds - _FRAME_SAMPLES / SAMPLE_RATE,
            speech_pad_ms=0,
            audio_length_samples=length,
        )
        speech = [(stamp["start"] / SAMPLE_RATE, stamp["end"] / SAMPLE_RATE) for stamp in stamps]
        groups = join_spans(speech, self.max_speech_seconds, self.pause_seconds)
        spans = [(speech[group[0]][0], speech[group[-1]][1]) for group in groups]
        middles = [(one[1] + following[0]) / 2 for one, following in itertools.pairwise(spans)]
        bounds = itertools.pairwise([0, *middles, length / SAMPLE_RATE])
        return [
            (clip.start + max(start - MARGIN_SECONDS, low), clip.start + min(end + MARGIN_SECONDS, high))
            for (start, end), (low, high) in zip(spans, bounds, strict=False)
        ]
