"""Write or upload a model for others to load: with transformers, vLLM or llama.cpp."""

import sys
from collections.abc import Sequence

from ultravox import api
from ultravox.cli.layered_settings import read_flags
from ultravox.cli.terminal import run_command
from ultravox.publishing.settings import ExportSettings


def main(argv: Sequence[str]) -> None:
    api.export(**read_flags(ExportSettings, argv, "ultravox export", __doc__))


if __name__ == "__main__":
    sys.exit(run_command(main))
