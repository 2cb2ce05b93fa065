"""Reads back the figures that a run or an evaluation left in its folder."""

import contextlib
import json
import re
from pathlib import Path
from typing import Any

METRICS_FILE = "metrics.jsonl"
RESULTS_FILE = "results.json"


def read_lines(path: Path) -> list[dict[str, float]]:
    lines = []
    for line in path.read_text().splitlines() if path.is_file() else []:
        with contextlib.suppress(ValueError):  # a kill may have cut the last line
            lines.append(json.loads(line))
    return lines


def read_history(model: str) -> list[dict[str, float]]:
    """What the run that made a model logged: all of it, or up to a checkpoint's step."""
    folder = Path(model)
    if checkpoint := re.fullmatch(r"checkpoint-(\d+)", folder.name):
        return [line for line in read_lines(folder.parent / METRICS_FILE) if line["step"] <= int(checkpoint[1])]
    return read_lines(folder / METRICS_FILE)


def read_results(folder: Path) -> dict[str, dict[str, Any]]:
    """Empty on a machine that does not see the first rank's folder."""
    return json.loads((folder / RESULTS_FILE).read_bytes()) if (folder / RESULTS_FILE).exists() else {}
