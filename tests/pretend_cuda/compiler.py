"""torch.compile without Triton.

All runs as on a GPU up to the last stage: tracing, Inductor's decompositions, and its choice of what to keep for the
backward pass. The graphs are then run operator by operator. Where only shapes are kept, Inductor also lowers them and
fuses them for Triton, and the ledger gets the kernels of that schedule.
"""

import copy
import functools
import operator
from unittest import mock

import sympy
import torch
import torch._inductor.compile_fx as inductor
from torch import fx
from torch._inductor import scheduler
from torch._inductor.debug import DebugContext
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V

from tests.pretend_cuda.ledger import note_kernel
from tests.pretend_cuda.library import keeps_only_shapes, uncounted

_aten = torch.ops.aten
_LIBRARY_CALLS = {_aten.mm.default, _aten.addmm.default, _aten.bmm.default, _aten.convolution.default}
_stock_compile = inductor.compile_fx


def _bytes_of(kernel, graph):
    """What a kernel reads and writes, in the graph's symbols. What it alone uses stays in registers."""
    members, total = set(kernel.get_nodes()), sympy.Integer(0)
    uses = [*kernel.read_writes.reads, *kernel.read_writes.writes]
    for name in {use.name for use in uses}:
        made = graph.scheduler.name_to_buf.get(name)
        if made and made.defining_op in members and {user.node for user in made.users} <= members:
            continue
        touched = sum(use.get_numel() for use in uses if use.name == name)
        total += sympy.Min(touched, graph.get_numel(name)) * graph.get_dtype(name).itemsize
    return total


def _fused_kernels(module, inputs, is_inference, is_backward):
    """Each one's bytes."""
    module, shapes = copy.deepcopy(module), inductor.shape_env_from_inputs(inputs)
    inductor.view_to_reshape(module)
    with torch.no_grad():
        fake_mode = inductor.fake_tensor_prop(module, inputs)
    inductor._recursive_record_original_output_strides(module)
    with V.set_fake_mode(fake_mode), mock.patch.object(scheduler, "has_triton", lambda: True):
        inductor._recursive_post_grad_passes(module, is_inference=is_inference)
        graph = GraphLowering(module, inputs, shapes, is_inference=is_inference, is_backward=is_backward)
        graph.freeze_runtime_asserts()
        with V.set_graph_handler(graph), V.set_extern_kernel_nodes([]), DebugContext():
            graph.run(*inputs)
            graph.init_wrapper_code()
            graph._update_scheduler()
            fused = (scheduler.SchedulerNode, scheduler.FusedSchedulerNode)
            return [_bytes_of(node, graph) for node in graph.scheduler.nodes if isinstance(node, fused)]


def _is_library_call(node):
    return node.target in _LIBRARY_CALLS or getattr(node.target, "namespace", None) == "ultravox"


def _is_fused(node):
    if node.target is operator.getitem:
        return _is_fused(node.args[0])
    is_operator = isinstance(node.target, torch._ops.OpOverload) and isinstance(node.meta["val"], torch.Tensor | tuple)
    return is_operator and not (node.target.is_view or _is_library_call(node))


class _ShapesOnly(fx.Interpreter):
    """Of the fused operators' results, only those get memory that leave their kernel."""

    def __init__(self, module, kernels):
        super().__init__(module)
        self.kernels, self.stored, self.extra_traceback = kernels, set(), False
        for node in reversed(module.graph.nodes):
            if node.op == "output" or _is_library_call(node) or (node in self.stored and not _is_fused(node)):
                self.stored.update(node.all_input_nodes)
        self.evaluate = functools.cache(lambda term, sizes: int(sympy.sympify(term).xreplace(dict(sizes))))

    def _number(self, size):
        return self.evaluate(size.node.expr, self.sizes) if isinstance(size, torch.SymInt) else size

    def run_node(self, node):
        value = node.meta.get("val")
        if node.op != "call_function" or _is_library_call(node):
            return super().run_node(node)
        if node not in self.stored:
            return None
        if not _is_fused(node):
            return super().run_node(node)
        shape, strides = (list(map(self._number, sizes)) for sizes in (value.shape, value.stride()))
        return torch.empty_strided(shape, strides, dtype=value.dtype, device=value.device)

    def __call__(self, inputs):
        sizes = {}
        for node, given in zip(self.graph.find_nodes(op="placeholder"), inputs, strict=True):
            value = node.meta.get("val")
            pairs = zip(value.shape, given.shape, strict=True) if isinstance(given, torch.Tensor) else [(value, given)]
            sizes |= {size.node.expr: number for size, number in pairs if isinstance(size, torch.SymInt)}
        self.sizes, given = tuple(sizes.items()), None
        for size in self.kernels:
            note_kernel("fused", self.evaluate(size, self.sizes))
        return self.boxed_run(inputs)


def _last_stage(module, inputs, is_inference=False, is_backward=False, **_):
    shapes_only = keeps_only_shapes() and _ShapesOnly(module, _fused_kernels(module, inputs, is_inference, is_backward))

    def run(given):
        if shapes_only:
            return shapes_only(given)
        note_kernel("compiled graph", 0)
        with uncounted():
            return module(*given)

    run._boxed_call = True
    return run


def _compile(module, inputs, **options):
    if not any(isinstance(one, torch.Tensor) and one.is_cuda for one in inputs):
        return _stock_compile(module, inputs, **options)
    # Pattern matching takes long to set up, and times products on the device. The cache would keep our stand-in.
    with (
        torch._inductor.config.patch(pattern_matcher=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        return _stock_compile(module, inputs, **{"inner_compile": _last_stage} | options)


def install():
    inductor.compile_fx = _compile
