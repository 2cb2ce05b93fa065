"""Have a model answer data sets, and score its replies."""

import dataclasses
import sys
from collections.abc import Sequence

from ultravox.cli.launcher import exit_with_launcher, launch, started_by_launcher
from ultravox.cli.layered_settings import has_flag, read_layers
from ultravox.cli.processes import processes_to_start
from ultravox.cli.terminal import heavy_imports, run_command
from ultravox.cli.typed_values import convert
from ultravox.evaluation.settings import EvaluateSettings
from ultravox.training.setup.settings import TrainSettings


def main(argv: Sequence[str]) -> int:
    given = read_layers(EvaluateSettings, argv, "ultravox evaluate", __doc__)
    own, training = ({field.name for field in dataclasses.fields(keys)} for keys in (EvaluateSettings, TrainSettings))
    if given.keys() & (training - own) and not has_flag(argv, "output_dir"):
        given.pop("output_dir", None)  # a recipe's is its run's folder, which has scores of its own
    settings = convert({key: value for key, value in given.items() if key not in training - own}, EvaluateSettings)
    settings.check()
    backend = "fsdp" if settings.use_fsdp else "auto"
    if (count := processes_to_start(backend, settings.num_processes, settings.device)) > 1:
        return launch(["-m", "ultravox.evaluate", *argv], count)
    if started_by_launcher():
        exit_with_launcher()

    with heavy_imports():
        from ultravox.training.scoring import evaluate

    evaluate(settings)
    return 0


if __name__ == "__main__":
    sys.exit(run_command(main))
