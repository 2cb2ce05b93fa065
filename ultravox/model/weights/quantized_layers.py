"""Frozen linear layers whose weights are held in 4 or 8 bits, and unpacked for each use.

Weights and scales both have a row for each output, so a rank's shard is quantized exactly as the whole would be.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ultravox.model.input_errors import InputError, require

NF4, QAT, INTEGERS = "nf4", "qat", "int"
SCALE_DTYPE = torch.bfloat16


def in_whole_groups(weight: torch.Tensor, group_size: int) -> torch.Tensor:
    """Zeros fill the last group of each row. They change no scale."""
    return F.pad(weight, (0, -weight.shape[1] % group_size)) if weight.shape[1] % group_size else weight


def scaled(integers: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return integers.to(dtype).unflatten(1, (scales.shape[1], -1)).mul_(scales.to(dtype)[..., None]).flatten(1)


def in_compute_dtype(inputs: torch.Tensor) -> torch.Tensor:
    device = inputs.device.type
    return inputs.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else inputs


class _PackedProduct(torch.autograd.Function):
    """Unpacks again for the backward pass, so that no unpacked weight outlives its product."""

    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, weight: torch.Tensor, scales: torch.Tensor, layer: Any) -> Any:
        ctx.save_for_backward(weight, scales)
        ctx.layer = layer
        return F.linear(inputs, layer.unpack(weight, scales, inputs.dtype))

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> Any:
        return upstream @ ctx.layer.unpack(*ctx.saved_tensors, upstream.dtype), None, None, None


class PackedLinear(nn.Linear):
    """Takes the place of `layer`. Its tensors are on the meta device until `adopt` gives it real ones."""

    def __init__(self, layer: nn.Linear, bits: int, group_size: int, scale_dtype: Any) -> None:
        rows, dtype = layer.out_features, layer.weight.dtype
        super().__init__(layer.in_features, rows, layer.bias is not None, "meta", dtype)
        self.bits, self.group_size, groups = bits, group_size, -(-layer.in_features // group_size)
        # Never as 16-bit floats: FSDP's copy on CUDA rewrites any of those that looks like NaN.
        packed = torch.empty(rows, groups * group_size * bits // 8, dtype=torch.uint8, device="meta")
        self.weight = nn.Parameter(packed, requires_grad=False)
        self.scales = nn.Parameter(torch.empty(rows, groups, dtype=scale_dtype, device="meta"))
        self.requires_grad_(False)

    def read(self, stored: Mapping[str, Any], key: str, rows: slice, device: Any) -> dict[str, torch.Tensor]:
        """Some rows of this layer's tensors, from the lazy ones whose names begin with `key`."""
        return {name: stored[f"{key}.{name}"][rows].to(device, own.dtype) for name, own in self.named_parameters()}

    def adopt(self, tensors: Mapping[str, torch.Tensor]) -> "PackedLinear":
        for name, tensor in tensors.items():
            setattr(self, name, nn.Parameter(tensor, requires_grad=False))
        return self

    def unpack(self, weight: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        raise NotImplementedError

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        outputs = _PackedProduct.apply(in_compute_dtype(inputs), self.weight, self.scales, self)
        return outputs if self.bias is None else outputs + self.bias.to(outputs.dtype)


class IntLinear(PackedLinear):
    """Symmetric integers, offset to be positive. In 4 bits, a row's first half is the low nibbles."""

    def __init__(self, layer: nn.Linear, bits: int, group_size: int) -> None:
        super().__init__(layer, bits, group_size, SCALE_DTYPE)

    def pack(self, integers: torch.Tensor) -> torch.Tensor:
        positive = integers.view(torch.uint8) + 2 ** (self.bits - 1)
        low, high = positive.chunk(2, dim=1)
        return low | high << 4 if self.bits == 4 else positive

    def integers(self, weight: torch.Tensor) -> torch.Tensor:
        positive = torch.cat([weight & 15, weight >> 4], dim=1) if self.bits == 4 else weight
        return (positive - 2 ** (self.bits - 1)).view(torch.int8)

    def unpack(self, weight: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return scaled(self.integers(weight), scales, dtype)[:, : self.in_features]


class NF4Linear(PackedLinear):
    """bitsandbytes' NF4, through its kernels alone: its own layer repacks weights on some CPUs and loses gradients.

    A scale is its group's largest weight, so the model's dtype holds it exactly.
    """

    def __init__(self, layer: nn.Linear, group_size: int) -> None:
        super().__init__(layer, 4, group_size, layer.weight.dtype)
        require("bitsandbytes", "NF4")  # registers the kernels

    def read(self, stored: Mapping[str, Any], key: str, rows: slice, device: Any) -> dict[str, torch.Tensor]:
        weight = in_whole_groups(stored[f"{key}.weight"][rows].to(device), self.group_size).contiguous()
        packed, scales = torch.ops.bitsandbytes.quantize_4bit.default(weight, self.group_size, NF4, torch.uint8)
        tensors = {
            "weight": packed.view(len(weight), weight.shape[1] // 2),
            "scales": scales.view(len(weight), self.scales.shape[1]).to(self.scales.dtype),
        }
        if self.bias is not None:
            tensors["bias"] = stored[f"{key}.bias"][rows].to(device, self.bias.dtype)
        return tensors

    def unpack(self, weight: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        packed, shape = weight.view(-1, 1), (len(scales), scales.shape[1] * self.group_size)
        unpack = torch.ops.bitsandbytes.dequantize_4bit.default
        return unpack(packed, scales.float().flatten(), self.group_size, NF4, shape, dtype)[:, : self.in_features]


def packed_layer(layer: nn.Linear, quantization: Mapping[str, Any]) -> PackedLinear:
    if quantization["mode"] == NF4:
        return NF4Linear(layer, quantization["group_size"])
    return IntLinear(layer, quantization["bits"], quantization["group_size"])


def is_packed(quantization: Mapping[str, Any] | None) -> bool:
    return quantization is not None and quantization["mode"] in (NF4, INTEGERS)


def stored_key(name: str, layer: nn.Linear, stored: Mapping[str, Any]) -> str:
    """A layer's name in its file, where a multimodal model may have put another prefix before the list of layers."""
    if f"{name}.weight" in stored:
        return name
    parts = name.split(".")
    number = next(place for place, part in enumerate(parts) if part.isdigit())
    ending, shape = "." + ".".join([*parts[number - 1 :], "weight"]), [layer.out_features, layer.in_features]
    found = [key for key, tensor in stored.items() if f".{key}".endswith(ending) and tensor.get_shape() == shape]
    if len(found) != 1:
        raise InputError(f"text_model cannot be quantized as it loads: its files hold no single tensor for {name}.")
    return found[0].removesuffix(".weight")
