"""Reads what a run recorded of its settings. A published model or an export has no such record."""

from pathlib import Path
from typing import Any

from ultravox.cli.yaml_files import read_yaml
from ultravox.model.weights.wandb_artifacts import local_source

SETTINGS_FILE = "train_config.yaml"


def recorded_settings(source: str) -> dict[str, Any]:
    file = Path(local_source(source), SETTINGS_FILE)
    return read_yaml(file) if file.is_file() else {}
