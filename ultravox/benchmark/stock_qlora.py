"""Hugging Face's FSDP-QLoRA recipe as a baseline: transformers loads the LLM in bitsandbytes, and peft adapts it."""

import copy
from typing import Any

import torch
import transformers
from torch.distributed.device_mesh import DeviceMesh

from ultravox.benchmark.baseline import BaselineRoot
from ultravox.engine.loading.sharding import shard
from ultravox.model.input_errors import InputError
from ultravox.model.network.composite import UltravoxModel
from ultravox.model.weights.backbones import backbones_of
from ultravox.training.setup.assembly import set_starting_values
from ultravox.training.setup.model_setup import ModelSetup
from ultravox.training.setup.settings import TrainSettings
from ultravox.training.setup.trainable import mark_trainable

_STOCK_GROUP_SIZE = 64


def stock_qlora_root(
    settings: TrainSettings, setup: ModelSetup, device: torch.device, mesh: DeviceMesh | None
) -> BaselineRoot:
    """Scales are not quantized a second time, and new weights start as ours do, so that the losses can be compared."""
    if setup.load_dir or setup.teacher or settings.quantization_config.group_size != _STOCK_GROUP_SIZE:
        raise InputError("The QLoRA baseline takes no model_load_dir, teacher_model or group_size.")
    config = copy.deepcopy(setup.config)
    config.text_model_quantization = None
    dtype: Any = config.dtype
    four_bits = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype, bnb_4bit_quant_storage=dtype
    )
    audio, text = backbones_of(config)
    options: dict[str, Any] = {"device_map": {"": device}, "use_kernels": False}
    llm = text.load(dtype, quantization_config=four_bits, **options)
    model = UltravoxModel(config, audio.load(dtype, **options), llm)
    model.multi_modal_projector.to(device)
    mark_trainable(model, settings)
    root = BaselineRoot(model, temperature=settings.loss_config.kl_temperature)
    if settings.gradient_checkpointing:
        root.recompute_layers()
    if mesh is not None:
        shard(root, mesh)
    set_starting_values(root, {}, settings.seed)
    return root
