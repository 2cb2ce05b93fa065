"""Shows the loss, the speed and the time left."""

import collections
import logging
import time

from tqdm import tqdm

log = logging.getLogger(__name__)

_RECENT_STEPS = 20
_SECONDS_BETWEEN_LINES = 30


class ProgressBar:
    """A bar on a terminal, and an occasional line in a log file."""

    def __init__(self, step: int, steps: int, shown: bool, label: str = "Training") -> None:
        self.steps, self.label, self.shown = steps, label, shown
        hidden = None if shown else True
        self._bar = tqdm(desc=label, initial=step, total=steps, unit="step", disable=hidden, smoothing=0.05)
        self._recent = collections.deque([(time.monotonic(), 0.0, 0.0)], maxlen=_RECENT_STEPS + 1)
        self._last_line = time.monotonic()

    def advance(self, step: int, loss: float, audio_seconds: float) -> None:
        now = time.monotonic()
        self._recent.append((now, loss, audio_seconds))
        (began, _, _), *recent = self._recent
        mean_loss, speed = sum(one[1] for one in recent) / len(recent), sum(one[2] for one in recent) / (now - began)
        summary = f"loss {mean_loss:.3f}, {speed:.1f} audio s/s"
        self._bar.set_postfix_str(summary, refresh=False)
        self._bar.update()
        if self.shown and self._bar.disable and (now - self._last_line > _SECONDS_BETWEEN_LINES or step == self.steps):
            left = tqdm.format_interval((self.steps - step) * (now - began) / len(recent))
            log.info("%s, step %d of %d: %s, %s left.", self.label, step, self.steps, summary, left)
            self._last_line = now

    def close(self) -> None:
        self._bar.close()
