"""CUDA's variable-length attention kernel, as an operator that compiled code can call with shapes left open."""

from typing import Any

import torch

_LIBRARY = torch.library.Library("ultravox", "FRAGMENT")
_LAYOUT = "Tensor query_bounds, Tensor key_bounds, Tensor longest, float scale, bool causal, int window"
_LIBRARY.define(f"flash(Tensor query, Tensor key, Tensor value, {_LAYOUT}) -> (Tensor, Tensor)")
_LIBRARY.define(
    f"flash_backward(Tensor upstream, Tensor query, Tensor key, Tensor value, Tensor output, Tensor sums, {_LAYOUT})"
    " -> (Tensor, Tensor, Tensor)"
)


def has_flash_kernel(device: torch.device, dtype: torch.dtype, head_width: int) -> bool:
    if device.type != "cuda" or dtype == torch.float32 or head_width > 256 or head_width % 8:
        return False
    return torch.cuda.get_device_capability(device)[0] >= 8


def _arguments(*layout: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    query_bounds, key_bounds, longest, scale, causal, window = layout
    limits = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
    return (query_bounds, key_bounds, *longest.shape[:2], 0.0, causal), {"scale": scale, **limits}


def _forward(*given: Any) -> tuple[torch.Tensor, torch.Tensor]:
    # The kernel behind torch.nn.attention.varlen, whose own arguments differ between torch releases.
    layout, options = _arguments(*given[3:])
    return torch.ops.aten._flash_attention_forward(*given[:3], *layout, False, **options)[:2]


def _backward(*given: Any) -> tuple[torch.Tensor, ...]:
    layout, options = _arguments(*given[6:])
    no_dropout = given[0].new_empty(2, dtype=torch.uint64)
    return torch.ops.aten._flash_attention_backward(*given[:6], *layout, no_dropout, no_dropout, **options)


def _shapes_of_forward(query: torch.Tensor, *_: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.shape[1], query.shape[0], dtype=torch.float32)


def _shapes_of_backward(*given: Any) -> tuple[torch.Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in given[1:4])


def _keep(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs[:3], *output, *inputs[3:6])
    ctx.options = inputs[6:]
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, upstream: torch.Tensor, _of_sums: Any) -> Any:
    return *torch.ops.ultravox.flash_backward(upstream.contiguous(), *ctx.saved_tensors, *ctx.options), *[None] * 6


def flash(*given: Any) -> torch.Tensor:
    """Takes the operator's arguments. Eager code calls the kernel itself, which costs the host less."""
    return (torch.ops.ultravox.flash if torch.compiler.is_compiling() else _forward)(*given)[0]


_LIBRARY.impl("flash", _forward, "CUDA")
_LIBRARY.impl("flash_backward", _backward, "CUDA")
torch.library.register_fake("ultravox::flash", _shapes_of_forward)
torch.library.register_fake("ultravox::flash_backward", _shapes_of_backward)
torch.library.register_autograd("ultravox::flash", _gradients, setup_context=_keep)
