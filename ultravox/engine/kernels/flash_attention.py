"""CUDA's variable-length attention kernel, as an operator that compiled code can call with shapes left open.

The kernel wants each row's keys together, so a prefix is copied for every row that shares it. The copies are made
again in the backward pass: kept, those of a long prompt would take more memory than all else.
"""

from typing import Any

import torch

_LIBRARY = torch.library.Library("ultravox", "FRAGMENT")
_TENSORS = "Tensor query, Tensor key, Tensor value, Tensor? opening, Tensor? sources, Tensor? own"
_LAYOUT = "Tensor query_bounds, Tensor key_bounds, Tensor longest, float scale, bool causal, int window"
_LIBRARY.define(f"flash({_TENSORS}, {_LAYOUT}) -> (Tensor, Tensor)")
_LIBRARY.define(
    f"flash_backward(Tensor upstream, Tensor output, Tensor sums, {_TENSORS}, {_LAYOUT}) -> (Tensor, Tensor, Tensor)"
)


def has_flash_kernel(device: torch.device, dtype: torch.dtype, head_width: int) -> bool:
    if device.type != "cuda" or dtype == torch.float32 or head_width > 256 or head_width % 8:
        return False
    return torch.cuda.get_device_capability(device)[0] >= 8


def _arguments(*given: Any) -> tuple[list[torch.Tensor], tuple[Any, ...], dict[str, Any]]:
    """`sources` indexes the opening's tokens, and then the sequence's. With an opening, `own` is the way back."""
    query, key, value, opening, sources, _, query_bounds, key_bounds, longest, scale, causal, window = given
    seen = [key, value] if opening is None else [torch.cat(pair) for pair in zip(opening, (key, value), strict=True)]
    seen = seen if sources is None else [one.index_select(0, sources) for one in seen]
    limits = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
    return [query, *seen], (query_bounds, key_bounds, *longest.shape[:2], 0.0, causal), {"scale": scale, **limits}


def _forward(*given: Any) -> tuple[torch.Tensor, torch.Tensor]:
    # The kernel behind torch.nn.attention.varlen, whose own arguments differ between torch releases.
    tensors, layout, options = _arguments(*given)
    return torch.ops.aten._flash_attention_forward(*tensors, *layout, False, **options)[:2]


def _backward(upstream: torch.Tensor, output: torch.Tensor, sums: torch.Tensor, *given: Any) -> Any:
    tensors, layout, options = _arguments(*given)
    no_dropout = [upstream.new_empty(2, dtype=torch.uint64)] * 2
    return torch.ops.aten._flash_attention_backward(upstream, *tensors, output, sums, *layout, *no_dropout, **options)


def _shapes_of_forward(query: torch.Tensor, *_: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.shape[1], query.shape[0], dtype=torch.float32)


def _shapes_of_backward(*given: Any) -> tuple[torch.Tensor, ...]:
    query, key, value, _, sources = given[3:8]
    tokens = (key if sources is None else sources).shape[0]
    return query.new_empty(query.shape), *(one.new_empty(tokens, *one.shape[1:]) for one in (key, value))


def _keep(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*output, *inputs[:9])
    ctx.options = inputs[9:]
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, upstream: torch.Tensor, _of_sums: Any) -> Any:
    kept = ctx.saved_tensors
    of_query, *of_seen = torch.ops.ultravox.flash_backward(upstream.contiguous(), *kept, *ctx.options)
    key, (sources, own) = kept[3], kept[6:8]
    if own is not None:
        of_seen = [copies.index_select(0, own) for copies in of_seen]
    elif sources is not None:
        # A prefix's gradient is the sum over its rows, which 16 bits would round away.
        totals = (
            copies.new_zeros(key.shape, dtype=torch.float32).index_add_(0, sources, copies.float())
            for copies in of_seen
        )
        of_seen = [total.to(key.dtype) for total in totals]
    return of_query, *of_seen, *[None] * 9


_LIBRARY.impl("flash", _forward, "CUDA")
_LIBRARY.impl("flash_backward", _backward, "CUDA")
torch.library.register_fake("ultravox::flash", _shapes_of_forward)
torch.library.register_fake("ultravox::flash_backward", _shapes_of_backward)
torch.library.register_autograd("ultravox::flash", _gradients, setup_context=_keep)
flash = torch.ops.ultravox.flash.default
