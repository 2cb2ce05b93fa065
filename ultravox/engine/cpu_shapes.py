"""Keeps the shapes of 16-bit products on a CPU few.

oneDNN compiles and keeps a kernel for each new shape. Their small allocations split up the heap, until a run takes
more memory and spends a fifth of its time in malloc.
"""

import torch
import torch.nn.functional as F

LENGTH_STEP = 32


def plans_each_shape(tensor: torch.Tensor) -> bool:
    return tensor.device.type == "cpu" and tensor.dtype != torch.float32


def in_few_shapes(tensor: torch.Tensor, dim: int = 0, step: int = LENGTH_STEP) -> torch.Tensor:
    """With zeros at the end of `dim` up to a multiple of `step`, where shapes matter."""
    if not plans_each_shape(tensor) or tensor.shape[dim] % step == 0:
        return tensor
    return F.pad(tensor, (*(0, 0) * (tensor.ndim - 1 - dim), 0, -tensor.shape[dim] % step))


def for_any_shape(tensor: torch.Tensor) -> torch.Tensor:
    """As float32, whose products need no kernel of their own, for small work in shapes that always differ."""
    return tensor.float() if plans_each_shape(tensor) else tensor
