"""Serve a local web page on which to talk to a model."""

import sys
from collections.abc import Sequence

from ultravox.cli.layered_settings import parse_settings
from ultravox.cli.terminal import heavy_imports, run_command
from ultravox.inference.settings import DemoSettings
from ultravox.model.input_errors import InputError


def main(argv: Sequence[str]) -> None:
    settings = parse_settings(DemoSettings, argv, "ultravox demo", __doc__)
    settings.check()
    if not 0 < settings.port < 65536:
        raise InputError(f"port must be from 1 to 65535, not {settings.port}.")

    with heavy_imports():
        from ultravox.inference.web_page import serve

    serve(settings)


if __name__ == "__main__":
    sys.exit(run_command(main))
