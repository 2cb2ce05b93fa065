"""Serve a model through OpenAI's API: chat completions with audio, and transcriptions."""

import contextlib
import sys
from collections.abc import Sequence

from ultravox.cli.layered_settings import parse_settings
from ultravox.cli.terminal import heavy_imports, run_command
from ultravox.serving.settings import ServeSettings
from ultravox.serving.sockets import listen


def main(argv: Sequence[str]) -> None:
    settings = parse_settings(ServeSettings, argv, "ultravox serve", __doc__)
    settings.check()
    with listen(settings.host, settings.port, "serve") as listener, contextlib.ExitStack() as stack:
        wyoming = None
        if (port := settings.wyoming_port) is not None:
            wyoming = stack.enter_context(listen(settings.wyoming_host, port, "serve", "wyoming_port", ["wyoming"]))
        with heavy_imports():
            from ultravox.serving.running import serve

        serve(settings, listener, wyoming)


if __name__ == "__main__":
    sys.exit(run_command(main))
