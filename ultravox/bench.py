"""Time a matrix of scenarios against the plain baseline, each in a process of its own."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from ultravox.benchmark.matrix import read_scenarios, run_scenario
from ultravox.benchmark.tables import markdown_table, write_results
from ultravox.cli.terminal import run_command
from ultravox.runtime.durable_files import make_output_folder
from ultravox.runtime.outputs import refuse_foreign_reports


def main(argv: Sequence[str]) -> None:
    # Plain argparse, so that this runs on a GPU image that has only torch and transformers.
    parser = argparse.ArgumentParser("ultravox bench", description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--scenarios", required=True, metavar="FILE", help="A YAML file, such as configs/bench/cpu.yaml."
    )
    parser.add_argument("--output_dir", "--output-dir", default="runs/bench", help="Where the CSV, table and plot go.")
    arguments = parser.parse_args(argv)
    scenarios, folder, rows = read_scenarios(arguments.scenarios), make_output_folder(Path(arguments.output_dir)), []
    refuse_foreign_reports(*(folder / f"results.{kind}" for kind in ("csv", "md", "png")))
    for name, keys in scenarios.items():
        rows.append(run_scenario(name, keys))
        write_results(rows, folder)  # after each, so that an interrupted benchmark keeps its rows
    print(markdown_table(rows))


if __name__ == "__main__":
    sys.exit(run_command(main))
