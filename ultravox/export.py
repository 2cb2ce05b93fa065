"""Write or upload a model for others to load: with transformers, vLLM or llama.cpp."""

import sys
from collections.abc import Sequence

from ultravox.cli.layered_settings import parse_settings
from ultravox.cli.terminal import heavy_imports, run_command
from ultravox.publishing.settings import ExportSettings


def main(argv: Sequence[str]) -> None:
    settings = parse_settings(ExportSettings, argv, "ultravox export", __doc__)
    settings.check()

    with heavy_imports():
        from ultravox.publishing.exporting import export

    export(settings)


if __name__ == "__main__":
    sys.exit(run_command(main))
