"""Checks and clips the gradient between the backward pass and the optimizer."""

import logging
import math

import torch

from ultravox.engine.sharding import whole
from ultravox.model.input_errors import InputError
from ultravox.training.checkpoints.progress import Progress

log = logging.getLogger(__name__)

FLOAT16_LOSS_SCALE = 2.0**12
_STEPS_BETWEEN_SCALE_RAISES = 500
_MAX_NON_FINITE_STREAK = 20


def finish_gradients(
    weights: list[torch.nn.Parameter], loss: float, max_norm: float, progress: Progress
) -> float | None:
    """Returns the norm before clipping. If that or the loss is not finite, drops the gradient and returns None.

    The norm is that of the global batch, so all ranks decide alike.
    """
    for weight in weights:
        if weight.grad is None:
            # As under FSDP, where a weight that no row used gets zeros.
            weight.grad = torch.zeros_like(weight)
    gradients = [weight.grad for weight in weights if weight.grad is not None]
    scale = progress.loss_scale
    norm = whole(torch.nn.utils.get_total_norm(gradients)).item() / scale
    if not math.isfinite(norm + loss):
        for weight in weights:
            weight.grad = None
        _count_failure(progress)
        return None
    factor = min(max_norm / (norm + 1e-6), 1.0) if max_norm else 1.0
    if factor != scale:
        # As a tensor, which XLA does not compile into the graph.
        multiplier = torch.tensor(factor / scale).to(gradients[0].device)
        for gradient in gradients:
            gradient.mul_(multiplier)
    progress.non_finite_streak = 0
    if scale > 1 and progress.step % _STEPS_BETWEEN_SCALE_RAISES == 0:
        progress.loss_scale *= 2
    return norm


def _count_failure(progress: Progress) -> None:
    log.warning("Step %d has a non-finite loss or gradient, and is not applied.", progress.step)
    progress.non_finite_streak += 1
    if progress.loss_scale > 2:
        progress.loss_scale /= 2
    if progress.non_finite_streak >= _MAX_NON_FINITE_STREAK:
        raise InputError(
            f"{_MAX_NON_FINITE_STREAK} steps in a row had a non-finite loss or gradient, and none was applied. "
            "Lower lr, or use data_type bfloat16 or float32."
        )
