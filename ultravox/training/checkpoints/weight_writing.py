"""Writes a safetensors file one tensor at a time, so that no rank ever holds all of a sharded model."""

import contextlib
import json
from pathlib import Path

import torch
from transformers.modeling_utils import str_to_torch_dtype

from ultravox.engine.loading.sharding import whole

_DTYPE_NAMES = {dtype: name for name, dtype in str_to_torch_dtype.items()}


def write_weights(state: dict[str, torch.Tensor], path: Path | None) -> None:
    """Every rank calls this, since gathering is collective; all but one pass no path."""
    # Widest first, which keeps every tensor aligned.
    names = sorted(state, key=lambda name: (-state[name].dtype.itemsize, name))
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name in names:
        tensor = state[name]
        end = offset + tensor.shape.numel() * tensor.dtype.itemsize
        header[name] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [offset, end]}
        offset = end
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    with path.open("wb") if path else contextlib.nullcontext() as file:
        if file:
            file.write(len(encoded).to_bytes(8, "little") + encoded)
        for name in names:
            tensor = whole(state[name].detach())
            if file:
                file.write(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data)
