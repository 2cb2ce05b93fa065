"""Reads what a run recorded of its settings. A published model or an export has no such record."""

from pathlib import Path
from typing import Any

from ultravox.cli.yaml_files import read_yaml
from ultravox.model.wandb_artifacts import local_source
from ultravox.training.checkpoints.run_folder import SETTINGS_FILE


def recorded_settings(source: str) -> dict[str, Any]:
    file = Path(local_source(source), SETTINGS_FILE)
    return read_yaml(file) if file.is_file() else {}
