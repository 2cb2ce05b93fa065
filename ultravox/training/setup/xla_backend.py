"""FSDPv2 on XLA: one process marks how weights and rows are split, and the compiler adds the collectives."""

import logging
from typing import Any

import numpy as np
import torch

from ultravox.engine.forward.llm_families import FAMILIES, is_dense
from ultravox.engine.loading.sharding import layers_to_wrap, replace_parameters
from ultravox.model.input_errors import InputError, require
from ultravox.model.network.config import UltravoxConfig
from ultravox.model.network.encoders import WHISPER
from ultravox.runtime.ranks import Ranks
from ultravox.training.objectives.xla_root import XlaRoot
from ultravox.training.setup.settings import TrainSettings

log = logging.getLogger(__name__)


def _xla(module: str = "") -> Any:
    return require(f"torch_xla{module}", "backend xla", "torch==2.9.0 torch_xla==2.9.0")


def join_xla() -> Ranks:
    _xla(".runtime").use_spmd()
    return Ranks(_xla().device())


def check_for_xla(settings: TrainSettings, config: UltravoxConfig) -> None:
    if config.audio_config.model_type != WHISPER:
        raise InputError("backend xla needs a Whisper encoder: padding to fixed shapes changes another's output.")
    if not is_dense(config.text_config):
        dense = ", ".join(name for name, family in FAMILIES.items() if family.dense)
        raise InputError(f"backend xla cannot lay out this '{config.text_config.model_type}' LLM. It takes: {dense}.")
    refused = {
        "eval_sets": settings.do_eval and settings.eval_sets,
        "gradient_checkpointing": settings.gradient_checkpointing,
        "teacher_model": settings.loss_config.teacher_model,
        "teacher_hears_audio": settings.loss_config.teacher_hears_audio,
        "alignment_config": settings.warms_up,
        "hint_config": config.hint_config,
        "num_projector_layers": config.num_projector_layers,
        "frame_dropout": settings.frame_dropout,
        "torch_compile": settings.torch_compile,
        "max_batch_tokens": settings.max_batch_tokens,
        "fsdp_shard_size": settings.fsdp_shard_size,
        "data_type float16": settings.data_type == "float16",
    }
    for key in filter(refused.get, refused):
        raise InputError(f"backend xla does not support {key}. Remove it, or set it to null; see docs/scaling.md.")


def shard_on_xla(root: Any, device: torch.device, batch_size: int) -> None:
    """Done with SPMD's own marks, as the FSDPv2 wrapper class would put itself into every weight's name."""
    assert isinstance(root, XlaRoot)
    spmd, devices = _xla(".distributed.spmd"), _xla(".runtime").global_runtime_device_count()
    mesh = spmd.Mesh(np.arange(devices), (devices,), ("fsdp",))

    def split(tensor: torch.Tensor) -> torch.Tensor:
        spmd.mark_sharding(tensor, mesh, ("fsdp", *[None] * (tensor.ndim - 1)))
        return tensor

    def split_output(_layer: Any, _inputs: Any, output: torch.Tensor) -> None:
        split(output)

    # Not `root.to`, which would untie tied weights.
    replace_parameters(root, lambda _, weight: weight.detach().to(device))
    for weight in root.parameters():
        split(weight)
    for module in root.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, buffer.to(device))
    layers = layers_to_wrap(root)
    for layer in layers:
        layer.register_forward_hook(split_output)
        # Keeps the compiler from holding every gathered layer until the backward pass ends.
        spmd.xla_sharding.apply_backward_optimization_barrier(layer)
    root.place_rows, root.rows = lambda tensor: split(tensor.to(device)), -(-batch_size // devices) * devices
    classes = ", ".join(sorted({type(layer).__name__ for layer in layers}))
    log.info("FSDPv2 over %d XLA devices, by %s.", devices, classes)
