"""Reads LLMs that are published in FP8 or MXFP4 as plain floats, lazily, so that a rank widens only its own slices."""

import re
from dataclasses import dataclass
from typing import Any

import torch

from ultravox.model.input_errors import InputError

_WIDENED = ("fp8", "fbgemm_fp8", "mxfp4", "compressed-tensors float-quantized")
_SCALE_SUFFIXES = ("_scale_inv", "_scale")
_WEIGHT_SCALE = re.compile(r"\.(weight_scale(_inv|_2)?|qscale_weight)$|_proj_scale(_inv)?$")
# These are for rounding activations and the cache, which stay wide here.
_ACTIVATION_SCALE = re.compile(r"[._](activation_scale|input_scale_ub)$|\.(input|k|v|kv)_scale$")


def declared_quantization(config: Any) -> dict[str, Any]:
    """The quantization_config in a backbone's own config.json. Empty if it has none."""
    found = (getattr(part, "quantization_config", None) for part in (config, config.get_text_config(decoder=True)))
    return dict(next(filter(None, found), {}))


def format_name(declared: dict[str, Any]) -> str | None:
    if not declared:
        return None
    method = declared.get("quant_method", "bitsandbytes")  # the oldest configs name no method
    method = getattr(method, "value", method)
    if method != "compressed-tensors":
        return method
    return f"{method} {declared.get('format')}{' with transforms' if declared.get('transform_config') else ''}"


def is_widened(declared: dict[str, Any]) -> bool:
    return format_name(declared) in _WIDENED


def is_weight_scale(name: str) -> bool:
    return bool(_WEIGHT_SCALE.search(name))


def _slices(index: Any, axes: int) -> tuple[slice, ...]:
    given = () if index is Ellipsis else index if isinstance(index, tuple) else (index,)
    return (*given, *[slice(None)] * (axes - len(given)))


@dataclass(frozen=True)
class _Float8Weight:
    """Each of `scales` multiplies a block of the values, of the size in `block`."""

    values: Any
    scales: Any
    grid: list[int]
    block: list[int]
    dtype: torch.dtype

    def get_shape(self) -> list[int]:
        return self.values.get_shape()

    def __getitem__(self, index: Any) -> torch.Tensor:
        index, scales = _slices(index, len(self.block)), self.scales[...].reshape(self.grid)
        # A byte is a power of two, as in MXFP8.
        scales = torch.exp2(scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()
        for axis, (length, size, part) in enumerate(zip(self.get_shape(), self.block, index, strict=True)):
            if self.grid[axis] > 1:
                scales = scales.index_select(axis, torch.arange(length, device="cpu")[part] // size)
        return self.values[index].float().mul_(scales).to(self.dtype)


@dataclass(frozen=True)
class _Mxfp4Experts:
    """gpt-oss's layout: `blocks` is (experts, outputs, groups, 16), and the weight is (experts, inputs, outputs)."""

    blocks: Any
    scales: Any
    dtype: torch.dtype

    def get_shape(self) -> list[int]:
        experts, outputs, groups, pairs = self.blocks.get_shape()
        return [experts, groups * pairs * 2, outputs]

    def __getitem__(self, index: Any) -> torch.Tensor:
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        experts, *rest = _slices(index, 3)
        weight = convert_moe_packed_tensors(self.blocks[experts], self.scales[experts], dtype=self.dtype)
        return weight[(slice(None), *rest)]


def _float8_weight(values: Any, scales: Any, declared: dict[str, Any], dtype: torch.dtype) -> _Float8Weight | None:
    """None if the scales' shape does not say which values each one is for."""
    shape, grid = values.get_shape(), scales.get_shape()
    if grid not in ([], shape[:1], [1]) and len(grid) != len(shape):
        return None
    grid = [*grid, *[1] * (len(shape) - len(grid))]
    groups = (declared.get("config_groups") or {}).values()
    stated = [declared.get("weight_block_size"), *((one.get("weights") or {}).get("block_structure") for one in groups)]
    # The stated size comes first, as the last block may be a part of one.
    options = [[1] * (len(shape) - 2) + list(block) for block in stated if block]
    options.append([length // count if length % count == 0 else 0 for length, count in zip(shape, grid, strict=True)])
    for block in options:
        if all(block) and [-(-length // size) for length, size in zip(shape, block, strict=False)] == grid:
            return _Float8Weight(values, scales, grid, block, dtype)
    return None


def widened(stored: dict[str, Any], declared: dict[str, Any], dtype: torch.dtype, owner: str) -> dict[str, Any]:
    """Lazy tensors with their scales applied. The tensors decide, as some publishers declare nothing in the config."""

    def refusal(name: str, problem: str) -> InputError:
        return InputError(
            f"{owner} is stored in a layout of {format_name(declared) or 'scaled weights'} that cannot be read: "
            f"{name} {problem}. Use the model's bfloat16 release."
        )

    weights = dict(stored)
    for name, tensor in stored.items():
        plain = name.removesuffix("_blocks")
        if plain != name and f"{plain}_scales" in stored and len(tensor.get_shape()) == 4:
            weights[plain] = _Mxfp4Experts(weights.pop(name), weights.pop(f"{plain}_scales"), dtype)
        elif tensor.get_dtype().startswith(("F8_E4", "F8_E5")) and not is_weight_scale(name):
            if scale := next((name + suffix for suffix in _SCALE_SUFFIXES if name + suffix in stored), None):
                weights[name] = _float8_weight(tensor, weights.pop(scale), declared, dtype)
                if weights[name] is None:
                    raise refusal(scale, f"has shape {stored[scale].get_shape()}, which fits no blocks of its weight")
            elif declared:
                raise refusal(name, "has no scales under a known name")
    if unused := [name for name in weights if is_weight_scale(name)]:
        raise refusal(unused[0], "belongs to no FP8 weight")
    return {name: tensor for name, tensor in weights.items() if not (declared and _ACTIVATION_SCALE.search(name))}
