"""Turns the optimizer's keys into what the Trainer and the step take."""

from pathlib import Path
from typing import Any

import torch
import transformers

from ultravox.model.input_errors import InputError, first_line
from ultravox.model.network.composite import UltravoxModel
from ultravox.training.setup.schedule import interval
from ultravox.training.setup.settings import TrainSettings


def check_schedule(settings: TrainSettings) -> None:
    """Build the schedule once, so that a wrong name or argument is refused before any weights load."""
    names = [kind.value for kind in transformers.SchedulerType if kind.value not in ("reduce_lr_on_plateau", "greedy")]
    if settings.lr_scheduler not in names:
        raise InputError(f"lr_scheduler is '{settings.lr_scheduler}'. Choose from: {', '.join(names)}.")
    if settings.lr_scheduler.startswith("constant") and settings.lr_scheduler_kwargs:
        raise InputError(f"lr_scheduler {settings.lr_scheduler} takes no lr_scheduler_kwargs. Set them to null.")
    if settings.lr_scheduler == "constant" and settings.lr_warmup_steps:
        raise InputError("lr_scheduler constant has no warm-up. Use constant_with_warmup, or lr_warmup_steps 0.")
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=settings.lr or 1.0)
    try:
        transformers.get_scheduler(settings.lr_scheduler, optimizer, 1, 1_000_000, settings.lr_scheduler_kwargs)
    except (TypeError, ValueError) as error:
        raise InputError(f"lr_scheduler_kwargs do not suit {settings.lr_scheduler}: {first_line(error)}") from error


def training_arguments(settings: TrainSettings, steps: int, device: torch.device) -> transformers.TrainingArguments:
    fused = settings.optimizer == "adamw_torch" and device.type in ("cpu", "cuda")
    return transformers.TrainingArguments(
        output_dir=str(Path(str(settings.output_dir)).expanduser()),
        max_steps=max(steps, 1),
        optim="adamw_torch_fused" if fused else settings.optimizer,
        learning_rate=settings.lr,
        lr_scheduler_type=settings.lr_scheduler,
        lr_scheduler_kwargs=settings.lr_scheduler_kwargs,
        warmup_steps=interval(settings.lr_warmup_steps, steps),
        weight_decay=settings.weight_decay,
        max_grad_norm=0.0,
        seed=settings.seed,
        use_cpu=device.type == "cpu",
        save_strategy="no",
        logging_strategy="no",
        logging_nan_inf_filter=False,
        ignore_data_skip=True,
        report_to="none",
        disable_tqdm=True,
    )


def own_rates(settings: TrainSettings, model: UltravoxModel) -> dict[torch.nn.Module, float]:
    """The parts whose learning rate is not `lr`."""
    rates = {
        model.multi_modal_projector: settings.projector_lr,
        model.audio_tower: settings.audio_model_lr,
        model.language_model: settings.text_model_lr,
    }
    return {part: rate for part, rate in rates.items() if rate is not None}


def give_own_rates(optimizer: Any, rates: dict[torch.nn.Module, float]) -> None:
    """Before there is a schedule. The last group keeps `lr`, and is the only one that torch can restore if empty."""
    *others, last = optimizer.param_groups
    for group in (*others, last):
        for part, rate in rates.items():
            weights = set(part.parameters())
            others.append(group | {"params": [one for one in group["params"] if one in weights], "lr": rate})
            group["params"] = [one for one in group["params"] if one not in weights]
    optimizer.param_groups[:] = [*(group for group in others if group["params"]), last]
