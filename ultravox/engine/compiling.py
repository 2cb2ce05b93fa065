"""Fuses the element-wise work of each layer with torch.compile."""

import logging

from ultravox.model.layer_lists import repeated_layers
from ultravox.training.objectives.root import TrainingRoot

log = logging.getLogger(__name__)


def compile_layers(root: TrainingRoot) -> None:
    """Norms and dense MLPs only: they take one tensor, so one graph serves every layer and every length."""
    for llm in (root.model.language_model, root.teacher):
        for layer in repeated_layers(llm) if llm is not None else []:
            for name, part in layer.named_children():
                # peft's switch for the teacher would cost a graph of its own for each setting.
                plain = not any(hasattr(inner, "lora_A") or hasattr(inner, "experts") for inner in part.modules())
                if plain and (name == "mlp" or "norm" in name):
                    part.compile(dynamic=True)
    log.info("The LLM's norms and MLPs are compiled, so the first steps are slow.")
