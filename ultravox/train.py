"""Train a speech model. With no config file, backbone or data, trains on the built-in demo corpus."""

import os
import sys
from collections.abc import Sequence

from ultravox import api
from ultravox.cli.layered_settings import read_flags
from ultravox.cli.terminal import run_command
from ultravox.training.setup.demo import asks_for_demo, describe_result
from ultravox.training.setup.settings import TrainSettings


def main(argv: Sequence[str]) -> None:
    keys = read_flags(TrainSettings, argv, "ultravox train", __doc__)
    result = api.train(**keys)
    if asks_for_demo(keys) and result.scores and os.environ.get("RANK", "0") == "0":
        print(describe_result(result.output_dir))


if __name__ == "__main__":
    sys.exit(run_command(main))
