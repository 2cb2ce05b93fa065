"""Sends a value over a socket with all its tensors in one flat buffer, which takes no shared memory and no file."""

import io
import pickle
import struct
from typing import Any

import torch

_SIZES = struct.Struct("QQ")
_ALIGNMENT = 64


def send(stream: io.BufferedIOBase, value: Any) -> None:
    parts: list[torch.Tensor] = []
    size = 0

    class Pickler(pickle.Pickler):
        def persistent_id(self, part: Any) -> Any:
            nonlocal size
            if not isinstance(part, torch.Tensor):
                return None
            parts.append(part)
            start, size = size, size + part.nbytes + -part.nbytes % _ALIGNMENT
            return start, part.nbytes, str(part.dtype).removeprefix("torch."), tuple(part.shape)

    outline = io.BytesIO()
    Pickler(outline, pickle.HIGHEST_PROTOCOL).dump(value)
    stream.write(_SIZES.pack(outline.tell(), size) + outline.getvalue())
    for part in filter(torch.numel, parts):
        stream.write(part.contiguous().view(-1).view(torch.uint8).numpy().data)
        stream.write(bytes(-part.nbytes % _ALIGNMENT))
    stream.flush()


def _fill(stream: io.BufferedIOBase, buffer: Any) -> Any:
    if stream.readinto(buffer) < len(buffer):
        raise EOFError
    return buffer


def receive(stream: io.BufferedIOBase, pinned: bool = False) -> Any:
    """The tensors are views of one buffer. If that is `pinned`, a GPU copies from it while the host goes on."""
    outline_size, size = _SIZES.unpack(_fill(stream, bytearray(_SIZES.size)))
    outline, flat = _fill(stream, bytearray(outline_size)), torch.empty(size, dtype=torch.uint8, pin_memory=pinned)
    _fill(stream, flat.numpy().data)

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place: Any) -> torch.Tensor:
            start, length, dtype, shape = place
            return flat[start : start + length].view(getattr(torch, dtype)).view(shape)

    return Unpickler(io.BytesIO(outline)).load()
