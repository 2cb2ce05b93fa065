"""Train a speech model. With no config file, backbone or data, trains on the built-in demo corpus."""

import logging
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from ultravox.cli.launcher import exit_with_launcher, launch, started_by_launcher
from ultravox.cli.layered_settings import has_flag, read_layers
from ultravox.cli.processes import processes_to_start
from ultravox.cli.terminal import heavy_imports, run_command
from ultravox.cli.typed_values import convert
from ultravox.cli.yaml_files import merge
from ultravox.model.input_errors import InputError
from ultravox.training.setup.demo import DEMO_SETTINGS, asks_for_demo, describe_result
from ultravox.training.setup.settings import TrainSettings

log = logging.getLogger("ultravox.train")  # __name__ may be __main__


def read_settings(argv: Sequence[str]) -> tuple[TrainSettings, bool]:
    """The checked settings, and whether they are the demo's."""
    given = read_layers(TrainSettings, argv, "ultravox train", __doc__)
    is_demo = asks_for_demo(given, argv)
    settings = convert(merge(DEMO_SETTINGS, given) if is_demo else given, TrainSettings)
    settings.check()
    if settings.max_steps > 0 and has_flag(argv, "num_epochs"):
        log.warning("--num_epochs is unused, as max_steps is %d. Add --max_steps 0 to use it.", settings.max_steps)
    if settings.output_dir is None:
        if settings.exp_name is None and (settings.resume or started_by_launcher()):
            raise InputError("Set output_dir or exp_name, so that every process and restart finds the same folder.")
        settings.output_dir = str(Path("runs", settings.exp_name or time.strftime("%Y-%m-%d-%H%M%S")))
    return settings, is_demo


def main(argv: Sequence[str]) -> int:
    settings, is_demo = read_settings(argv)
    if (count := processes_to_start(settings.backend, settings.num_processes, settings.device)) > 1:
        return launch(["-m", "ultravox.train", *argv, "--output_dir", str(settings.output_dir)], count)
    if started_by_launcher():
        exit_with_launcher()

    # transformers moves to XLA whenever torch_xla can be imported.
    os.environ["USE_TORCH_XLA"] = str(int(settings.backend == "xla"))

    with heavy_imports():
        from ultravox.training.run import train

    status = train(settings)
    if is_demo and status == 0 and settings.do_eval and settings.eval_sets and os.environ.get("RANK", "0") == "0":
        print(describe_result(Path(str(settings.output_dir)).expanduser()))
    return status


if __name__ == "__main__":
    sys.exit(run_command(main))
