"""Claims `output_dir` for one run, and decides where that run starts."""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ultravox.data.skip_log import SKIPPED_FILE
from ultravox.model.carried_code import CODE_MODULE
from ultravox.model.input_errors import InputError
from ultravox.runs.history import METRICS_FILE
from ultravox.runs.records import IDENTITY_FILE, SETTINGS_FILE
from ultravox.runtime.durable_files import write_atomically
from ultravox.runtime.outputs import refuse_taken, workspace
from ultravox.training.checkpoints import sealing
from ultravox.training.checkpoints.progress import FLOAT16_LOSS_SCALE, PROGRESS_FILE, Progress

WEIGHTS_FILE = "model.safetensors"
# These must be free when a run starts. From then on, its identity file shows that they are its own.
_NAMES_OF_A_RUN: tuple[str, ...] = (SETTINGS_FILE, PROGRESS_FILE, METRICS_FILE, SKIPPED_FILE, f"{CODE_MODULE}.py")
_NAMES_OF_A_RUN += ("*processor_config.json", "generation_config.json", "tokenizer*.json", "chat_template.jinja")
_NAMES_OF_A_RUN += ("profile", "checkpoint-[0-9]*", "warm-start-[0-9]*")
# Ranks of a killed launcher take a moment to notice.
_LOCK_WAIT_SECONDS = 3.0


@dataclass(frozen=True)
class Start:
    """`model` is a checkpoint, or the run folder itself once training is finished."""

    model: Path | None = None
    warm_start: Path | None = None

    def progress(self, identity: dict[str, Any], data_type: str) -> Progress:
        if saved := self.model or self.warm_start:
            return Progress.load(saved)
        return Progress(identity, loss_scale=FLOAT16_LOSS_SCALE if data_type == "float16" else 1.0)


def refuse_used_folder(folder: Path, resume: bool) -> None:
    started = (folder / IDENTITY_FILE).exists() or any(folder.glob(f"{sealing.CHECKPOINT}-*/{PROGRESS_FILE}"))
    if started and not resume:
        raise InputError(f"{folder} already holds a run. Continue it with --resume, or choose another output_dir.")
    if not started and any((folder / name).exists() for name in (WEIGHTS_FILE, "config.json")):
        raise InputError(f"{folder} already holds a model, which a run would overwrite. Choose another output_dir.")
    if not started:
        refuse_taken(*(path for pattern in _NAMES_OF_A_RUN for path in folder.glob(pattern)))


def _is_finished(folder: Path) -> bool:
    saved = (folder / PROGRESS_FILE).exists() and (folder / WEIGHTS_FILE).exists()
    return saved and Progress.load(folder).final_weights == sealing.checksum(folder / WEIGHTS_FILE)


def _find_start(folder: Path, refuse_changes: Callable[[Any], None], fallback: Path | None) -> Start:
    """The checkpoint to continue from, or else the saved warm start. Nothing changes unless the run may go on."""
    checkpoint, damaged = (folder, []) if _is_finished(folder) else sealing.newest_whole(folder)
    checkpoint, warm_start = checkpoint or fallback, None
    if checkpoint is None:
        warm_start, also_damaged = sealing.newest_whole(folder, sealing.WARM_START)
        damaged += also_damaged
    if saved := checkpoint or warm_start:
        refuse_changes(Progress.load(saved).identity)
    elif ((folder / WEIGHTS_FILE).exists() or damaged) and (folder / IDENTITY_FILE).exists():
        refuse_changes(json.loads((folder / IDENTITY_FILE).read_bytes()))
    for path in damaged:
        sealing.set_aside(path)
    return Start(checkpoint, warm_start)


@contextlib.contextmanager
def claim(folder: Path, resume: bool, refuse_changes: Callable[[Any], None], fallback: Path | None) -> Iterator[Start]:
    """Holds the folder for this run alone. `fallback` is a checkpoint elsewhere, for a folder that has none.

    `refuse_changes` is given the identity of the run that would be continued.
    """
    with workspace(folder, sealing.WORK_NAME, _LOCK_WAIT_SECONDS):
        refuse_used_folder(folder, resume)
        yield _find_start(folder, refuse_changes, fallback)


def mark_started(folder: Path, identity: dict[str, Any], settings_text: str) -> None:
    """Called once the model has loaded, so that a mistake before then leaves the folder free."""
    write_atomically(folder / IDENTITY_FILE, json.dumps(identity, indent=1))
    write_atomically(folder / SETTINGS_FILE, settings_text)


def mark_finished(folder: Path, progress: Progress) -> None:
    """Called once the final model is saved, so that a resumed run takes no step again, even with no checkpoint."""
    dataclasses.replace(progress, final_weights=sealing.checksum(folder / WEIGHTS_FILE)).save(folder)
    for step in sealing.checkpoint_steps(folder, sealing.WARM_START):
        sealing.remove(sealing.checkpoint_path(folder, step, sealing.WARM_START))
