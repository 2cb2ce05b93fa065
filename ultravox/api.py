"""The commands as functions. Each takes its command's keys, `config_path` among them, and returns its result.

A mistake raises InputError, and SIGTERM raises Stopped once all finished work is saved. torch is imported only after
the keys are checked.
"""

import dataclasses
import importlib
import logging
import os
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from ultravox.cli.launcher import exit_with_launcher, launch, started_by_launcher
from ultravox.cli.layered_settings import over_files
from ultravox.cli.processes import processes_to_start
from ultravox.cli.terminal import heavy_imports
from ultravox.cli.typed_values import convert
from ultravox.evaluation.settings import EvaluateSettings
from ultravox.model.input_errors import InputError
from ultravox.preparing.settings import TASKS, SharedTaskSettings
from ultravox.publishing.settings import ExportSettings
from ultravox.runs.history import read_history, read_results
from ultravox.runtime.stopping import Stopped
from ultravox.training.setup.demo import with_demo_defaults
from ultravox.training.setup.original_keys import in_our_keys
from ultravox.training.setup.settings import TrainSettings

__all__ = [
    "InputError",
    "Stopped",
    "TrainResult",
    "check",
    "evaluate",
    "expand",
    "export",
    "pack",
    "respond",
    "segment",
    "speak",
    "split",
    "train",
    "transcribe",
]

log = logging.getLogger(__name__)

Scores = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class TrainResult:
    """`metrics` is the lines of metrics.jsonl, and `scores` is results.json if eval_sets were scored."""

    output_dir: Path
    metrics: list[dict[str, float]]
    scores: Scores


def _ran_on_new_ranks(command: str, settings: Any, count: int) -> bool:
    """If `count` calls for several processes, has them do the work."""
    if count == 1:
        if started_by_launcher():
            exit_with_launcher()
        return False
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".yaml") as file:
        yaml.safe_dump(dataclasses.asdict(settings), file)
        file.flush()
        launch(["-m", *f"ultravox.{command}".split(), "--config_path", file.name], count)
    return True


def train_settings(keys: dict[str, Any]) -> TrainSettings:
    settings = convert(with_demo_defaults(keys), TrainSettings)
    settings.check()
    if settings.max_steps > 0 and "num_epochs" in keys:
        log.warning("--num_epochs is unused, as max_steps is %d. Add --max_steps 0 to use it.", settings.max_steps)
    if settings.output_dir is None:
        if settings.exp_name is None and (settings.resume or started_by_launcher()):
            raise InputError("Set output_dir or exp_name, so that every process and restart finds the same folder.")
        settings.output_dir = str(Path("runs", settings.exp_name or time.strftime("%Y-%m-%d-%H%M%S")))
    return settings


def train(**keys: Any) -> TrainResult:
    settings = train_settings(keys)
    count = processes_to_start(settings.backend, settings.num_processes, settings.device)
    if not _ran_on_new_ranks("train", settings, count):
        # transformers moves to XLA whenever torch_xla can be imported.
        os.environ["USE_TORCH_XLA"] = str(int(settings.backend == "xla"))
        with heavy_imports():
            from ultravox.planning.description import explained_memory_errors
            from ultravox.training import run
            from ultravox.training.setup.preparation import join

        with explained_memory_errors(settings, ranks := join(settings)):
            run.train(settings, ranks)
    folder = Path(str(settings.output_dir)).expanduser()
    scores = read_results(folder) if settings.do_eval and settings.eval_sets else {}
    return TrainResult(folder, read_history(str(folder)), scores)


def evaluate(**keys: Any) -> Scores:
    """Returns what results.json holds. A training recipe's other keys are passed over."""
    given = in_our_keys(over_files(keys))
    own, training = ({field.name for field in dataclasses.fields(kind)} for kind in (EvaluateSettings, TrainSettings))
    if given.keys() & (training - own) and "output_dir" not in keys:
        given.pop("output_dir", None)  # a recipe's is its run's folder, which has scores of its own
    if "confidence_config" in given and "min_confidence" not in keys:
        given.pop("min_confidence", None)  # a recipe's is only where its model's limit began
    settings = convert({key: value for key, value in given.items() if key not in training - own}, EvaluateSettings)
    settings.check()
    settings.output_dir = settings.output_dir or "runs/evaluation"
    count = processes_to_start("fsdp" if settings.use_fsdp else "auto", settings.num_processes, settings.device)
    if not _ran_on_new_ranks("evaluate", settings, count):
        with heavy_imports():
            from ultravox.evaluation import run

        run.evaluate(settings)
    return read_results(Path(settings.output_dir).expanduser())


def export(**keys: Any) -> str:
    """Returns what `model` can now be given as: the folder or, if there is none, the Hub repository."""
    settings = convert(over_files(keys), ExportSettings)
    settings.check()
    with heavy_imports():
        from ultravox.publishing import exporting

    exporting.export(settings)
    return str(Path(settings.output_dir).expanduser()) if settings.output_dir else str(settings.push_to_hub)


def prepare(task: str, /, **keys: Any) -> Any:
    settings = convert(in_our_keys(over_files(keys)) if task == "check" else over_files(keys), TASKS[task])
    if isinstance(settings, SharedTaskSettings):
        with heavy_imports():
            from ultravox.preparing.processes import processes_for

        if _ran_on_new_ranks(f"prepare {task}", settings, processes_for(settings)):
            return Path(settings.output).expanduser()
    result = importlib.import_module(f"ultravox.preparing.{task}").run(settings)
    return Path(settings.output).expanduser() if result is None else result


def check(**keys: Any) -> list[Any]:
    """Returns the rows that cannot be used, each with its `set`, `file`, `line` and `reason`."""
    return prepare("check", **keys)


def split(**keys: Any) -> Path:
    """Returns the folder that it wrote."""
    return prepare("split", **keys)


def segment(**keys: Any) -> Path:
    """Returns the manifest that it wrote."""
    return prepare("segment", **keys)


def expand(**keys: Any) -> Path:
    """Returns the manifest that it wrote."""
    return prepare("expand", **keys)


def respond(**keys: Any) -> Path:
    """Returns the manifest that it wrote."""
    return prepare("respond", **keys)


def transcribe(**keys: Any) -> Path:
    """Returns the manifest that it wrote."""
    return prepare("transcribe", **keys)


def speak(**keys: Any) -> Path:
    """Returns the manifest that it wrote."""
    return prepare("speak", **keys)


def pack(**keys: Any) -> Path:
    """Returns the folder that it wrote."""
    return prepare("pack", **keys)
