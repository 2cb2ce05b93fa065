"""One rank of `runs.train_on_ranks`."""

import json
import sys

from ultravox import train
from ultravox.cli.terminal import run_command

if __name__ == "__main__":
    sys.exit(run_command(lambda _: max(train.main(words) for words in json.loads(sys.argv[1]))))
