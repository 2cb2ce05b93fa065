"""Attention over a packed sequence, registered with transformers so that the stock layers call it."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers

from ultravox.engine.cpu_shapes import in_few_shapes, plans_each_shape
from ultravox.engine.packing import Segment
from ultravox.model.audio_encoders import latency_mask

PACKED_ATTENTION = "ultravox_packed"
# Segments share a padded batch while they are at least this share of its longest.
_GROUP_LENGTH_SHARE = 0.75
_GROUP_LENGTH_STEP = 16
# Past this many keys, a stored score matrix costs more memory than explicit products save time.
_MAX_EXPLICIT_KEYS = 512


def _has_flash_kernel(query: torch.Tensor) -> bool:
    if not query.is_cuda or query.dtype == torch.float32 or query.shape[-1] > 256 or query.shape[-1] % 8:
        return False
    return torch.cuda.get_device_capability(query.device)[0] >= 8


def _boundaries(lengths: list[int], device: torch.device) -> torch.Tensor:
    return torch.from_numpy(np.cumsum([0, *lengths], dtype=np.int32)).to(device, non_blocking=True)


def _flash(
    tensors: tuple[torch.Tensor, ...], bounds: tuple[Any, ...], scale: float, causal: bool, window: int | None
) -> torch.Tensor:
    # The kernel behind torch.nn.attention.varlen, whose own arguments differ between torch releases.
    limits = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
    return torch.ops.aten._flash_attention_forward(*tensors, *bounds, 0.0, causal, False, scale=scale, **limits)[0]


@dataclass(frozen=True)
class _Group:
    """Segments of similar length, as a padded batch of indices into the packed sequence."""

    queries: torch.Tensor  # (segments, queries)
    keys: torch.Tensor  # (segments, keys)
    distance: torch.Tensor  # (segments, 1, queries, keys): how far each key lies before each query


class CausalLayout:
    """Each segment attends to its prefix and, causally, to itself. `windows` holds each layer's sliding window."""

    def __init__(self, segments: list[Segment], windows: list[int | None], device: torch.device) -> None:
        self.segments, self.windows, self.device = segments, windows, device
        self._masks: dict[Any, list[torch.Tensor]] = {}
        self._length_step = 1

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self.device, non_blocking=True)

    @functools.cached_property
    def _ragged(self) -> tuple[torch.Tensor, tuple[Any, ...]]:
        queries = [segment.length for segment in self.segments]
        keys = [segment.keys() for segment in self.segments]
        counts = [len(indices) for indices in keys]
        bounds = (_boundaries(queries, self.device), _boundaries(counts, self.device), max(queries), max(counts))
        return self._tensor(np.concatenate(keys)), bounds

    @functools.cached_property
    def _padded(self) -> tuple[list[_Group], torch.Tensor]:
        """The groups, and where each packed token lies in their concatenated outputs."""
        pending = sorted(self.segments, key=lambda segment: -segment.length)
        groups, places, offset = [], np.zeros(sum(segment.length for segment in pending), np.int64), 0
        while pending:
            shortest = _GROUP_LENGTH_SHARE * pending[0].length - (self._length_step - 1)
            members = [segment for segment in pending if segment.length >= shortest]
            pending = pending[len(members) :]
            longest = members[0].length + -members[0].length % self._length_step
            key_count = longest + max(segment.prefix_length for segment in members)
            # Padding repeats a segment's last query, and its keys lie in that query's future.
            steps = np.minimum(np.arange(longest), [[segment.length - 1] for segment in members])
            keys = np.stack([np.resize(segment.keys(), key_count) for segment in members])
            distance = (steps + [[segment.prefix_length] for segment in members])[:, :, None] - np.arange(key_count)
            queries = steps + [[segment.start] for segment in members]
            groups.append(_Group(self._tensor(queries), self._tensor(keys), self._tensor(distance[:, None])))
            for segment in members:
                places[segment.start : segment.start + segment.length] = offset + np.arange(segment.length)
                offset += longest
        return groups, self._tensor(places)

    def _masks_for(self, window: int | None, dtype: torch.dtype) -> list[torch.Tensor]:
        if (window, dtype) not in self._masks:
            hidden = [(group.distance < 0) | (group.distance >= (window or 2**62)) for group in self._padded[0]]
            self._masks[window, dtype] = [mask.to(dtype) * torch.finfo(dtype).min for mask in hidden]
        return self._masks[window, dtype]

    def attend(
        self, module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float, cap: float | None
    ) -> torch.Tensor:
        window = self.windows[module.layer_idx]
        if cap is None and _has_flash_kernel(query):
            keys, bounds = self._ragged
            return _flash((query, key.index_select(0, keys), value.index_select(0, keys)), bounds, scale, True, window)
        self._length_step = _GROUP_LENGTH_STEP if plans_each_shape(query) else 1
        groups, places = self._padded
        sizes = [group.keys.numel() for group in groups]
        # One gather for all groups, as the backward of each one fills a tensor of the whole sequence's size.
        all_keys = torch.cat([group.keys.flatten() for group in groups])
        all_queries = torch.cat([group.queries.flatten() for group in groups])
        queries = query.index_select(0, all_queries).split([group.queries.numel() for group in groups])
        keys_by_group, values = (tensor.index_select(0, all_keys).split(sizes) for tensor in (key, value))
        outputs = []
        for group, mask, *tensors in zip(
            groups, self._masks_for(window, query.dtype), queries, keys_by_group, values, strict=True
        ):
            batched = [tensor.unflatten(0, (len(group.keys), -1)).transpose(1, 2) for tensor in tensors]
            outputs.append(_masked_attention(batched, mask, scale, cap).transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs).index_select(0, places)


def _masked_attention(tensors: list[torch.Tensor], mask: torch.Tensor, scale: float, cap: float | None) -> torch.Tensor:
    query, key, value = tensors
    # On a CPU the fused 16-bit kernel's backward is several times slower than explicit products.
    if cap is None and not (plans_each_shape(query) and key.shape[2] <= _MAX_EXPLICIT_KEYS):
        return F.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)
    return explicit_attention(tensors, mask, scale, cap)


def explicit_attention(
    tensors: list[torch.Tensor], mask: torch.Tensor, scale: float, cap: float | None
) -> torch.Tensor:
    query, key, value = tensors  # (segments, heads, tokens, head width)
    # Query heads that share a key head are stacked, so keys are not repeated.
    scores = (query * scale).reshape(*key.shape[:2], -1, query.shape[3]) @ key.transpose(2, 3)
    if cap is not None:
        scores = torch.tanh(scores / cap) * cap
    weights = (scores.view(*query.shape[:3], -1) + mask).softmax(-1, dtype=torch.float32).to(value.dtype)
    return (weights.view(scores.shape) @ value).view(*query.shape[:3], -1)


def _attend_in_few_shapes(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """On a CPU, explicit 16-bit products run at twice the speed of the fused kernel."""
    frames = query.shape[2]
    query, key, value = (in_few_shapes(tensor, dim=2) for tensor in (query, key, value))
    scores = query @ key.transpose(2, 3)
    scores[..., frames:] = -torch.inf
    return (scores.softmax(-1) @ value)[:, :, :frames]


class ChunkLayout:
    """Each chunk of audio frames attends to itself alone."""

    def __init__(self, lengths: list[int], latency_block_size: int | None, device: torch.device) -> None:
        self.lengths, self.latency_block_size = lengths, latency_block_size
        bounds = _boundaries(lengths, device)
        self._bounds = (bounds, bounds, max(lengths), max(lengths))

    def attend(
        self, module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float, cap: float | None
    ) -> torch.Tensor:
        if self.latency_block_size is None and _has_flash_kernel(query):
            return _flash((query, key, value), self._bounds, scale, False, None)
        outputs = []
        for chunk in zip(*(tensor.split(self.lengths) for tensor in (query, key, value)), strict=True):
            mask = self.latency_block_size and latency_mask(len(chunk[0]), self.latency_block_size, query.device)
            one_query, one_key, one_value = (tensor.transpose(0, 1)[None] for tensor in chunk)
            if mask is None and plans_each_shape(query) and not query.requires_grad:
                attended = _attend_in_few_shapes(one_query * scale, one_key, one_value)
            else:
                attended = F.scaled_dot_product_attention(one_query, one_key, one_value, mask, scale=scale)  # type: ignore[arg-type]
            outputs.append(attended[0].transpose(0, 1))
        return torch.cat(outputs)


@torch.compiler.disable
def packed_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    *,
    packed_layout: Any,
    scaling: float,
    softcap: float | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """(1, heads, tokens, head width) each -> (1, tokens, heads, head width)."""
    # Under autocast, rotary embeddings leave queries and keys wider than values.
    query, key, value = (tensor[0].transpose(0, 1).to(value.dtype) for tensor in (query, key, value))
    with torch.autocast(query.device.type, enabled=False):
        return packed_layout.attend(module, query, key, value, scaling, softcap)[None], None


transformers.AttentionInterface.register(PACKED_ATTENTION, packed_attention)
