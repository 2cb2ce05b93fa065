"""What hints need beside the model's own weights, for the commands that plan a run or export a model."""

from typing import Any

import torch
import transformers
from torch import nn

from ultravox.model.input_errors import InputError
from ultravox.model.listening.hint_rescorer import rescorer_backbone
from ultravox.model.network.config import UltravoxConfig
from ultravox.model.network.encoders import WHISPER


def side_modules(model: Any) -> list[nn.Module]:
    """Without weights: Whisper's decoder, any rescorer, and Whisper's encoder if ours is changed."""
    if not (hints := model.config.hint_config):
        return []
    if model.config.audio_config.model_type != WHISPER:
        return [] if model.keeps_whispers_encoder else [model.audio_tower]
    with torch.device("meta"):
        whisper = transformers.WhisperModel(model.config.audio_config)
        rescorers = [rescorer_backbone(hints).build(torch.float32)] if hints.rescorer else []
    return [whisper.decoder if model.keeps_whispers_encoder else whisper, *rescorers]


def check_runtime(config: UltravoxConfig, runtime: str, remedy: str) -> None:
    if config.hint_config:
        raise InputError(f"{runtime} cannot make the hints that this model reads. {remedy}")
