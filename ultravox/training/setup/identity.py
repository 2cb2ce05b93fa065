"""What a resumed run must share with the run that it continues."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import yaml

from ultravox.cli.yaml_files import read_yaml
from ultravox.model.input_errors import InputError
from ultravox.model.weights.model_files import is_same_revision
from ultravox.model.weights.wandb_artifacts import local_source
from ultravox.training.checkpoints import sealing
from ultravox.training.checkpoints.run_folder import SETTINGS_FILE
from ultravox.training.setup.feature_settings import ONLY_DECODES
from ultravox.training.setup.recipe_settings import RecipeSettings
from ultravox.training.setup.settings import TrainSettings


def _weight_keys(settings: RecipeSettings) -> tuple[dict[str, Any], set[str]]:
    """The values that decide the weights, by dotted key, and the keys that do not."""
    values, free, given = {}, set(), dataclasses.asdict(settings)
    for key in (field.name for field in dataclasses.fields(RecipeSettings)):
        if not dataclasses.is_dataclass(group := getattr(settings, key)):
            values[key] = given[key]
            continue
        values |= {f"{key}.{name}": value for name, value in given[key].items()}
        free |= {f"{key}.{field.name}" for field in dataclasses.fields(group) if field.metadata.get(ONLY_DECODES)}
    return {key: value for key, value in values.items() if key not in free}, free


def result_identity(settings: RecipeSettings, derived: dict[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(_weight_keys(settings)[0] | derived))


def refuse_changes(earlier: dict[str, Any], now: dict[str, Any]) -> None:
    """A run that did not record a key is older than the key, and trained as its default does, or with it off."""
    defaults, free = _weight_keys(RecipeSettings())
    unrecorded = {key: value or None for key, value in defaults.items() if now.get(key) and now[key] != value}
    for key, value in (unrecorded | earlier).items():
        if key not in free and not is_same_revision(value, now.get(key)):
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
    shape = ("projector_hidden_size", "stack_factor", "projector_ln_mid", "num_projector_layers")
    for key in ("text_model", "audio_model", *shape):
        setattr(settings, key, earlier.get(key) if getattr(settings, key) is None else getattr(settings, key))
    return checkpoint


def settings_text(settings: TrainSettings) -> str:
    return yaml.safe_dump(dataclasses.asdict(settings) | {"resume": False}, sort_keys=False, allow_unicode=True)
