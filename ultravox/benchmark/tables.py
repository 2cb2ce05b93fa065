"""Writes a benchmark's rows as CSV, as a Markdown table and as a plot."""

import csv
import importlib.util
import io
import logging
from pathlib import Path
from typing import Any

from ultravox.benchmark.matrix import Row
from ultravox.runtime.outputs import write_report

log = logging.getLogger(__name__)

# Each column of the Markdown table, with its heading and number format.
_SHOWN = {
    "scenario": ("Scenario", ""),
    "status": ("Status", ""),
    "first_epoch_samples_per_second": ("Samples/s, first epoch", ".2f"),
    "samples_per_second": ("Samples/s, steady", ".2f"),
    "audio_seconds_per_second": ("Audio s/s", ".1f"),
    "peak_memory_mb": ("Peak MiB", ".0f"),
    "peak_reserved_mb": ("Reserved MiB", ".0f"),
    "final_loss": ("Final loss", ".4f"),
    "matmul_share": ("Share of matmul rate", ".0%"),
    "compile_seconds": ("Compiling, s", ".0f"),
    "operators_per_step": ("Operators a step", ".0f"),
    "host_syncs_per_step": ("Host syncs a step", ".0f"),
}
_COLUMNS = [*_SHOWN, "path", "hardware", "versions", "error", "keys"]


def _as_text_cell(value: Any) -> Any:
    """Keep a spreadsheet from running a name or an error as a formula."""
    return "'" + value if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value


def markdown_table(rows: list[Row]) -> str:
    def cell(row: Row, key: str) -> str:
        text = "" if row.get(key) is None else format(row[key], _SHOWN[key][1])
        return " ".join(text.split()).replace("|", "\\|").replace("<", "&lt;")

    lines = [[heading for heading, _ in _SHOWN.values()], ["---"] * len(_SHOWN)]
    lines += [[cell(row, key) for key in _SHOWN] for row in rows]
    setups = dict.fromkeys(f"{row['hardware']}; {row['versions']}\n" for row in rows if "hardware" in row)
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) + "\n" + "".join(setups)


def _plot(rows: list[Row]) -> bytes:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 1.2 + 0.4 * len(rows)), layout="constrained")
    colours = ["tab:gray" if row["path"] == "baseline" else "tab:blue" for row in rows]
    names = [row["scenario"].replace("$", r"\$") for row in rows]
    for axes, key in zip(figure.subplots(1, 2, sharey=True), ("samples_per_second", "peak_memory_mb"), strict=True):
        heading, number = _SHOWN[key]
        bars = axes.barh(names, [row.get(key, 0) for row in rows], color=colours)
        axes.bar_label(bars, [format(row[key], number) if key in row else row["status"] for row in rows], padding=3)
        axes.set_title(heading)
        axes.margins(x=0.15)
    axes.invert_yaxis()
    figure.savefig(picture := io.BytesIO(), format="png", dpi=110)
    return picture.getvalue()


def write_results(rows: list[Row], folder: Path) -> None:
    writer = csv.DictWriter(table := io.StringIO(), _COLUMNS)
    writer.writeheader()
    writer.writerows({key: _as_text_cell(value) for key, value in row.items()} for row in rows)
    write_report(folder / "results.csv", table.getvalue())
    write_report(folder / "results.md", markdown_table(rows))
    if importlib.util.find_spec("matplotlib"):
        write_report(folder / "results.png", _plot(rows))
    else:
        log.warning("There is no plot, as matplotlib is not installed.")
