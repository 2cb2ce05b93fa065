"""Lays a run's losses out as lines on the report's chart."""

from dataclasses import dataclass

import numpy as np

_MOST_POINTS = 200
_LABELS = {"loss": "training", "val_loss": "validation"}


@dataclass(frozen=True)
class Chart:
    """Coordinates are per cent from the top left, so that the plot fits any width. A tick is a place and its label."""

    lines: dict[str, list[tuple[float, float]]]
    step_ticks: list[tuple[float, str]]
    loss_ticks: list[tuple[float, str]]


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
