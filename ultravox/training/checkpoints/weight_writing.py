"""Writes a safetensors file one tensor at a time, so that no rank ever holds all of a sharded model."""

import contextlib
import json
from pathlib import Path

import torch

from ultravox.engine.loading.sharding import whole

_DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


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
