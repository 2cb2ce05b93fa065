"""Marks the weights that train, and gives new ones their first values."""

import collections
import logging
import re
import zlib
from typing import Any

import torch

from ultravox.model.input_errors import InputError
from ultravox.model.network.composite import UltravoxModel
from ultravox.model.weights.lora_adapters import is_adapter, plain_name
from ultravox.training.setup.recipe_settings import LoraSettings
from ultravox.training.setup.settings import TrainSettings

log = logging.getLogger(__name__)


def _check_adapters(backbone: Any, key: str) -> None:
    uses = collections.Counter(id(weight) for _, weight in backbone.named_parameters(remove_duplicate=False))
    adapted = {name: layer for name, layer in backbone.named_modules() if hasattr(layer, "lora_A")}
    for name, layer in adapted.items():
        if uses[id(layer.base_layer.weight)] > 1:
            log.warning(
                "%s: the adapter on %s cannot be merged, as this model's head is tied to its embeddings. It trains, "
                "and the run folder loads, but `export` will refuse it. Remove it from target_modules to export.",
                *(key, name),
            )
    if backbone.config.model_type == "wavlm" and any(name.endswith("_proj") for name in adapted):
        raise InputError(f"{key}: adapters on WavLM's attention would have no effect. Adapt its feed-forward layers.")


def _choose(backbone: torch.nn.Module, wanted: LoraSettings, key: str) -> None:
    weights = [(plain_name(name), weight) for name, weight in backbone.named_parameters(remove_duplicate=False)]
    for name, weight in weights:
        weight.requires_grad_(bool(wanted.r) and is_adapter("." + name))
    if wanted.r:
        _check_adapters(backbone, key)
    for pattern in wanted.unfreeze_layers:
        try:
            # From the start of any part of the name; and layers.1 does not mean layers.10.
            expression = re.compile(rf"(?:^|\.)(?:{pattern})(?!\d)")
        except re.error as error:
            raise InputError(f"{key}.unfreeze_layers: '{pattern}' is not a regular expression ({error}).") from error
        matched = [weight for name, weight in weights if expression.search(name) and not is_adapter("." + name)]
        if not matched:
            example = weights[len(weights) // 2][0]
            raise InputError(f"{key}.unfreeze_layers: '{pattern}' matches no weight. Names look like {example}.")
        for weight in matched:
            weight.requires_grad_(True)


def mark_trainable(model: UltravoxModel, settings: TrainSettings) -> None:
    """Trained weights become fp32, since a 16-bit weight rounds small updates away. Frozen ones keep their dtype."""
    model.compute_dtype = model.dtype
    if hasattr(model.audio_tower, "feature_extractor"):
        # Otherwise wav2vec2 makes the waveform require a gradient.
        model.audio_tower.feature_extractor._freeze_parameters()
    _choose(model.audio_tower, settings.audio_model_lora_config, "audio_model_lora_config")
    _choose(model.language_model, settings.text_model_lora_config, "text_model_lora_config")
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data = weight.data.float()


def first_value(name: str, shape: torch.Size, seed: int, norm_init: float) -> torch.Tensor:
    """A new projector or adapter weight. It depends on the seed and the name alone, so every backend starts alike."""
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    if ".lora_B." in name or ".lora_embedding_A." in name or name.endswith(".bias"):
        return torch.zeros(shape)
    if len(shape) == 1:
        return torch.full(shape, 1.0 if "layer_norm" in name else norm_init)
    bound = shape[1:].numel() ** -0.5
    return torch.empty(shape).uniform_(-bound, bound, generator=generator)
