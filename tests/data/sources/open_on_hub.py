"""One rank that opens sets of the Hub at HF_ENDPOINT, and writes down what it got and how often it asked."""

import json
import logging
import sys
import time
from pathlib import Path

import datasets

from ultravox.cli.terminal import run_command
from ultravox.data.opening import open_sets
from ultravox.data.settings import DatasetArgs, SetChoice, SetEntry
from ultravox.model.input_errors import InputError
from ultravox.runtime.ranks import join_ranks


def main(argv):
    folder, ranks, asked, found = Path(argv[0]), join_ranks("cpu"), [], {}
    datasets.config.USE_PARQUET_EXPORT = False  # which is on another host
    time.sleep = lambda _: None  # the Hub's client has waits of its own
    load = datasets.load_dataset_builder
    datasets.load_dataset_builder = lambda path, subset: asked.append(path) or load(path, subset)
    logging.getLogger("ultravox").addHandler(logging.FileHandler(folder / f"log-{ranks.rank}"))
    for path in argv[1:]:
        entries = [SetEntry(name, path=path, subset="en") for name in "ab"]
        try:
            sets = open_sets(
                [*map(SetChoice, "ab")], entries, DatasetArgs(), "train", "ce", str(folder), ranks.on_first
            )
            found[path] = [one.row(one.size - 1).record.values["text"] for one in sets]
        except InputError as error:
            found[path] = str(error)
    (folder / f"{ranks.rank}.json").write_text(json.dumps({"found": found, "asked": asked}))


if __name__ == "__main__":
    sys.exit(run_command(main))
