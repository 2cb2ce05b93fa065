"""A scenario on real backbones and data, given by the keys of `train`."""

import copy
import dataclasses
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.distributed.device_mesh import DeviceMesh

from ultravox.benchmark.baseline import BaselineRoot, time_baseline
from ultravox.benchmark.dispatch_counts import counted_step
from ultravox.benchmark.timeline import Timeline, figures, operations_per_row
from ultravox.cli.layered_settings import over_files
from ultravox.cli.typed_values import convert
from ultravox.engine.forward.runner import audio_packer
from ultravox.engine.loading.sharding import build_mesh, shard
from ultravox.model.input_errors import InputError
from ultravox.model.listening.needs import check_runtime
from ultravox.model.network.composite import UltravoxModel
from ultravox.model.weights.backbones import backbones_of
from ultravox.model.weights.quantized_layers import NF4, QAT
from ultravox.runs.history import METRICS_FILE
from ultravox.runtime.ranks import Ranks
from ultravox.training.batching.batches import Collator
from ultravox.training.run import train
from ultravox.training.setup.assembly import assemble, set_starting_values
from ultravox.training.setup.model_setup import ModelSetup
from ultravox.training.setup.model_sizes import empty_model
from ultravox.training.setup.original_keys import in_our_keys
from ultravox.training.setup.preparation import Preparation, join, prepare
from ultravox.training.setup.settings import TrainSettings
from ultravox.training.setup.trainable import mark_trainable

_STOCK_GROUP_SIZE = 64


def _time_fast(settings: TrainSettings, ranks: Ranks) -> tuple[Timeline, bool]:
    """A real run from an empty cache, and whether it used the cache."""
    with tempfile.TemporaryDirectory() as own_scratch:
        scratch = Path(ranks.from_first(own_scratch))
        settings.output_dir, settings.cache_dir = str(scratch / "run"), str(scratch / "cache")
        settings.logging_steps, settings.save_steps = 1, 0
        train(settings, ranks)
        lines = [json.loads(line) for line in (scratch / "run" / METRICS_FILE).read_text().splitlines()]
        cached = any(scratch.glob("cache/frozen/*/*"))
        ranks.wait()
    return Timeline([line for line in lines if "loss" in line]), cached


def _stock_qlora_root(
    settings: TrainSettings, setup: ModelSetup, device: torch.device, mesh: DeviceMesh | None
) -> BaselineRoot:
    """Hugging Face's FSDP-QLoRA recipe: transformers loads the LLM in bitsandbytes, and peft adapts it.

    Scales are not quantized a second time, and new weights start as ours do, so that the losses can be compared.
    """
    if setup.load_dir or setup.teacher or settings.quantization_config.group_size != _STOCK_GROUP_SIZE:
        raise InputError("The QLoRA baseline takes no model_load_dir, teacher_model or group_size.")
    config = copy.deepcopy(setup.config)
    config.text_model_quantization = None
    dtype: Any = config.dtype
    four_bits = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype, bnb_4bit_quant_storage=dtype
    )
    audio, text = backbones_of(config)
    options: dict[str, Any] = {"device_map": {"": device}}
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


def _time_plain(settings: TrainSettings, prepared: Preparation, ranks: Ranks) -> Timeline:
    mix = prepared.mix
    if mix is None or settings.grad_accum_steps > 1 or len({data_set.loss_function for data_set in mix.sets}) > 1:
        raise InputError("The baseline trains with one loss and no accumulation.")
    sharded = settings.backend == "fsdp" and ranks.size > 1
    mesh = build_mesh(ranks, settings.fsdp_shard_size) if sharded else None
    if (mode := settings.quantization_config.mode) == QAT:
        raise InputError("bench has no baseline for qat. Use path: fast.")
    check_runtime(prepared.setup.config, "bench's baseline", "Use path: fast.")
    root: Any = (
        _stock_qlora_root(settings, prepared.setup, ranks.device, mesh)
        if mode == NF4
        else assemble(settings, prepared.setup, ranks.device, mesh, BaselineRoot)[0]
    )
    if settings.torch_compile:
        root.compile_layers()
    if ranks.size > 1 and not sharded:
        root = torch.nn.parallel.DistributedDataParallel(root)
    unpacked = audio_packer(prepared.setup.config, ranks.device, packed=False)
    maker = dataclasses.replace(prepared.maker, collator=Collator(False, unpacked))
    batches = (
        [maker.example(row) for row in mix.rows(step)[ranks.rank :: ranks.size]]
        for step in range(prepared.schedule.steps)
        if len(mix.draws(step)) >= ranks.size
    )
    return time_baseline(root, batches, ranks, settings.lr, settings.loss_config.eot_loss_weight)


def run_recorded(keys: dict[str, Any], fast: bool) -> dict[str, Any]:
    settings = convert(in_our_keys(over_files(keys)), TrainSettings)
    settings.val_sets, settings.eval_sets = [], []
    settings.check()
    if settings.warms_up:
        raise InputError("bench times normal steps. Set alignment_config.steps to 0.")
    settings.torch_compile = settings.torch_compile if fast else bool(settings.torch_compile)
    ranks = join(settings)
    prepared = prepare(settings, ranks)
    with counted_step(prepared.schedule.steps) as counts:
        timeline, cached = _time_fast(settings, ranks) if fast else (_time_plain(settings, prepared, ranks), False)
    model, mix = empty_model(prepared.setup.config), prepared.mix
    assert mix is not None
    mark_trainable(model, settings)
    examples = [[prepared.maker.example(row) for row in mix.rows(step)] for step in range(min(8, mix.steps_per_epoch))]
    operations = sum(operations_per_row(model, batch, cached) for batch in examples) / len(examples)
    return figures(timeline, mix.steps_per_epoch, operations, model.dtype, ranks) | counts
