"""What a resumed run must share with the run that it continues."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import yaml

from ultravox.cli.yaml_files import read_yaml
from ultravox.model.input_errors import InputError
from ultravox.model.weights.wandb_artifacts import local_source
from ultravox.training.checkpoints import sealing
from ultravox.training.checkpoints.run_folder import SETTINGS_FILE
from ultravox.training.setup.settings import TrainSettings

# The keys that change the trained weights. The batch and the run's length are compared once they are worked out.
RESULT_KEYS = (
    *("text_model", "audio_model", "model_load_dir", "data_type", "projector_hidden_size", "stack_factor"),
    *("projector_ln_mid", "audio_latency_block_size", "chat_template", "chat_template_kwargs"),
    *("text_model_lora_config", "audio_model_lora_config", "loss_config", "loss_mask_type", "max_response_tokens"),
    *("augmentation_variants", "text_only_share", "train_dataset_args", "train_augmentations"),
    *("max_dropped_frames", "seed", "optimizer", "lr", "lr_scheduler", "lr_scheduler_kwargs", "lr_warmup_steps"),
    *("weight_decay", "max_grad_norm", "pad_audio_to_30s", "quantization_config", "alignment_config"),
    *("frame_dropout", "num_projector_layers", "hint_config", "hot_words_config"),
)


def result_identity(settings: TrainSettings, derived: dict[str, Any]) -> dict[str, Any]:
    values = dataclasses.asdict(settings)
    identity: dict[str, Any] = {}
    for key in RESULT_KEYS:
        if dataclasses.is_dataclass(getattr(settings, key)):
            identity |= {f"{key}.{name}": value for name, value in values[key].items()}
        else:
            identity[key] = values[key]
    return json.loads(json.dumps(identity | derived))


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
