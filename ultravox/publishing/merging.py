"""Loads models as plain weights: adapters merged, packed layers unpacked, and several models averaged."""

from typing import Any

import torch
from torch import nn

from ultravox.model.input_errors import InputError
from ultravox.model.network.composite import UltravoxModel
from ultravox.model.network.config import NETWORK_KEYS, UltravoxConfig
from ultravox.model.weights.backbones import open_checkpoint
from ultravox.model.weights.lora_adapters import is_adapter, plain_name
from ultravox.model.weights.quantized_layers import PackedLinear
from ultravox.model.weights.rounded_layers import RoundedLinear
from ultravox.model.weights.wandb_artifacts import local_source


def check_averaging(sources: list[str], configs: list[UltravoxConfig]) -> None:
    first, *others = (config.to_dict() for config in configs)
    for source, other in zip(sources[1:], others, strict=True):
        for key in NETWORK_KEYS:
            if first.get(key) != other.get(key):
                raise InputError(f"{sources[0]} and {source} cannot be averaged, as they differ in {key}.")


def load_as_stored(source: str) -> UltravoxModel:
    """Backbones in the dtype that they trained in, and trained tensors as precise as they were saved."""
    model = UltravoxModel.from_pretrained(source)
    model.compute_dtype, tensors = model.dtype, model.tensors_by_plain_name()
    for name, stored in model.claim_checkpoint(open_checkpoint(local_source(source))).items():
        tensors[name].data = stored[...].clone()
    return model.requires_grad_(False)


def _layers(model: UltravoxModel, wanted: Any) -> list[tuple[str, Any]]:
    return [(name, layer) for name, layer in model.named_modules() if wanted(layer)]


def _unpacked(layer: PackedLinear, dtype: torch.dtype) -> nn.Linear:
    plain = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
    plain.weight = nn.Parameter(layer.unpack(layer.weight, layer.scales, dtype).contiguous(), requires_grad=False)
    plain.bias = layer.bias
    return plain


def merge(model: UltravoxModel, used_in: torch.dtype) -> float:
    """A QAT run's weights are left unrounded. Merged weights are float32, which rounds no small update away.

    Returns the share of the adapters' change, by norm, that is lost where those weights are then held as `used_in`.
    """
    changed = lost = 0.0
    for name, layer in _layers(model, lambda layer: isinstance(layer, PackedLinear)):
        model.set_submodule(name, _unpacked(layer, model.dtype))
    uses = [weight.data_ptr() for _, weight in model.named_parameters(remove_duplicate=False)]
    for name, layer in _layers(model, lambda layer: hasattr(layer, "base_layer")):
        weight = layer.base_layer.weight
        if uses.count(weight.data_ptr()) > 1:
            raise InputError(f"The adapter on {name} cannot be merged, as its weight is tied. Hand on the run folder.")
        if isinstance(layer, RoundedLinear):
            weight.data = layer.merged_weight(layer.factors)
        else:
            before, weight.data = weight.data, weight.data.to(torch.float32, copy=True)
            layer.merge()
            changed += (weight.data - before).square().sum().item()
            lost += (weight.data - weight.data.to(used_in)).square().sum().item()
        model.set_submodule(name, layer.base_layer)
        model.brought_names.add(plain_name(f"{name}.weight"))
    model.brought_names = {name for name in model.brought_names if not is_adapter(name)}
    model.config.audio_model_lora_config = model.config.text_model_lora_config = None
    model.config.text_model_quantization = None
    return min((lost / changed) ** 0.5, 1.0) if changed else 0.0


def load_merged(sources: list[str], used_in: torch.dtype) -> tuple[UltravoxModel, float]:
    """Adapters are merged before the mean is taken, since a mean of products is not the product of the means.

    The figure is the largest of `merge`'s.
    """
    model = load_as_stored(sources[0])
    rounded_away = merge(model, used_in)
    for count, source in enumerate(sources[1:], start=2):
        other = load_as_stored(source)
        rounded_away = max(rounded_away, merge(other, used_in))
        model.brought_names |= other.brought_names
        theirs = other.tensors_by_plain_name()
        for name, weight in model.named_parameters():
            if not torch.equal(weight, theirs[name]):
                weight.data = weight.data.float().lerp(theirs[name].float(), 1 / count)
    return model, rounded_away
