"""Cuts a long clip where it is quietest."""

import numpy as np

from ultravox.model.audio.waveforms import SAMPLE_RATE

_PAUSE = SAMPLE_RATE // 5


def cut_at_pauses(waveform: np.ndarray, longest: int) -> list[np.ndarray]:
    """Pieces of up to `longest` samples. A cut inside a word, or a scrap at the end, would spoil a transcript."""
    pieces = []
    while len(waveform) > longest:
        latest = min(longest, len(waveform) - longest // 4)
        powers = (waveform[latest - latest // 3 // _PAUSE * _PAUSE : latest].reshape(-1, _PAUSE) ** 2).sum(1)
        cut = latest - (len(powers) - int(powers.argmin())) * _PAUSE + _PAUSE // 2
        pieces.append(waveform[:cut])
        waveform = waveform[cut:]
    return [*pieces, waveform]
