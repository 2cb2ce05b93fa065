"""Have a model answer data sets, and score its replies."""

import sys
from collections.abc import Sequence

from ultravox import api
from ultravox.cli.layered_settings import read_flags
from ultravox.cli.terminal import run_command
from ultravox.evaluation.settings import EvaluateSettings


def main(argv: Sequence[str]) -> None:
    api.evaluate(**read_flags(EvaluateSettings, argv, "ultravox evaluate", __doc__))


if __name__ == "__main__":
    sys.exit(run_command(main))
