"""A metric's result: its figures, how bad each row is, and a bootstrap interval."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

_RESAMPLES = 1000


@dataclass(frozen=True)
class Answer:
    """`question` is the user's last turn, with transcripts in place of its clips. `message` is the parsed reply.

    `from_text` is the message with which the LLM answered the true transcript, if it was asked. `prompt` is the text
    that the model read, with a placeholder for each clip, and `hint` is Whisper's transcript of the last turn.
    """

    reference: str
    prediction: str
    question: str = ""
    message: dict[str, Any] = field(default_factory=dict)
    is_about_calls: bool = False
    hot_words: list[str] | None = None
    from_text: dict[str, Any] | None = None
    prompt: str = ""
    hint: str | None = None


@dataclass(frozen=True)
class Measurement:
    """`from_totals` turns the sums of `counts`, which has a row for each answer, into the score.

    `faults` ranks the answers, and is 0 for a perfect one. `compared` is each pair as the metric read it, and
    `notes` says what was wrong with it. `beside` is other scores of the same answers, by name.
    """

    counts: np.ndarray
    from_totals: Callable[[np.ndarray], float]
    faults: Sequence[float]
    details: dict[str, Any]
    compared: Sequence[tuple[str, str]] = field(default=())
    notes: Sequence[list[str]] = field(default=())
    beside: dict[str, "Measurement"] = field(default_factory=dict)

    @classmethod
    def of_hits(cls, hits: Sequence[bool], details: dict[str, Any]) -> "Measurement":
        return cls(np.array([[hit, 1] for hit in hits]), ratio, [float(not hit) for hit in hits], details)

    def adding(self, beside: dict[str, "Measurement"], details: dict[str, Any]) -> "Measurement":
        return replace(self, beside=self.beside | beside, details=self.details | details)

    def interval(self) -> list[float]:
        """The central 95% of the scores of sets drawn from the rows with replacement."""
        rng, rows = np.random.default_rng(0), len(self.counts)
        draws = (np.bincount(rng.integers(rows, size=rows), minlength=rows) for _ in range(_RESAMPLES))
        return np.percentile([self.from_totals(draw @ self.counts) for draw in draws], [2.5, 97.5]).tolist()

    def scores(self, name: str) -> dict[str, Any]:
        scores = {name: self.from_totals(self.counts.sum(axis=0)), f"{name}_ci95": self.interval()}
        for other, measurement in self.beside.items():
            scores |= measurement.scores(other)
        return scores | self.details

    def of_rows(self, places: list[int]) -> "Measurement":
        """Enough to score some of the answers on their own."""
        beside = {name: measurement.of_rows(places) for name, measurement in self.beside.items()}
        return Measurement(self.counts[places], self.from_totals, (), {}, beside=beside)


def ratio(totals: np.ndarray) -> float:
    return float(totals[0] / max(totals[1], 1))
