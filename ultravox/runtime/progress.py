"""Shows how far a long phase has come: as a bar on a terminal, and as an occasional line in a log file."""

import collections
import logging
import time
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from tqdm import tqdm

from ultravox.cli.terminal import is_first_rank

log = logging.getLogger(__name__)

Item = TypeVar("Item")

SECONDS_BETWEEN_LINES = 30
_RECENT_ADVANCES = 20
_BRIEF_SECONDS = 2


class Progress:
    """Only the first rank shows it. The bar of a phase that is `often_brief` comes late, and does not stay."""

    def __init__(self, label: str, total: int, unit: str, done: int = 0, often_brief: bool = False) -> None:
        self.label, self.total, self.unit, self.done = label, total, unit, done
        style: dict[str, Any] = {"delay": _BRIEF_SECONDS, "leave": False} if often_brief else {}
        hidden = None if is_first_rank() else True
        self._bar = tqdm(desc=label, initial=done, total=total, unit=unit, disable=hidden, smoothing=0.05, **style)
        self._writes_lines, self._last_line = is_first_rank() and self._bar.disable, time.monotonic()
        self._recent = collections.deque([(self._last_line, done)], maxlen=_RECENT_ADVANCES + 1)

    def advance(self, count: int = 1, figures: str = "") -> None:
        """A phase with `figures` always logs its last ones."""
        now, self.done = time.monotonic(), self.done + count
        self._recent.append((now, self.done))
        self._bar.set_postfix_str(figures, refresh=False)
        self._bar.update(count)
        is_due = now - self._last_line >= SECONDS_BETWEEN_LINES or (figures and self.done == self.total)
        if self._writes_lines and is_due:
            began, before = self._recent[0]
            left = tqdm.format_interval(max(self.total - self.done, 0) * (now - began) / max(self.done - before, 1))
            summary = f"{figures}, {left}" if figures else left
            log.info("%s, %s %d of %d: %s left.", self.label, self.unit, self.done, self.total, summary)
            self._last_line = now

    def close(self) -> None:
        self._bar.close()


def tracked(items: Iterable[Item], label: str, total: int, unit: str) -> Iterator[Item]:
    """An item is done once the next is asked for."""
    progress = Progress(label, total, unit, often_brief=True)
    try:
        for item in items:
            yield item
            progress.advance()
    finally:
        progress.close()
