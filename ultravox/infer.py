"""Answer audio or text, streaming the reply to stdout."""

import sys
from collections.abc import Sequence

from ultravox.cli.layered_settings import parse_settings
from ultravox.cli.terminal import heavy_imports, run_command
from ultravox.inference.settings import InferSettings
from ultravox.model.input_errors import InputError


def main(argv: Sequence[str]) -> None:
    settings = parse_settings(InferSettings, argv, "ultravox infer", __doc__)
    settings.check()
    if not (settings.audio or settings.prompt or settings.chat):
        raise InputError("Give --audio, --prompt or --chat.")

    with heavy_imports():
        from ultravox.inference.terminal_chat import infer

    infer(settings)


if __name__ == "__main__":
    sys.exit(run_command(main))
