"""A metric's result: its figures, how bad each row is, and a bootstrap interval."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

_RESAMPLES = 1000


@dataclass(frozen=True)
class Answer:
    """`question` is the user's last turn, with transcripts in place of its clips."""

    reference: str
    prediction: str
    question: str = ""


@dataclass(frozen=True)
class Measurement:
    """`from_totals` turns the sums of `counts`, which has a row for each answer, into the score.

    `faults` ranks the answers, and is 0 for a perfect one. `compared` is each pair as the metric read it.
    """

    counts: np.ndarray
    from_totals: Callable[[np.ndarray], float]
    faults: Sequence[float]
    details: dict[str, Any]
    compared: Sequence[tuple[str, str]] = field(default=())

    @classmethod
    def of_hits(cls, hits: Sequence[bool], details: dict[str, Any]) -> "Measurement":
        return cls(np.array([[hit, 1] for hit in hits]), ratio, [float(not hit) for hit in hits], details)

    def interval(self) -> list[float]:
        """The central 95% of the scores of sets drawn from the rows with replacement."""
        rng, rows = np.random.default_rng(0), len(self.counts)
        draws = (np.bincount(rng.integers(rows, size=rows), minlength=rows) for _ in range(_RESAMPLES))
        return np.percentile([self.from_totals(draw @ self.counts) for draw in draws], [2.5, 97.5]).tolist()

    def scores(self, name: str) -> dict[str, Any]:
        return {name: self.from_totals(self.counts.sum(axis=0)), f"{name}_ci95": self.interval(), **self.details}


def ratio(totals: np.ndarray) -> float:
    return float(totals[0] / max(totals[1], 1))
