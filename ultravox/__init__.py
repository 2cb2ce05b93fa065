"""Teach an open LLM to understand speech. The names in `__all__` are the Python interface; the rest is private."""

import importlib
from typing import TYPE_CHECKING, Any

from ultravox.runtime.cores import share_the_machine

if TYPE_CHECKING:
    from ultravox.model.audio.processor import UltravoxProcessor
    from ultravox.model.network.composite import UltravoxModel
    from ultravox.model.network.config import UltravoxConfig
    from ultravox.model.pipeline import UltravoxPipeline

__all__ = ["UltravoxConfig", "UltravoxModel", "UltravoxPipeline", "UltravoxProcessor"]

_MODULES = {
    "UltravoxConfig": "network.config",
    "UltravoxModel": "network.composite",
    "UltravoxPipeline": "pipeline",
    "UltravoxProcessor": "audio.processor",
}

# Here, as every command, rank and caller of the API imports this before we import torch.
share_the_machine()


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `--help` does not wait for torch.
    if name not in _MODULES:
        raise AttributeError(f"module 'ultravox' has no attribute '{name}'")
    return getattr(importlib.import_module(f"ultravox.model.{_MODULES[name]}"), name)
