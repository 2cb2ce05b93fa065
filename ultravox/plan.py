"""Estimate a run's memory, size and time. Takes train's flags, and loads no weights."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass

from ultravox.cli.layered_settings import read_flags
from ultravox.cli.processes import processes_to_start
from ultravox.cli.terminal import heavy_imports, run_command
from ultravox.cli.typed_values import convert
from ultravox.cli.value_checks import at_least
from ultravox.training.setup.demo import with_demo_defaults
from ultravox.training.setup.settings import TrainSettings


@dataclass
class PlanSettings(TrainSettings):
    """The keys of train, and the device to plan for."""

    device_memory_gb: float | None = None
    """Plan for GPUs with this much memory each, rather than for this machine."""


def main(argv: Sequence[str]) -> None:
    settings = convert(with_demo_defaults(read_flags(PlanSettings, argv, "ultravox plan", __doc__)), PlanSettings)
    settings.do_train &= bool(settings.train_sets)  # a model can be sized before its data is chosen
    settings.check()
    at_least(0.1, settings, "device_memory_gb")
    processes = settings.num_processes or processes_to_start(settings.backend, None, settings.device)

    with heavy_imports():
        from ultravox.planning.description import describe_run

    print(describe_run(settings, processes, settings.device_memory_gb))


if __name__ == "__main__":
    sys.exit(run_command(main))
