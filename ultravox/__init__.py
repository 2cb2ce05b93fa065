"""Teach an open LLM to understand speech. The names in `__all__` are the Python interface; the rest is private."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ultravox.model.ultravox_config import UltravoxConfig
    from ultravox.model.ultravox_model import UltravoxModel
    from ultravox.model.ultravox_pipeline import UltravoxPipeline
    from ultravox.model.ultravox_processing import UltravoxProcessor

__all__ = ["UltravoxConfig", "UltravoxModel", "UltravoxPipeline", "UltravoxProcessor"]

_MODULES = {
    "UltravoxConfig": "ultravox_config",
    "UltravoxModel": "ultravox_model",
    "UltravoxPipeline": "ultravox_pipeline",
    "UltravoxProcessor": "ultravox_processing",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `--help` does not wait for torch.
    if name not in _MODULES:
        raise AttributeError(f"module 'ultravox' has no attribute '{name}'")
    return getattr(importlib.import_module(f"ultravox.model.{_MODULES[name]}"), name)
