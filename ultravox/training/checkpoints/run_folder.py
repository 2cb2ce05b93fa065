"""Claims `output_dir` for one run, and decides where that run starts."""

import contextlib
import dataclasses
import fcntl
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from ultravox.cli.yaml_files import read_yaml
from ultravox.model.input_errors import InputError
from ultravox.model.wandb_artifacts import local_source
from ultravox.runtime.durable_files import PARTIAL_SUFFIX, make_output_folder, remove, write_atomically
from ultravox.training.checkpoints import sealing
from ultravox.training.checkpoints.progress import Progress
from ultravox.training.setup.settings import TrainSettings

SETTINGS_FILE = "train_config.yaml"
WEIGHTS_FILE = "model.safetensors"
_IDENTITY_FILE = ".identity.json"
# Ranks of a killed launcher take a moment to notice.
_LOCK_WAIT_SECONDS = 3.0
# The keys that change the trained weights. The batch and the run's length are compared once they are worked out.
RESULT_KEYS = (
    *("text_model", "audio_model", "model_load_dir", "data_type", "projector_hidden_size", "stack_factor"),
    *("projector_ln_mid", "audio_latency_block_size", "chat_template", "chat_template_kwargs"),
    *("text_model_lora_config", "audio_model_lora_config", "loss_config", "loss_mask_type", "max_response_tokens"),
    *("augmentation_variants", "text_only_share"),
    *("train_dataset_args", "train_augmentations", "max_dropped_frames", "seed", "optimizer", "lr", "lr_scheduler"),
    *(
        "lr_scheduler_kwargs",
        "lr_warmup_steps",
        "weight_decay",
        "max_grad_norm",
        "pad_audio_to_30s",
        "quantization_config",
        "alignment_config",
        "frame_dropout",
    ),
)


@contextlib.contextmanager
def exclusive_use(folder: Path) -> Iterator[None]:
    """The system releases the lock when its process dies, and forked workers do not inherit it."""
    with (make_output_folder(folder) / ".lock").open("w") as lock:
        deadline = time.monotonic() + _LOCK_WAIT_SECONDS
        while True:
            try:
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except (BlockingIOError, PermissionError) as error:
                if time.monotonic() > deadline:
                    raise InputError(
                        f"Another run is using {folder}. Stop it, or choose another output_dir."
                    ) from error
                time.sleep(0.1)
        yield


def refuse_used_folder(folder: Path, resume: bool) -> None:
    started = (folder / _IDENTITY_FILE).exists() or sealing.checkpoint_steps(folder)
    if started and not resume:
        raise InputError(f"{folder} already holds a run. Continue it with --resume, or choose another output_dir.")
    if not started and any((folder / name).exists() for name in (WEIGHTS_FILE, "config.json")):
        raise InputError(f"{folder} already holds a model, which a run would overwrite. Choose another output_dir.")


def result_identity(settings: TrainSettings, derived: dict[str, Any]) -> dict[str, Any]:
    values = dataclasses.asdict(settings)
    identity: dict[str, Any] = {}
    for key in RESULT_KEYS:
        if dataclasses.is_dataclass(getattr(settings, key)):
            identity |= {f"{key}.{name}": value for name, value in values[key].items()}
        else:
            identity[key] = values[key]
    return json.loads(json.dumps(identity | derived))


def refuse_changes(earlier: dict[str, Any], now: dict[str, Any]) -> None:
    for key, value in earlier.items():
        if now.get(key) != value:
            raise InputError(
                f"Cannot resume: {key} was {value}, and is now {now.get(key)}. Restore it, or start a new run from "
                "this one's weights with model_load_dir and another output_dir."
            )


def checkpoint_in_load_dir(settings: TrainSettings) -> Path:
    """For resume_from_load_dir. model_load_dir becomes what that run itself started from, as its teacher did."""
    folder = Path(local_source(str(settings.model_load_dir))).expanduser()
    checkpoint = folder if (folder / sealing.CONTENTS_FILE).exists() else sealing.newest_whole(folder)[0]
    if checkpoint is None or sealing.find_damage(checkpoint):
        raise InputError(f"resume_from_load_dir needs a whole checkpoint, and {folder} holds none.")
    earlier = read_yaml(checkpoint / SETTINGS_FILE)
    settings.model_load_dir, settings.resume_from_load_dir = earlier["model_load_dir"], False
    for key in ("text_model", "audio_model", "projector_hidden_size", "stack_factor", "projector_ln_mid"):
        setattr(settings, key, earlier[key] if getattr(settings, key) is None else getattr(settings, key))
    return checkpoint


def find_start(folder: Path, identity: dict[str, Any], fallback: Path | None) -> tuple[Path | None, Path | None]:
    """The checkpoint to continue from, or else the saved warm start. Nothing changes unless the run may go on."""
    checkpoint, damaged = sealing.newest_whole(folder)
    checkpoint, warm_start = checkpoint or fallback, None
    if checkpoint is None:
        warm_start, also_damaged = sealing.newest_whole(folder, sealing.WARM_START)
        damaged += also_damaged
    if saved := checkpoint or warm_start:
        refuse_changes(Progress.load(saved).identity, identity)
    elif ((folder / WEIGHTS_FILE).exists() or damaged) and (folder / _IDENTITY_FILE).exists():
        refuse_changes(json.loads((folder / _IDENTITY_FILE).read_bytes()), identity)
    for path in damaged:
        sealing.set_aside(path)
    for pattern in ("checkpoint-*", f"{sealing.WARM_START}-*", "model"):
        for path in folder.glob(pattern + PARTIAL_SUFFIX):
            remove(path)
    return checkpoint, warm_start


def mark_started(folder: Path, identity: dict[str, Any], settings: TrainSettings) -> None:
    """Called once the model has loaded, so that a mistake before then leaves the folder free."""
    write_atomically(folder / _IDENTITY_FILE, json.dumps(identity, indent=1))
    write_settings(folder, settings)


def write_settings(folder: Path, settings: TrainSettings) -> None:
    values = dataclasses.asdict(settings) | {"resume": False}
    write_atomically(folder / SETTINGS_FILE, yaml.safe_dump(values, sort_keys=False, allow_unicode=True))
