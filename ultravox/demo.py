"""Serve a local web page on which to talk to a model."""

import sys
from collections.abc import Sequence

from ultravox.cli.layered_settings import parse_settings
from ultravox.cli.terminal import heavy_imports, run_command
from ultravox.serving.settings import LOOPBACK, DemoSettings
from ultravox.serving.sockets import listen


def main(argv: Sequence[str]) -> None:
    settings = parse_settings(DemoSettings, argv, "ultravox demo", __doc__)
    settings.check()
    with listen(LOOPBACK, settings.port, "demo") as listener:
        with heavy_imports():
            from ultravox.serving.running import serve

        serve(settings, listener)


if __name__ == "__main__":
    sys.exit(run_command(main))
