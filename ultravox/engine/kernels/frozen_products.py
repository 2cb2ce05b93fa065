"""How frozen linear layers multiply in compiled code: by the faster library, and as one where they share an input.

The weights of q, k and v, or gate and up, are made neighbours in memory, so that there is no second copy, and each
keeps its name and its shape.
"""

import collections
import itertools
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn

from ultravox.runtime.hardware import device_name

_SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))

_LIBRARY = torch.library.Library("ultravox", "FRAGMENT")
_LIBRARY.define("frozen_product(Tensor rows, Tensor[] weights, bool backward) -> Tensor")

# torch gives float32 products to MKL, which runs at half of oneDNN's rate on AMD's AVX-512.
_MKL_IS_SLOW = torch.backends.mkldnn.is_available() and all(word in device_name("cpu") for word in ("AMD", "AVX512"))


def prefers_onednn(device: torch.device, dtype: torch.dtype) -> bool:
    return _MKL_IS_SLOW and device.type == "cpu" and dtype == torch.float32


def place_side_by_side(layer: nn.Module) -> None:
    for part, names in itertools.product(layer.children(), _SIBLINGS):
        linears = [getattr(child, "base_layer", child) for child in (getattr(part, name, None) for name in names)]
        weights: list[Any] = [linear.weight for linear in linears if type(linear) is nn.Linear]
        weights = [weight for weight in weights if not weight.requires_grad]
        if len(weights) > 1 and _as_one(weights) is None:
            for weight, rows in zip(weights, torch.cat(weights).split([len(one) for one in weights]), strict=True):
                weight.data = rows


def leave_the_file(llm: nn.Module) -> None:
    """Weights load as views of a mapped file. While any is one, the pages of those that were moved stay resident."""
    for weight in llm.parameters():
        if weight.is_cpu and not weight.untyped_storage().resizable():
            weight.data = weight.data.clone()


def _as_one(weights: list[torch.Tensor]) -> torch.Tensor | None:
    """The neighbours as one matrix, if that is what they are."""
    first, rows = weights[0], sum(weight.shape[0] for weight in weights)
    touching = all(one.data_ptr() + one.nbytes == other.data_ptr() for one, other in itertools.pairwise(weights))
    if touching and first.untyped_storage().data_ptr() == weights[-1].untyped_storage().data_ptr():
        return first.as_strided((rows, first.shape[1]), first.stride())
    return None


def _product(rows: torch.Tensor, weights: list[torch.Tensor], backward: bool) -> torch.Tensor:
    joined = _as_one(weights)
    joined = torch.cat(weights) if joined is None else joined  # a family that calls them in another order
    joined = joined.T if backward else joined
    if prefers_onednn(rows.device, rows.dtype):
        return torch.ops.mkldnn._linear_pointwise(rows, joined, None, "none", [], "")
    return torch.mm(rows, joined.T)


def _shape(rows: torch.Tensor, weights: list[torch.Tensor], backward: bool) -> torch.Tensor:
    return rows.new_empty(rows.shape[0], weights[0].shape[1] if backward else sum(one.shape[0] for one in weights))


def _keep(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs[1])


def _gradient(ctx: Any, upstream: torch.Tensor) -> Any:
    weights = list(ctx.saved_tensors)
    return torch.ops.ultravox.frozen_product(upstream, weights, True), [None] * len(weights), None


_LIBRARY.impl("frozen_product", _product, "CompositeExplicitAutograd")
torch.library.register_fake("ultravox::frozen_product", _shape)
torch.library.register_autograd("ultravox::frozen_product", _gradient, setup_context=_keep)


def _frozen_weight(node: fx.Node) -> Any:
    if node.target is not F.linear or node.kwargs:
        return None
    weight: Any = node.args[1]
    value = weight.meta.get("example_value")
    frozen = weight.op == "placeholder" and not value.requires_grad
    return weight if frozen and value.dtype == node.meta["example_value"].dtype else None


def rewrite_products(module: fx.GraphModule, joined: bool) -> None:
    """Rewrites a graph that torch.compile has captured, and those inside it, such as a checkpointed layer's."""
    for inner in module.children():
        if isinstance(inner, fx.GraphModule):
            rewrite_products(inner, joined)
    graph, groups = module.graph, collections.defaultdict(list)
    for node in graph.nodes:
        if _frozen_weight(node) is not None:
            groups[node.args[0] if joined else node.name].append(node)
    for nodes in groups.values():
        inputs, weights = nodes[0].args[0], [node.args[1] for node in nodes]
        values = [weight.meta["example_value"] for weight in weights]
        if len(nodes) == 1 and not prefers_onednn(values[0].device, values[0].dtype):
            continue
        with graph.inserting_before(nodes[0]):
            rows = graph.call_method("flatten", (graph.call_method("to", (inputs, values[0].dtype)), 0, -2))
            product = graph.call_function(torch.ops.ultravox.frozen_product.default, (rows, weights, False))
            product = graph.call_method("unsqueeze", (product, 0))  # a packed sequence is a batch of one
            parts = graph.call_method("split", (product, [len(value) for value in values], -1))
        for place, node in enumerate(nodes):
            with graph.inserting_before(node):
                part = graph.call_function(operator.getitem, (parts, place))
                if bias := next(iter(node.args[2:]), None):
                    part = graph.call_function(operator.add, (part, graph.call_method("to", (bias, values[0].dtype))))
            node.replace_all_uses_with(part)
            graph.erase_node(node)
    module.recompile()
