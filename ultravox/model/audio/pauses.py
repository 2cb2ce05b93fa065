"""Cuts a long clip where it is quietest."""

from collections.abc import Iterable, Iterator

import numpy as np

from ultravox.model.audio.waveforms import SAMPLE_RATE

_PAUSE = SAMPLE_RATE // 5


def _first_cut(waveform: np.ndarray, longest: int) -> int:
    latest = min(longest, len(waveform) - longest // 4)
    powers = (waveform[latest - latest // 3 // _PAUSE * _PAUSE : latest].reshape(-1, _PAUSE) ** 2).sum(1)
    return latest - (len(powers) - int(powers.argmin())) * _PAUSE + _PAUSE // 2


def cut_at_pauses(blocks: Iterable[np.ndarray], longest: int) -> Iterator[np.ndarray]:
    """Pieces of up to `longest` samples. A cut inside a word, or a scrap at the end, would spoil a transcript."""
    held, pending = np.zeros(0, np.float32), iter(blocks)
    while True:
        # Enough is read ahead that a cut does not depend on how the clip came in blocks.
        while len(held) <= 2 * longest and (block := next(pending, None)) is not None:
            held = np.concatenate([held, block]) if len(held) else block
        if len(held) <= longest:
            yield held
            return
        yield held[: (cut := _first_cut(held, longest))]
        held = held[cut:]
