"""Reads what a run recorded of its settings. A published model or an export has no such record."""

import json
from pathlib import Path
from typing import Any

from ultravox.cli.yaml_files import read_yaml
from ultravox.model.weights.wandb_artifacts import local_source

SETTINGS_FILE, PROGRESS_FILE, IDENTITY_FILE = "train_config.yaml", "progress.json", ".identity.json"
# The weights that share a scale, unless a run or an export says otherwise.
INTEGER_GROUP_SIZE = 32


def recorded_settings(source: str) -> dict[str, Any]:
    file = Path(local_source(source), SETTINGS_FILE)
    return read_yaml(file) if file.is_file() else {}


def weight_keys(source: str) -> set[str]:
    """Those of the recorded settings that decided the weights: what a resumed run would have had to match."""
    folder, identity = Path(local_source(source)), {}
    if (folder / PROGRESS_FILE).is_file():
        identity = json.loads((folder / PROGRESS_FILE).read_bytes())["identity"]
    elif (folder / IDENTITY_FILE).is_file():
        identity = json.loads((folder / IDENTITY_FILE).read_bytes())
    return {key.partition(".")[0] for key in identity}
