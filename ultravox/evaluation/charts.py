"""Lays out the lines of the report's charts: a run's losses, and wrong calls against coverage."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

_MOST_POINTS = 200
_LABELS = {"loss": "training", "val_loss": "validation"}


@dataclass(frozen=True)
class Chart:
    """Coordinates are per cent from the top left, so that the plot fits any width. A tick is a place and its label.

    `captions` has a text for each point of a single line.
    """

    lines: dict[str, list[tuple[float, float]]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    captions: list[str] = field(default_factory=list)


def loss_chart(history: list[dict[str, float]]) -> Chart | None:
    curves = {}
    for key, label in _LABELS.items():
        points = np.array([(line["step"], line[key]) for line in history if np.isfinite(line.get(key, np.nan))])
        if len(points):
            curves[label] = np.array([part.mean(0) for part in np.array_split(points, min(len(points), _MOST_POINTS))])
    if not curves:
        return None
    last_step, highest = np.concatenate(list(curves.values())).max(0).clip(min=(1, 1e-9))
    lines = {
        label: [(round(step / last_step * 100, 2), round((1 - loss / highest) * 100, 2)) for step, loss in curve]
        for label, curve in curves.items()
    }
    steps = sorted({round(share * last_step) for share in np.linspace(0, 1, 5)})
    losses = [((1 - share) * 100, f"{share * highest:.3g}") for share in np.linspace(0, 1, 5).tolist()]
    return Chart(lines, [(step / last_step * 100, str(step)) for step in steps], losses)


def coverage_chart(scores: dict[str, Any]) -> Chart | None:
    """A point for each min_confidence: the share of the model's calls that are made, and of rows with a wrong one."""
    if not (points := scores.get("by_min_confidence")):
        return None
    wrong = [point["wrong"] / scores["samples"] for point in points]
    made = [1 - point["withheld"] / (point["right"] + point["wrong"] + point["withheld"]) for point in points]
    highest, shares = max(*wrong, 0.01), np.linspace(0, 1, 5).tolist()
    line = [(round(x * 100, 2), round((1 - y / highest) * 100, 2)) for x, y in zip(made, wrong, strict=True)]
    caption = "min_confidence {min_confidence:g}: {right} right, {wrong} wrong, {withheld} withheld"
    x_ticks = [(share * 100, f"{share:.0%}") for share in shares]
    y_ticks = [((1 - share) * 100, f"{share * highest:.1%}") for share in shares]
    return Chart({"wrong": line}, x_ticks, y_ticks, [caption.format(**point) for point in points])
