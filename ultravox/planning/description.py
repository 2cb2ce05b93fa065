"""Describes a run before it starts, and explains one that ran out of memory."""

import contextlib
from collections.abc import Iterator

import torch

from ultravox.data.augment.augmentation import read_augmentations
from ultravox.data.catalog import resolve_entry
from ultravox.data.opening import local_files, split_names
from ultravox.model.input_errors import InputError
from ultravox.planning.memory_plan import MemoryPlan, current_layout, device_bytes, row_shape
from ultravox.runtime.hardware import choose_device, choose_dtype
from ultravox.runtime.ranks import Ranks
from ultravox.training.setup.assembly import teacher_backbone
from ultravox.training.setup.model_setup import set_up_model
from ultravox.training.setup.model_sizes import count, empty_model
from ultravox.training.setup.settings import TrainSettings
from ultravox.training.setup.trainable import mark_trainable

# A run that failed where the estimate said it fits needs at least this much less than the estimate.
_SHARE_AFTER_FAILURE = 0.75


def _memory_plan(settings: TrainSettings, dtype: torch.dtype) -> MemoryPlan:
    settings.data_type = str(dtype).removeprefix("torch.")
    setup = set_up_model(settings, dtype)
    model, teacher = empty_model(setup.config), teacher_backbone(settings, setup)
    mark_trainable(model, settings)
    with torch.device("meta"):
        teacher_llm = teacher and teacher.build(dtype)
    return MemoryPlan(settings, model, teacher_llm, row_shape(settings))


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
                splits = split_names(entry, use)
                stated = [split.num_samples for split in entry.splits or [] if split.name in splits]
                rows = f", {sum(filter(None, stated)):,} rows" if stated and all(stated) else ""
                place = f"streamed from {entry.path}, {entry.subset or 'default'}, {' + '.join(splits)}{rows}"
            weight = f", weight {choice.weight:g}, {settings.loss_of(choice)}" if use == "train" else ""
            lines.append(f"  {use:12}{choice.name} ({place}{weight})")
    return ["Data", *lines] if lines else []


def describe_run(settings: TrainSettings, processes: int, device_memory_gb: float | None) -> str:
    """Given `device_memory_gb` and no device, the plan is for a GPU that runs bfloat16, whatever this machine has."""
    read_augmentations(settings.train_augmentations, "train_augmentations")
    read_augmentations(settings.eval_augmentations, "eval_augmentations")
    elsewhere = device_memory_gb is not None and settings.device in ("auto", "cuda")
    device = "cuda" if elsewhere else choose_device(settings.device)
    data_type = "bfloat16" if elsewhere and settings.data_type == "auto" else settings.data_type
    data_lines = _data_lines(settings)
    plan = _memory_plan(settings, choose_dtype(data_type, device))
    layout = current_layout(plan, device, processes, processes)
    budget = device_bytes(device, processes) if device_memory_gb is None else device_memory_gb * 1e9
    model, shape, total = plan.model, plan.shape, plan.total(layout)
    modules = {"encoder": model.audio_tower, "projector": model.multi_modal_projector, "LLM": model.language_model}
    modules |= {"teacher": plan.teacher} if plan.teacher else {}
    quantization = model.config.text_model_quantization
    precision = settings.data_type + (" with {mode} in {bits} bits".format(**quantization) if quantization else "")
    saved, checkpoint = plan.checkpoint_bytes()
    source = "as in a sample of the data" if shape.measured else "assumed"
    lines = [
        *data_lines,
        f"{'Parameters':14}{'all':>16}{'trained':>16}",
        *(f"  {name:12}{count(part):16,}{count(part, trained=True):16,}" for name, part in modules.items()),
        f"Memory per device: {processes} x {device}, {precision}, sharded over {layout.shard_size}, "
        f"{settings.batch_size} clips of {shape.seconds:.1f} s ({source})",
        *(f"  {name:12}{size / 1e9:10.2f} GB" for name, size in (plan.parts(layout) | {"total": total}).items()),
        f"On disk: {saved / 1e9:.3f} GB for the model, {checkpoint / 1e9:.3f} GB for each checkpoint",
        f"It {'fits' if total <= budget else 'does not fit'} in {budget / 1e9:.1f} GB.",
    ]
    return "\n".join(lines if total <= budget else [*lines, plan.advice(layout, budget)])


@contextlib.contextmanager
def explained_memory_errors(settings: TrainSettings, ranks: Ranks) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not isinstance(error, torch.OutOfMemoryError | MemoryError) and "allocate memory" not in str(error):
            raise
        device = ranks.device.type
        plan = _memory_plan(settings, choose_dtype(settings.data_type, device))
        layout = current_layout(plan, device, ranks.size, ranks.local_size)
        budget, estimate = device_bytes(device, ranks.local_size), plan.total(layout)
        advice = plan.advice(layout, budget if estimate > budget else _SHARE_AFTER_FAILURE * estimate)
        raise InputError(f"Out of memory on {device}; the run needs about {estimate / 1e9:.1f} GB. {advice}") from error
