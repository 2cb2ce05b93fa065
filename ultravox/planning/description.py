"""Describes a run before it starts, and explains one that ran out of memory."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator

import numpy as np
import torch

from ultravox.data.augment.augmentation import read_augmentations
from ultravox.data.catalog import resolve_entry
from ultravox.data.opening import local_files, split_names
from ultravox.engine.kernels.compile_policy import Work, why_not_compiled
from ultravox.model.input_errors import InputError
from ultravox.model.network.config import UltravoxConfig
from ultravox.model.weights.model_files import portable_id
from ultravox.model.weights.wandb_artifacts import local_source
from ultravox.planning.advice import Plan
from ultravox.planning.sampled_rows import sample_rows, stated_rows
from ultravox.planning.workload import Workload
from ultravox.runtime.hardware import choose_device, choose_dtype
from ultravox.runtime.ranks import Ranks
from ultravox.training.setup.footprint import OVERHEAD, Footprint, Layout
from ultravox.training.setup.model_setup import set_up_model
from ultravox.training.setup.model_sizes import count
from ultravox.training.setup.settings import TrainSettings

# A run that failed where the estimate said it fits needs at least this much less than the estimate.
_SHARE_AFTER_FAILURE = 0.75


def _plan(settings: TrainSettings, elsewhere: bool, device: str, ranks: tuple[int, int], room: float) -> Plan:
    """`ranks` is those of the run, and those of one machine. A GPU that is `elsewhere` is taken to run bfloat16."""
    start = settings.model_load_dir and UltravoxConfig.read(local_source(portable_id(settings.model_load_dir)))
    needs_float32 = bool(start and start.needs_float32)
    if elsewhere and settings.data_type == "auto":
        settings.data_type = "float32" if needs_float32 else "bfloat16"
    dtype = choose_dtype(settings.data_type, device, needs_float32)
    settings.data_type = str(dtype).removeprefix("torch.")
    setup = set_up_model(settings, dtype)
    workload = Workload(sample_rows(settings, setup), footprint := Footprint(settings, setup))
    layout = Layout.of(settings, footprint.model, device, *ranks)
    usual, steps = workload.steps(layout, settings.batch_size).usual, workload.step_count(ranks[0]) or 0
    sizes = [size for passes in usual for size in passes]
    work = Work(*(2 * steps * total / len(usual) for total in (sum(size.tokens for size in sizes), len(sizes))))
    compiled = not why_not_compiled(settings.torch_compile, setup.config, work, torch.device(device))
    return Plan(workload, dataclasses.replace(layout, compiled=compiled), room)


def _device_bytes(device: str, machine_processes: int) -> float:
    if device == "cuda":
        return torch.cuda.get_device_properties().total_memory
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / machine_processes


def _data_lines(settings: TrainSettings) -> list[str]:
    lines = []
    for use, choices in (
        ("train", settings.train_sets),
        ("validation", settings.val_sets),
        ("test", settings.eval_sets),
    ):
        for choice in choices:
            entry = resolve_entry(choice.name, settings.data_sets)
            place = "local"
            if local_files(entry) is None:
                splits, stated = split_names(entry, use), stated_rows(entry, use)
                rows = f", {stated:,} rows" if stated else ""
                place = f"streamed from {entry.path}, {entry.subset or 'default'}, {' + '.join(splits)}{rows}"
            weight = f", weight {choice.weight:g}, {settings.loss_of(choice)}" if use == "train" else ""
            lines.append(f"  {use:12}{choice.name} ({place}{weight})")
    return ["Data", *lines] if lines else []


def _row_lines(plan: Plan) -> list[str]:
    sample = plan.workload.sample
    tokens, seconds = np.array([(len(one.student.ids), one.audio_seconds) for one in sample.examples]).T
    mean = f"{tokens @ sample.chances:,.0f} tokens and {seconds @ sample.chances:.1f} s of audio on average"
    return [
        f"Rows: {mean}, and up to {tokens.max():,.0f} tokens and {seconds.max():.1f} s",
        *(f"  {note}" for note in sample.notes),
    ]


def _memory_lines(plan: Plan, device: str) -> list[str]:
    settings, layout, parts = plan.settings, plan.layout, plan.memory(plan.layout)
    quantization, overhead = layout.quantization, parts.pop(OVERHEAD)
    precision = settings.data_type + (" with {mode} in {bits} bits".format(**quantization) if quantization else "")
    parts |= {"tensors": sum(parts.values()), OVERHEAD: overhead, "total": sum(parts.values()) + overhead}
    return [
        f"Memory per device: {layout.processes} x {device}, {precision}, sharded over {layout.shard_size}, "
        f"{'' if layout.compiled else 'not '}compiled, passes of up to {plan.steps(layout).largest.tokens:,} tokens",
        *(f"  {name:14}{size / 1e9:8.2f} GB" for name, size in parts.items() if size),
    ]


def _time_lines(plan: Plan) -> list[str]:
    time, steps = plan.time(), plan.workload.step_count(plan.layout.processes)
    parts = {"products": time.products, "other kernels": time.other_kernels}
    parts |= {"gathering": time.gathering} if time.gathering else {}
    run = f"{steps:,} steps, modelled at {steps * time.total / 3600:,.2f} hours" if steps else "its rows are not known"
    return [
        f"Time of a step, modelled and not measured: on {plan.rates.name}, with nothing cached",
        *(f"  {name:14}{seconds:8.3f} s" for name, seconds in (parts | {"step": time.total}).items()),
        f"The run: {run}. That leaves out loading, the warm start, validation and scoring.",
    ]


def describe_run(settings: TrainSettings, processes: int, device_memory_gb: float | None) -> str:
    """Given `device_memory_gb` and no device, the plan is for a GPU that runs bfloat16, whatever this machine has."""
    read_augmentations(settings.train_augmentations, "train_augmentations")
    read_augmentations(settings.eval_augmentations, "eval_augmentations")
    elsewhere = device_memory_gb is not None and settings.device in ("auto", "cuda")
    device, data_lines = "cuda" if elsewhere else choose_device(settings.device), _data_lines(settings)
    room = _device_bytes(device, processes) if device_memory_gb is None else device_memory_gb * 1e9
    plan = _plan(settings, elsewhere, device, (processes, processes), room)
    model, teacher, fits = plan.footprint.model, plan.footprint.teacher, plan.total(plan.layout) <= room
    modules = {"encoder": model.audio_tower, "projector": model.multi_modal_projector, "LLM": model.language_model}
    modules |= {"teacher": teacher} if teacher else {}
    saved, checkpoint = plan.footprint.checkpoint_bytes()
    lines = [
        *data_lines,
        *_row_lines(plan),
        f"{'Parameters':14}{'all':>16}{'trained':>16}",
        *(f"  {name:12}{count(part):16,}{count(part, trained=True):16,}" for name, part in modules.items()),
        *_memory_lines(plan, device),
        *_time_lines(plan),
        f"On disk: {saved / 1e9:.3f} GB for the model, {checkpoint / 1e9:.3f} GB for each checkpoint",
        f"It {'fits' if fits else 'does not fit'} in {room / 1e9:.1f} GB.",
        plan.batch_advice() if fits else plan.memory_advice(room),
    ]
    return "\n".join(lines)


@contextlib.contextmanager
def explained_memory_errors(settings: TrainSettings, ranks: Ranks) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not isinstance(error, torch.OutOfMemoryError | MemoryError) and "allocate memory" not in str(error):
            raise
        device = ranks.device.type
        plan = _plan(
            settings, False, device, (ranks.size, ranks.local_size), room := _device_bytes(device, ranks.local_size)
        )
        estimate = plan.total(plan.layout)
        advice = plan.memory_advice(room if estimate > room else _SHARE_AFTER_FAILURE * estimate)
        raise InputError(f"Out of memory on {device}; the run needs about {estimate / 1e9:.1f} GB. {advice}") from error
