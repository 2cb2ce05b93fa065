"""`ultravox NAME ...`, which is the same as `python -m ultravox.NAME ...`."""

import importlib
import sys
from collections.abc import Sequence

from ultravox.cli.terminal import run_command
from ultravox.cli.typed_values import suggestion
from ultravox.model.input_errors import InputError

COMMANDS = ("train", "evaluate", "infer", "export", "prepare", "plan", "bench", "demo", "serve")


def dispatch(argv: Sequence[str]) -> int | None:
    if not argv or argv[0] in ("-h", "--help"):
        print("usage: ultravox COMMAND [--help]\n")
        for name in COMMANDS:
            print(f"  {name:10}{str(importlib.import_module(f'ultravox.{name}').__doc__).splitlines()[0]}")
        return 0
    if argv[0] not in COMMANDS:
        raise InputError(f"Unknown command '{argv[0]}'. {suggestion(argv[0], COMMANDS)}")
    return importlib.import_module(f"ultravox.{argv[0]}").main(argv[1:])


def main() -> None:
    sys.exit(run_command(dispatch))


if __name__ == "__main__":
    main()
