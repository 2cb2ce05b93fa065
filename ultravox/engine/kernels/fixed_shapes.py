"""Rounds lengths up to a few sizes, where each new shape has a price.

For 16-bit products on a CPU, oneDNN compiles and keeps a kernel for each shape, and their small allocations split up
the heap. On a GPU, whole tiles cost no more than part-filled ones, and the allocator can reuse its blocks. In float32
on a CPU a new shape is free, so padding would be pure waste.
"""

import torch
import torch.nn.functional as F

_SMALLEST_STEP = 16
# Sizes between one power of two and the next. Padding is then 2% on average, and at most 6%.
_SIZES_PER_DOUBLING = 16


def has_fixed_shapes(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" or (device.type == "cpu" and dtype != torch.float32)


def fixed_size(length: int) -> int:
    step = max(_SMALLEST_STEP, (1 << length.bit_length()) // (2 * _SIZES_PER_DOUBLING))
    return length + -length % step


def in_fixed_size(*tensors: torch.Tensor) -> list[torch.Tensor]:
    """With zero rows at their ends, if a CPU is to multiply the first in 16 bits."""
    rows = tensors[0]
    extra = fixed_size(len(rows)) - len(rows) if rows.is_cpu and has_fixed_shapes(rows.device, rows.dtype) else 0
    return [F.pad(one, (*(0, 0) * (one.ndim - 1), 0, extra)) if extra else one for one in tensors]
