"""Copies a local Whisper or rescorer into an export, so that it makes its hints on any machine."""

import dataclasses
import json
import shutil
from pathlib import Path
from typing import Any

from ultravox.model.audio.processor import load_tokenizer
from ultravox.model.listening.hint_config import CARRIED_FOLDERS
from ultravox.model.network.config import UltravoxConfig
from ultravox.model.weights.model_files import check_revision, current_revision, read_backbone_config

_REVISIONS = {"model": "revision", "rescorer": "rescorer_revision"}


def _without_origin(described: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in described.items() if key != "_name_or_path"}


def _copy_model(source: Path, copy: Path, role: str) -> None:
    """Only what loads it: a tuned model's folder may also hold logs, checkpoints and data."""
    load_tokenizer(str(source), read_backbone_config(str(source), role)).save_pretrained(copy)
    for file in [*source.glob("model*.safetensors*")] or source.glob("pytorch_model*.bin*"):
        shutil.copyfile(file, copy / file.name)
    for file in (*source.glob("config.json"), *source.glob("generation_config.json")):
        described = json.loads(file.read_bytes(), object_hook=_without_origin)
        (copy / file.name).write_text(json.dumps(described, indent=2) + "\n")


def carry_hint_models(config: UltravoxConfig, folder: Path) -> None:
    for key, name in CARRIED_FOLDERS.items():
        hints, role = config.hint_config, f"hint_config.{key}"
        if hints and (source := getattr(hints, key)) and Path(source).is_dir():
            check_revision(source, role, getattr(hints, _REVISIONS[key]))
            _copy_model(Path(source), folder / name, role)
            carried: Any = {key: f"./{name}", _REVISIONS[key]: current_revision(str(folder / name), role)}
            config.hint_config = dataclasses.replace(hints, **carried)
