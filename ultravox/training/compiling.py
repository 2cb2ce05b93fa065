"""Compiles the LLM's layers, which fuses their element-wise work and saves most of their Python."""

import logging

import torch

from ultravox.training.sharding import repeated_layers
from ultravox.training.training_root import TrainingRoot

log = logging.getLogger(__name__)

# Compiling takes about half a minute, which a shorter run would not win back. See docs/performance.md.
_STEPS_TO_REPAY = 1000


def wants_compiling(setting: bool | None, root: TrainingRoot, steps: int, processes: int) -> bool:
    """Unasked, only where it has been measured: a dense 16-bit LLM on one GPU."""
    if setting is not None:
        return setting
    model = root.model
    dense = root.family is not None and not any(hasattr(part, "experts") for part in model.language_model.modules())
    return (
        model.device.type == "cuda"
        and model.dtype != torch.float32
        and dense
        and processes == 1
        and steps >= _STEPS_TO_REPAY
    )


def compile_layers(root: TrainingRoot) -> None:
    """Layer by layer, so that one graph serves every layer and every packed length."""
    for llm in (root.model.language_model, root.teacher):
        for layer in repeated_layers(llm) if llm is not None else []:
            layer.compile(dynamic=True)
    log.info("The LLM's layers are compiled, so the first steps are slow.")
