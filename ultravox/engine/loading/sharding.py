"""Applies FSDP2 to a runner from outside."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor

from ultravox.engine.forward.runner import ModelRunner
from ultravox.model.input_errors import InputError
from ultravox.model.weights.layer_lists import repeated_layers
from ultravox.runtime.ranks import TIMEOUT, Ranks

log = logging.getLogger(__name__)


def build_mesh(ranks: Ranks, shard_size: int | None) -> DeviceMesh:
    """Shard inside a machine and replicate across machines, unless each machine has only one rank."""
    shard_size = shard_size or (ranks.local_size if ranks.local_size > 1 else ranks.size)
    if ranks.size % shard_size:
        raise InputError(f"fsdp_shard_size {shard_size} does not divide the {ranks.size} processes.")
    log.info("FSDP: %d replica(s), each sharded over %d rank(s).", ranks.size // shard_size, shard_size)
    # The groups are made here, as torch's own would not get the run's timeout.
    grid = torch.arange(ranks.size).view(-1, shard_size)
    shards, replicas = (dist.new_subgroups_by_enumeration(lines.tolist(), TIMEOUT)[0] for lines in (grid, grid.T))
    if shard_size == ranks.size:
        return DeviceMesh.from_group(shards, ranks.device.type, mesh_dim_names=("shard",))
    return DeviceMesh.from_group([replicas, shards], ranks.device.type, grid, mesh_dim_names=("replicate", "shard"))


def layers_to_wrap(root: ModelRunner) -> list[nn.Module]:
    tower = root.model.audio_tower
    # An encoder that runs once per chunk runs unequally often on the ranks, so it is gathered once, with the root.
    layers = [] if root.packer.encoder.runs_chunks_alone else repeated_layers(getattr(tower, "encoder", tower))
    for llm in root.llms:
        if not (found := repeated_layers(llm.get_decoder())):
            raise InputError(f"Cannot shard {type(llm).__name__}: it has no list of layers. Use backend ddp.")
        layers += found
    return layers


def shard(root: ModelRunner, mesh: DeviceMesh) -> None:
    # Gathering fp32 weights and casting them afterwards would leave every cast copy alive until the backward pass.
    policy = MixedPrecisionPolicy(root.model.dtype, torch.float32, cast_forward_inputs=False)
    root.sharded_layers = layers_to_wrap(root)
    for layer in root.sharded_layers:
        trains = any(weight.requires_grad for weight in layer.parameters())
        fully_shard(layer, mesh=mesh, mp_policy=policy if trains else MixedPrecisionPolicy())
    # Embeddings and the head, which may be tied, stay in the root.
    fully_shard(root, mesh=mesh)
    register_fsdp_forward_method(root, "gathered")


def keep_gathered(root: Any, layers: Sequence[Any], for_another_pass: bool) -> None:
    """Of the sharded root's layers, these stay gathered for the backward pass. They and the root may stay after it."""
    for layer in root.sharded_layers:
        layer.set_reshard_after_forward(layer not in layers, recurse=False)
        layer.set_reshard_after_backward(not (for_another_pass and layer in layers), recurse=False)
    root.set_reshard_after_backward(not for_another_pass, recurse=False)


def held_share(root: nn.Module) -> float:
    """How much of the sharded root's weights this rank stores."""
    weights: list[Any] = list(root.parameters())
    return sum(weight.to_local().numel() for weight in weights) / sum(weight.numel() for weight in weights)


def release_gathered(root: nn.Module) -> None:
    """After a forward with no backward the root stays gathered, and its parameters are not the trained ones."""
    for module in root.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def own_rows(rows: int, mesh: DeviceMesh) -> slice:
    """The rows of a sharded weight that this rank holds."""
    each, place = -(-rows // mesh.shape[-1]), mesh.get_local_rank("shard")
    return slice(min(each * place, rows), min(each * (place + 1), rows))


@torch.no_grad()
def assign(weight: torch.Tensor, value: Any) -> None:
    """Copy a whole tensor, or a lazy one, into a weight. A sharded weight reads only its own rows."""
    if not isinstance(weight, DTensor):
        weight.copy_(value[...])
    elif weight.to_local().numel():
        weight.to_local().copy_(value[own_rows(len(weight), weight.device_mesh)])


def whole(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def replace_parameters(model: nn.Module, replace: Callable[[str, Any], torch.Tensor]) -> None:
    """Tied parameters stay tied."""
    replaced: dict[int, tuple[nn.Parameter, nn.Parameter]] = {}
    for name, weight in list(model.named_parameters(remove_duplicate=False)):
        if id(weight) not in replaced:
            replaced[id(weight)] = weight, nn.Parameter(replace(name, weight), weight.requires_grad)
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, replaced[id(weight)][1])
