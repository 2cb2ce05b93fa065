"""Plots validation WER against training time, from every checkpoint of each run, with Whisper's own WER as a line.

Usage: plot_learning.py MANIFEST PICTURE LABEL=RUN_FOLDER...
"""

import json
import sys
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from ultravox import evaluate


def scores(model: Path, manifest: str, *flags: str) -> dict[str, Any]:
    """Kept in the model's folder, since scoring takes minutes and a plot is often drawn again."""
    results = model / "plotted" / "results.json"
    if not results.exists() or manifest not in json.loads(results.read_text()):
        evaluate.main(["--model", str(model), "--eval_sets", manifest, "--output_dir", str(results.parent), *flags])
    return json.loads(results.read_text())[manifest]


def minutes_and_wers(run: Path, manifest: str) -> list[tuple[float, float]]:
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    minutes = {run / f"checkpoint-{line['step']}": line["seconds"] / 60 for line in lines if "loss" in line}
    return [(time, scores(model, manifest)["wer"]) for model, time in minutes.items() if model.exists()]


if __name__ == "__main__":
    manifest, picture, *words = sys.argv[1:]
    runs = {label: Path(folder) for label, folder in (word.split("=", 1) for word in words)}
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for label, run in runs.items():
        points = minutes_and_wers(run, manifest)
        axes.plot(*zip(*points, strict=True), marker="o", label=label)
        for point in points:
            axes.annotate(f"{point[1]:.0%}", point, xytext=(0, 6), textcoords="offset points", ha="center")
    first = next(iter(runs.values()))
    whisper = scores(first, manifest, "--eval_references", "whisper")["references"]["whisper"]["wer"]
    axes.axhline(whisper, color="gray", linestyle="--", label=f"Whisper with its own decoder ({whisper:.1%})")
    axes.margins(x=0.1, y=0.12)
    axes.set(xlabel="Minutes of training", ylabel="Validation WER", xlim=(0, None), ylim=(0, None))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(loc="center left")
    figure.savefig(picture, dpi=110)
