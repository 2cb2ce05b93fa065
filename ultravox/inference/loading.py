"""Loads a saved model for answering."""

import torch

from ultravox.model.ultravox_model import UltravoxModel
from ultravox.model.ultravox_processing import UltravoxProcessor
from ultravox.runtime.hardware import choose_dtype


def load_model(source: str, device: torch.device, data_type: str = "auto") -> tuple[UltravoxModel, UltravoxProcessor]:
    processor = UltravoxProcessor.from_pretrained(source)
    dtype = choose_dtype(data_type, device.type)
    return UltravoxModel.from_pretrained(source, dtype=dtype, device_map={"": device}), processor
