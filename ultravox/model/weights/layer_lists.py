"""Finds the layers of a backbone that are sharded or quantized."""

from typing import Any

from torch import nn

from ultravox.model.input_errors import InputError
from ultravox.model.weights.lora_adapters import is_adapter


def repeated_layers(backbone: nn.Module) -> list[nn.Module]:
    """A backbone's transformer layers: the members of its list of modules that holds the most weights."""
    lists = [module for module in backbone.modules() if isinstance(module, nn.ModuleList)]
    return list(max(lists, key=lambda modules: sum(weight.numel() for weight in modules.parameters()), default=[]))


def quantized_linears(llm: Any) -> dict[str, nn.Linear]:
    """The linear layers inside the LLM's transformer layers, by the names that they have without adapters.

    Embeddings, the head, norms and biases are never quantized.
    """
    layers = repeated_layers(llm.get_decoder())
    inside = {id(part) for layer in layers for part in layer.modules()}
    found = {
        name.removesuffix(".base_layer"): part
        for name, part in llm.named_modules()
        if id(part) in inside and isinstance(part, nn.Linear) and not is_adapter(name)
    }
    covered = sum(part.weight.numel() for part in found.values())
    weights = [weight for layer in layers for name, weight in layer.named_parameters() if not is_adapter(name)]
    if 2 * covered <= sum(weight.numel() for weight in weights) or any(weight.ndim > 2 for weight in weights):
        raise InputError(
            f"This '{llm.config.model_type}' LLM cannot be quantized: many of its weights are not in plain linear "
            "layers, as in a mixture of experts. Use a dense LLM, or no quantization."
        )
    return found
