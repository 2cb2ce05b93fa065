"""Answer audio or text, streaming the reply to stdout."""

import sys
from collections.abc import Sequence

from ultravox.cli.layered_settings import parse_settings
from ultravox.cli.terminal import heavy_imports, run_command
from ultravox.model.input_errors import InputError
from ultravox.serving.reply_settings import InferSettings


def main(argv: Sequence[str]) -> None:
    settings = parse_settings(InferSettings, argv, "ultravox infer", __doc__)
    settings.check()
    if not (settings.audio or settings.prompt or settings.chat):
        raise InputError("Give --audio, --prompt or --chat.")

    with heavy_imports():
        from ultravox.serving.terminal_chat import infer

    infer(settings)


if __name__ == "__main__":
    sys.exit(run_command(main))
