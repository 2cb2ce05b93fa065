"""Check and make training data. A task that was killed continues when it is run again."""

import sys
from collections.abc import Sequence

from ultravox import api
from ultravox.cli.layered_settings import read_flags
from ultravox.cli.terminal import run_command
from ultravox.cli.typed_values import suggestion
from ultravox.model.input_errors import InputError
from ultravox.preparing.settings import TASKS


def main(argv: Sequence[str]) -> None:
    if not argv or argv[0] in ("-h", "--help"):
        print(f"usage: ultravox prepare TASK [--help]\n\n{__doc__}\n")
        print("\n".join(f"  {name:12}{settings.__doc__}" for name, settings in TASKS.items()))
        return
    task, *flags = argv
    if task not in TASKS:
        raise InputError(f"Unknown task '{task}'. {suggestion(task, TASKS)}")
    api.prepare(task, **read_flags(TASKS[task], flags, f"ultravox prepare {task}", None))


if __name__ == "__main__":
    sys.exit(run_command(main))
