"""Quantization-aware training: linear layers that compute with their weights rounded to a few bits, through torchao."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ultravox.model.input_errors import require
from ultravox.model.weights.lora_adapters import as_loaded
from ultravox.model.weights.quantized_layers import SCALE_DTYPE, in_compute_dtype, in_whole_groups, scaled


def round_to_integers(weight: torch.Tensor, bits: int, group_size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Symmetric integers, in rows of whole groups, and each group's scale. The scales follow from the weight alone."""
    torchao = require("torchao.quantization", "Rounding weights to integers", "torchao")
    weight, block = in_whole_groups(weight.float(), group_size), (1, group_size)
    limits = -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
    scales, zeros = torchao.choose_qparams_affine(
        weight, torchao.MappingType.SYMMETRIC, block, torch.int8, *limits, eps=1e-9, scale_dtype=SCALE_DTYPE
    )
    integers = torchao.quantize_affine(weight, block, scales.float(), zeros, torch.int8, *limits)
    return integers, scales.view(len(weight), -1)


def rounded(weight: torch.Tensor, bits: int, group_size: int, dtype: torch.dtype) -> torch.Tensor:
    return scaled(*round_to_integers(weight, bits, group_size), dtype)[:, : weight.shape[1]]


class _StraightThrough(torch.autograd.Function):
    """The gradient passes the rounding unchanged. Rounding again for it keeps a sharded LLM from piling up whole."""

    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, layer: Any, *factors: torch.Tensor) -> Any:
        ctx.save_for_backward(inputs if any(ctx.needs_input_grad[2:]) else None, *factors)
        ctx.layer = layer
        return F.linear(inputs, layer.rounded_weight(factors, inputs.dtype))

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> Any:
        (inputs, *factors), layer, needs = ctx.saved_tensors, ctx.layer, ctx.needs_input_grad
        of_inputs = upstream @ layer.rounded_weight(factors, upstream.dtype) if needs[0] else None
        gradients: list[torch.Tensor | None] = [None] * len(factors)
        if inputs is not None:
            inputs, upstream = inputs.flatten(0, -2), upstream.flatten(0, -2)
            if needs[2]:
                gradients[0] = upstream.T @ inputs
            if any(needs[3:]):
                down, up = (factor.to(inputs.dtype) for factor in factors[1:])
                gradients[1:] = (
                    (upstream @ up).T @ inputs * layer.scaling,
                    upstream.T @ (inputs @ down.T) * layer.scaling,
                )
        return of_inputs, None, *gradients


class RoundedLinear(nn.Module):
    """Takes the place of a linear layer, or of peft's adapter around one, and keeps the names of its tensors.

    What is rounded is the merged weight, so an export is the model that was trained.
    """

    def __init__(self, layer: Any, bits: int, group_size: int) -> None:
        super().__init__()
        self.base_layer, self.bits, self.group_size = getattr(layer, "base_layer", layer), bits, group_size
        self.has_adapter = hasattr(layer, "lora_A")
        if self.has_adapter:
            self.lora_A, self.lora_B, self.scaling = layer.lora_A, layer.lora_B, layer.scaling["default"]
        # peft's name for the switch by which the teacher runs the layer as it was loaded.
        self._disable_adapters = False
        self.held: dict[torch.dtype, torch.Tensor] | None = None

    @property
    def weight(self) -> torch.Tensor:
        return self.base_layer.weight

    @property
    def factors(self) -> list[torch.Tensor]:
        adapter = [self.lora_A["default"].weight, self.lora_B["default"].weight] if self.has_adapter else []
        return [self.weight, *adapter]

    def merged_weight(self, factors: Any) -> torch.Tensor:
        """From bfloat16 factors, so that the same integers result whatever dtype the model is loaded in."""
        weight, *adapter = (factor.detach().bfloat16().float() for factor in factors)
        return weight.addmm_(adapter[1], adapter[0], alpha=self.scaling) if adapter else weight

    def rounded_weight(self, factors: Any, dtype: torch.dtype) -> torch.Tensor:
        held = {} if self.held is None else self.held
        if dtype not in held:
            with torch.autocast(factors[0].device.type, enabled=False):
                held[dtype] = rounded(self.merged_weight(factors), self.bits, self.group_size, dtype)
        return held[dtype]

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        if self._disable_adapters:
            return self.base_layer(inputs)
        outputs, bias = _StraightThrough.apply(in_compute_dtype(inputs), self, *self.factors), self.base_layer.bias
        return outputs if bias is None else outputs + bias.to(outputs.dtype)


def left_unrounded(llm: nn.Module) -> contextlib.AbstractContextManager[None]:
    """For a pass that need not pay for rounding every weight."""
    return as_loaded([part for part in llm.modules() if isinstance(part, RoundedLinear)])


@contextlib.contextmanager
def rounding_once(llm: nn.Module) -> Iterator[None]:
    """Keep the rounded weights while a reply is generated. Sharded layers do not, as they would add up to the LLM."""
    layers = [
        part for part in llm.modules() if isinstance(part, RoundedLinear) and not hasattr(part.weight, "to_local")
    ]
    for layer in layers:
        layer.held = {}
    try:
        yield
    finally:
        for layer in layers:
            layer.held = None
