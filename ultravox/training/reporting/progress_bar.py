"""Shows the loss, the speed and the time left."""

import collections
import time

from ultravox.runtime.progress import Progress

_RECENT_STEPS = 20


class ProgressBar:
    def __init__(self, step: int, steps: int, shown: bool, label: str = "Training") -> None:
        self._progress = Progress(label, steps, "step", step) if shown else None
        self._recent = collections.deque([(time.monotonic(), 0.0, 0.0)], maxlen=_RECENT_STEPS + 1)

    def advance(self, step: int, loss: float, audio_seconds: float) -> None:
        now = time.monotonic()
        self._recent.append((now, loss, audio_seconds))
        (began, _, _), *recent = self._recent
        mean_loss, speed = sum(one[1] for one in recent) / len(recent), sum(one[2] for one in recent) / (now - began)
        if self._progress:
            self._progress.advance(step - self._progress.done, f"loss {mean_loss:.3f}, {speed:.1f} audio s/s")

    def close(self) -> None:
        if self._progress:
            self._progress.close()
