"""How each format's runtime differs from this package: transformers for hf, vLLM, and llama.cpp for gguf."""

from typing import Any

import torch

from ultravox.model.network.config import DECODING_KEYS, UltravoxConfig


def runs_our_code(config: UltravoxConfig, export_format: str) -> bool:
    """An audio LLM is run by its stock class, in any format."""
    return export_format == "hf" and not config.audio_llm


def dropped_steering(config: UltravoxConfig, export_format: str) -> list[str]:
    """The model's decoding options that the runtime does not apply."""
    return [key for key in DECODING_KEYS if getattr(config, key) and not runs_our_code(config, export_format)]


def loaded_dtype(config: UltravoxConfig, export_format: str) -> Any:
    """What the runtime holds the weights in, when it is started as the export says."""
    if config.needs_float32:
        return torch.float32
    if export_format == "gguf":
        return torch.float16
    own = config.dtype or torch.float32
    return torch.bfloat16 if export_format == "vllm" and own == torch.float32 else own
