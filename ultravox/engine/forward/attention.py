"""Attention over a packed sequence, registered with transformers so that the stock layers call it.

A layer is given an object whose `attend` takes (tokens, heads, head width) and holds only tensors and constants, so
that one compiled graph serves every layer.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
import transformers

from ultravox.engine.forward.llm_families import head_width
from ultravox.engine.forward.segments import Lanes, Ragged, Segment, SegmentLayout, Selection, lay_out_segments
from ultravox.engine.kernels.checking import passes_check
from ultravox.engine.kernels.flash_attention import flash, has_flash_kernel
from ultravox.runtime.hardware import on_device

PACKED_ATTENTION = "ultravox_packed"
# Past this many scores, storing them costs more memory than explicit products save time. Without gradients, only a few
# lanes' exist at once.
_MAX_EXPLICIT_SCORES = {"with gradients": 1 << 22, "without": 1 << 25}
_SCORES_IN_CACHE = 1 << 22


@dataclass(frozen=True)
class Reach:
    """How far a token sees. Without `causal`, that is all of its segment, or up to the end of its `block`."""

    causal: bool
    window: int | None = None
    block: int | None = None


class _Gather(torch.autograd.Function):
    """Moves tokens into lanes, or back. Its gradient is a gather too, by `way_back`, for the items that were `taken`.

    torch's would be a scatter, which adds in no fixed order once compiled.
    """

    @staticmethod
    def forward(ctx: Any, items: torch.Tensor, way: torch.Tensor, way_back: torch.Tensor, taken: torch.Tensor) -> Any:
        ctx.save_for_backward(way_back, taken)
        return items.flatten(0, -3)[way]

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> Any:
        way_back, taken = ctx.saved_tensors
        return upstream.flatten(0, -3)[way_back] * taken[..., None, None], None, None, None


def _selected(tokens: torch.Tensor, selection: Selection) -> torch.Tensor:
    return _Gather.apply(tokens, selection.sources, selection.slots, selection.chosen)


def masked_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor,
    scale: float,
    cap: float | None,
    explicit: bool = False,
) -> torch.Tensor:
    """(batch, heads, tokens, head width) each."""
    groups = query.shape[1] // key.shape[1]
    if cap is None and not explicit:
        return F.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=groups > 1)
    # Query heads that share a key head are stacked, so that no key is copied.
    scores = (query * scale).unflatten(1, (-1, groups)).flatten(2, 3) @ key.transpose(2, 3)
    if cap is not None:
        scores = torch.tanh(scores / cap) * cap
    weights = (scores.unflatten(2, (groups, -1)) + mask[:, None]).softmax(-1).to(value.dtype)  # it sums in float32
    return (weights.flatten(2, 3) @ value).unflatten(2, (groups, -1)).flatten(1, 2)


@torch.library.custom_op("ultravox::attend_in_blocks", mutates_args=())
def _attend_in_blocks(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor, scale: float, cap: float | None
) -> torch.Tensor:
    """As many lanes at a time as stay in a CPU's cache. It is an operator so that compiled code can hold its loop."""
    lanes = max(_SCORES_IN_CACHE // (query.shape[1] * mask[0].numel()), 1)
    blocks = zip(query.split(lanes), key.split(lanes), value.split(lanes), mask.split(lanes), strict=True)
    return torch.cat([masked_attention(*block, scale, cap, explicit=True) for block in blocks]).contiguous()


_attend_in_blocks.register_fake(lambda query, key, value, *_: query.new_empty(*query.shape[:3], value.shape[3]))


@dataclass(frozen=True)
class LaneAttention:
    own: Selection
    shared: Selection | None
    mask: torch.Tensor  # (lanes, 1, length, shared + length)
    explicit: bool
    opening: torch.Tensor | None = None  # (2, tokens, heads, head width): keys and values in place of `shared`

    def _keys(self, tokens: torch.Tensor, part: int) -> torch.Tensor:
        own = _selected(tokens, self.own)
        earlier = None if self.opening is None else self.opening[part]
        earlier = earlier if self.shared is None else _selected(tokens, self.shared)
        if earlier is not None:
            own = torch.cat([earlier.expand(own.shape[0], -1, -1, -1), own], 1)
        return own.transpose(1, 2)

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float, cap: float | None
    ) -> torch.Tensor:
        tensors = _selected(query, self.own).transpose(1, 2), self._keys(key, 0), self._keys(value, 1)
        if self.explicit and not torch.is_grad_enabled():
            lanes = _attend_in_blocks(*tensors, self.mask, scale, cap)
        else:
            lanes = masked_attention(*tensors, self.mask, scale, cap, self.explicit)
        return _Gather.apply(lanes.transpose(1, 2), self.own.slots, self.own.sources, self.own.filled)


@dataclass(frozen=True)
class KeepingAttention:
    """Attends as `inner` does, and leaves the keys and values in `kept`."""

    inner: Any
    kept: torch.Tensor  # (2, tokens, heads, head width)

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float, cap: float | None
    ) -> torch.Tensor:
        self.kept.copy_(torch.stack([key, value]))
        return self.inner.attend(query, key, value, scale, cap)


@dataclass(frozen=True)
class FlashAttention:
    ragged: Ragged
    reach: Reach
    opening: torch.Tensor | None = None  # as a LaneAttention's

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float, cap: float | None
    ) -> torch.Tensor:
        ragged, reach = self.ragged, self.reach
        tensors = query.contiguous(), key.contiguous(), value.contiguous(), self.opening
        bounds = ragged.keys, ragged.own, ragged.query_bounds, ragged.key_bounds, ragged.longest
        return flash(*tensors, *bounds, scale, reach.causal, reach.window or 0)[0]


def additive_mask(seen: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return torch.full_like(seen, torch.finfo(dtype).min, dtype=dtype).masked_fill_(seen, 0)


def _mask(lanes: Lanes, reach: Reach, dtype: torch.dtype) -> torch.Tensor:
    (segment, prefix, position), (key_segment, key_position) = lanes.queries[..., None], lanes.keys[:, :, None]
    seen = key_segment == segment
    if key_segment.shape[2] > segment.shape[1]:
        seen |= key_segment == prefix
    if reach.causal:
        seen &= key_position <= position
    if reach.window:
        seen &= key_position > position - reach.window
    if reach.block:
        seen &= key_position // reach.block <= position // reach.block
    return additive_mask(seen, dtype)[:, None]


@functools.cache
def _flash_serves(device: torch.device, dtype: torch.dtype, width: int, causal: bool, has_window: bool) -> bool:
    """Whether there is such a kernel, and it gives what the lanes give in float32, on a few rows."""
    if not has_flash_kernel(device, dtype, width):
        return False
    segments = [Segment(0, 40), *(Segment(*own, 0, 40 * causal) for own in ((40, 150), (190, 1), (191, 9)))]
    layout = on_device(lay_out_segments(segments, 200, 1 if causal else None), device)
    reach, scale, draws = Reach(causal, 20 if has_window else None), width**-0.5, torch.Generator().manual_seed(0)
    lanes = LaneAttention(layout.lanes.own, layout.lanes.shared, _mask(layout.lanes, reach, torch.float32), True)
    inputs = [torch.randn(200, heads, width, generator=draws).to(device, dtype).requires_grad_() for heads in (4, 2, 2)]
    with torch.enable_grad(), torch.autocast(device.type, enabled=False):
        return passes_check(
            "flash attention",
            lambda query, key, value: [FlashAttention(layout.ragged, reach).attend(query, key, value, scale, None)],
            lambda query, key, value: [lanes.attend(query.float(), key.float(), value.float(), scale, None)],
            inputs,
        )


def attention_for(layout: SegmentLayout, reach: Reach, config: Any, dtype: torch.dtype) -> Any:
    """`layout` is on the device, and `config` is that of the layers."""
    lanes, heads = layout.lanes, config.num_attention_heads
    device, needs_mask = lanes.keys.device, reach.block or getattr(config, "attn_logit_softcapping", None)
    if not needs_mask and _flash_serves(device, dtype, head_width(config), reach.causal, bool(reach.window)):
        return FlashAttention(layout.ragged, reach)
    mask = _mask(lanes, reach, dtype)
    # On a CPU, explicit 16-bit products are twice as fast as the fused kernel, and several times in the backward pass.
    kept, case = (mask, "with gradients") if torch.is_grad_enabled() else (mask[0], "without")
    fits = kept.numel() * heads <= _MAX_EXPLICIT_SCORES[case]
    return LaneAttention(lanes.own, lanes.shared, mask, device.type == "cpu" and dtype != torch.float32 and fits)


def packed_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    *,
    packed: Any,
    scaling: float,
    softcap: float | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """(1, heads, tokens, head width) each -> (1, tokens, heads, head width)."""
    # Under autocast, rotary embeddings leave queries and keys wider than values.
    query, key, value = (tensor[0].transpose(0, 1).to(value.dtype) for tensor in (query, key, value))
    if not torch.is_autocast_enabled(query.device.type):
        return packed.attend(query, key, value, scaling, softcap)[None], None
    with torch.autocast(query.device.type, enabled=False):
        return packed.attend(query, key, value, scaling, softcap)[None], None


transformers.AttentionInterface.register(PACKED_ATTENTION, packed_attention)
