"""Linear layers whose weights stay in the layout that oneDNN multiplies by, for a CPU that only answers.

torch lays a bfloat16 weight out anew for every product, and so does MKL a float32 one on AMD's CPUs. With the few rows
of a generation step, that is up to half of the product's time. The backward pass needs another layout, so training
cannot do this without a second copy.
"""

from typing import Any

import torch
from torch import nn

from ultravox.engine.kernels.frozen_products import leave_the_file
from ultravox.runtime.hardware import device_name, has_native_bfloat16

_TYPICAL_ROWS = 16

_LIBRARY = torch.library.Library("ultravox", "FRAGMENT")
_LIBRARY.define("blocked_product(Tensor rows, Tensor holder, Tensor? bias) -> Tensor")


def _product(rows: torch.Tensor, holder: Any, bias: torch.Tensor | None) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(rows, holder.blocked, bias, "none", [], "")


_LIBRARY.impl("blocked_product", _product, "CompositeExplicitAutograd")
torch.library.register_fake(
    "ultravox::blocked_product", lambda rows, holder, _: rows.new_empty(*rows.shape[:-1], len(holder))
)


class BlockedLinear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.bias = linear.bias
        # Compiled code cannot take oneDNN's own tensor, so an empty one carries it.
        holder: Any = linear.weight.new_empty(linear.out_features, 0)
        holder.blocked = torch.ops.mkldnn._reorder_linear_weight(linear.weight, _TYPICAL_ROWS)
        self.holder = holder

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        product = torch.ops.ultravox.blocked_product if torch.compiler.is_compiling() else _product
        return product(hidden.to(self.holder.dtype), self.holder, self.bias)


def has_blocked_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    return (
        "AMD" in device_name("cpu")
        if dtype == torch.float32
        else dtype == torch.bfloat16 and has_native_bfloat16("cpu")
    )


def block_projections(llm: nn.Module, dtype: torch.dtype) -> None:
    """Swaps the layers of attention and the MLPs, under their adapters too. The head may share the embeddings."""
    for name in [name for name, part in llm.named_modules() if type(part) is nn.Linear]:
        linear: Any = llm.get_submodule(name)
        if name.removesuffix(".base_layer").endswith("_proj") and linear.weight.dtype == dtype:
            llm.set_submodule(name, BlockedLinear(linear))
    leave_the_file(llm)
