"""One rank of `runs.train_on_ranks`."""

import json
import sys

from ultravox import train
from ultravox.cli.terminal import run_command


def main(argv):
    for words in json.loads(argv[0]):
        train.main(words)


if __name__ == "__main__":
    sys.exit(run_command(main))
