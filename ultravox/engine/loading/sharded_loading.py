"""Loads a backbone so that each rank reads only its own slices of it.

transformers' loader is used for its knowledge of each family's stored names, and it slices for any DTensor that it
finds. Its names are private, which is one reason that pyproject.toml bounds the version.
"""

from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.modeling_utils import LoadStateDictConfig

from ultravox.engine.loading.sharding import own_rows, replace_parameters
from ultravox.model.input_errors import InputError
from ultravox.model.weights.backbones import Backbone
from ultravox.model.weights.layer_lists import quantized_linears
from ultravox.model.weights.lora_adapters import plain_name
from ultravox.model.weights.quantized_layers import is_packed, packed_layer, stored_key

_SHARDS_BYTES_FROM = "2.12"


def _take_packed_layers(
    model: Any, backbone: Backbone, stored: dict[str, Any], mesh: DeviceMesh, device: torch.device
) -> tuple[dict[str, nn.Module], dict[str, torch.Tensor]]:
    """Remove the layers that are held packed from `model` and `stored`. Returns them, and this rank's rows."""
    layers: dict[str, nn.Module] = {}
    shards = {}
    for name, linear in quantized_linears(model).items() if is_packed(backbone.quantization) else []:
        layer = packed_layer(linear, backbone.quantization or {})
        key = stored_key(name, linear, stored)
        for part, tensor in layer.read(stored, key, own_rows(linear.out_features, mesh), device).items():
            shards[f"{name}.{part}"] = tensor
            stored.pop(f"{key}.{part}", None)
        layers[name] = layer
        model.set_submodule(name, nn.Identity())
    return layers, shards


def load_shards(
    backbone: Backbone, dtype: torch.dtype, stored: dict[str, Any], mesh: DeviceMesh, device: torch.device
) -> tuple[Any, dict[str, torch.Tensor]]:
    """The backbone with real buffers and its parameters on the meta device, and this rank's slice of each."""
    if is_packed(backbone.quantization) and torch.__version__ < _SHARDS_BYTES_FROM:
        raise InputError(
            f"A quantized LLM can be sharded from torch {_SHARDS_BYTES_FROM}, and this is {torch.__version__}. "
            "Upgrade torch, or do without use_fsdp."
        )
    with torch.device("meta"):
        model = backbone.build(dtype)
    stored = backbone.lazy_weights(stored, dtype)
    backbone.read_generation_config(model)
    packed, shards = _take_packed_layers(model, backbone, stored, mesh, device)
    placements = [*[Replicate()] * (mesh.ndim - 1), Shard(0)]
    replace_parameters(model, lambda _, weight: distribute_tensor(weight.data, mesh, placements, src_data_rank=None))
    options = LoadStateDictConfig(
        pretrained_model_name_or_path=backbone.source,
        device_map={"": device},
        dtype=dtype,
        dtype_plan=model._get_dtype_plan(dtype),
        weight_mapping=get_model_conversion_mapping(model, backbone.key_mapping if backbone.source else None),
    )
    report, _ = model._load_pretrained_model(model, stored, None, options)
    backbone.check_complete(model._finalize_model_loading(model, options, report).missing_keys)
    shards |= {name: weight.detach().to_local() for name, weight in model.named_parameters(remove_duplicate=False)}
    replace_parameters(model, lambda _, weight: torch.empty(weight.shape, dtype=weight.dtype, device="meta"))
    for name, layer in packed.items():
        model.set_submodule(name, layer)
    return model.requires_grad_(False), shards


def install_shards(root: nn.Module, shards: dict[str, torch.Tensor], device: torch.device) -> None:
    """Give storage to the sharded root's meta parameters: the loaded slice, or zeros for a new adapter."""

    def stored(name: str, weight: DTensor) -> torch.Tensor:
        if not weight.is_meta:
            return weight.data
        local = shards.pop(plain_name(name), None)
        local = torch.zeros(weight.to_local().shape, device=device) if local is None else local
        layout: dict[str, Any] = {"shape": weight.shape, "stride": weight.stride()}
        return DTensor.from_local(local.to(weight.dtype), weight.device_mesh, weight.placements, **layout)

    replace_parameters(root, stored)
    shards.clear()
    # FSDP adopts replaced parameters in this call's hook, which it installs for loading into a meta model.
    root.load_state_dict({}, strict=False)
