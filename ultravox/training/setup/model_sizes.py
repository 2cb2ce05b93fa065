"""Counts a model's parameters from its config, with no weights loaded."""

from typing import Any

import torch

from ultravox.model.network.composite import UltravoxModel
from ultravox.model.network.config import UltravoxConfig
from ultravox.model.weights.backbones import backbones_of


def empty_model(config: UltravoxConfig) -> UltravoxModel:
    dtype: Any = config.dtype
    with torch.device("meta"):
        return UltravoxModel(config, *(backbone.build(dtype) for backbone in backbones_of(config)))


def count(*modules: torch.nn.Module, trained: bool | None = None) -> int:
    weights = {id(weight): weight for module in modules for weight in module.parameters()}
    return sum(weight.numel() for weight in weights.values() if trained in (None, weight.requires_grad))
