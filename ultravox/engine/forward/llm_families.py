"""The LLM families whose packed forward is tested, and what each does that attention functions are not told."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ultravox.model.weights.backbones import TEXT_MODEL_ONLY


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
    """With `shares_keys`, layers hand keys and values on to later ones, which compiled layers cannot do."""

    windows: Callable[[Any], list[int | None]]
    finish_logits: Callable[[torch.Tensor, Any], torch.Tensor] = _unchanged
    dense: bool = True
    shares_keys: bool = False


def _times_logit_scale(logits: torch.Tensor, config: Any) -> torch.Tensor:
    return logits * config.logit_scale


_GEMMA_WITH_SHARED_KEYS = Family(_windows_by_layer_type, _soft_capped, dense=False, shares_keys=True)
FAMILIES = {
    "llama": Family(_no_windows),
    "mistral": Family(_one_window),
    "ministral": Family(_windows_by_layer_type),
    "ministral3": Family(_one_window),
    "mixtral": Family(_one_window, dense=False),
    "qwen2": Family(_windows_by_layer_type),
    "qwen3": Family(_windows_by_layer_type),
    "qwen3_moe": Family(_one_window, dense=False),
    "gemma2": Family(_windows_by_layer_type, _soft_capped),
    "gemma3_text": Family(_windows_by_layer_type, _soft_capped),
    "gemma3n_text": _GEMMA_WITH_SHARED_KEYS,
    "gemma4_text": _GEMMA_WITH_SHARED_KEYS,
    "gemma4_unified_text": _GEMMA_WITH_SHARED_KEYS,
    "granite": Family(_no_windows, lambda logits, config: logits / config.logits_scaling),
    "cohere": Family(_no_windows, _times_logit_scale),
    "cohere2": Family(_windows_by_layer_type, _times_logit_scale),
    "phi3": Family(_one_window),
    "smollm3": Family(_windows_by_layer_type),
    "olmo2": Family(_no_windows),
    "olmo3": Family(_windows_by_layer_type),
    "glm4": Family(_no_windows),
    "glm4_moe": Family(_no_windows, dense=False),
}


def all_packed(*text_configs: Any) -> bool:
    """Student and teacher share one layout, so either both are packed or neither is. None stands for no LLM."""
    return all(packed_family(config) is not None for config in text_configs if config is not None)


def packed_family(text_config: Any) -> Family | None:
    """None if the LLM needs the plain padded forward."""
    # Gemma 3 above 1B is published inside a vision-language model.
    config = text_config.get_text_config() if text_config.model_type in ("gemma3", *TEXT_MODEL_ONLY) else text_config
    # These rotary types change with the longest row of the batch, which packing would alter.
    rope = str(getattr(config, "rope_parameters", ""))
    sees_ahead = getattr(config, "use_bidirectional_attention", None) not in (None, False, "vision")
    if "dynamic" in rope or "longrope" in rope or sees_ahead:
        return None
    return FAMILIES.get(config.model_type)


def is_dense(text_config: Any) -> bool:
    """Whether it is a packed family whose layers are plain functions of fixed shape: no experts, and no shared keys."""
    return (family := packed_family(text_config)) is not None and family.dense


def decoder_of(llm: Any) -> Any:
    return getattr(llm.base_model, "language_model", llm.base_model)


def head_width(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
