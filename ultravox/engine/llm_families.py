"""The LLM families whose packed forward is tested, and what each does that attention functions are not told."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch


def _unchanged(logits: torch.Tensor, _config: Any) -> torch.Tensor:
    return logits


def _soft_capped(logits: torch.Tensor, config: Any) -> torch.Tensor:
    cap = config.final_logit_softcapping
    return logits if cap is None else torch.tanh(logits / cap) * cap


def _no_windows(config: Any) -> list[int | None]:
    return [None] * config.num_hidden_layers


def _one_window(config: Any) -> list[int | None]:
    return [config.sliding_window] * config.num_hidden_layers


def _windows_by_layer_type(config: Any) -> list[int | None]:
    return [config.sliding_window if kind == "sliding_attention" else None for kind in config.layer_types]


@dataclass(frozen=True)
class Family:
    windows: Callable[[Any], list[int | None]]
    finish_logits: Callable[[torch.Tensor, Any], torch.Tensor] = _unchanged
    dense: bool = True


FAMILIES = {
    "llama": Family(_no_windows),
    "mistral": Family(_one_window),
    "mixtral": Family(_one_window, dense=False),
    "qwen2": Family(_windows_by_layer_type),
    "qwen3": Family(_windows_by_layer_type),
    "qwen3_moe": Family(_one_window, dense=False),
    "gemma2": Family(_windows_by_layer_type, _soft_capped),
    "gemma3_text": Family(_windows_by_layer_type, _soft_capped),
    "granite": Family(_no_windows, lambda logits, config: logits / config.logits_scaling),
    "cohere": Family(_no_windows, lambda logits, config: logits * config.logit_scale),
}


def all_packed(*text_configs: Any) -> bool:
    """Student and teacher share one layout, so either both are packed or neither is. None stands for no LLM."""
    return all(packed_family(config) is not None for config in text_configs if config is not None)


def packed_family(text_config: Any) -> Family | None:
    """None if the LLM needs the plain padded forward."""
    # Gemma 3 above 1B is published inside a vision-language model.
    config = text_config.get_text_config() if text_config.model_type == "gemma3" else text_config
    # These rotary types change with the longest row of the batch, which packing would alter.
    rope = str(getattr(config, "rope_parameters", ""))
    if "dynamic" in rope or "longrope" in rope or getattr(config, "use_bidirectional_attention", False):
        return None
    return FAMILIES.get(config.model_type)


def is_dense(text_config: Any) -> bool:
    """Whether it is a packed family with no mixture of experts, whose shapes would depend on the tokens' values."""
    return (family := packed_family(text_config)) is not None and family.dense


def decoder_of(llm: Any) -> Any:
    return getattr(llm.base_model, "language_model", llm.base_model)


def head_width(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
