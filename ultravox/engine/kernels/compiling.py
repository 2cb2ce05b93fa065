"""Compiles whole layers, forward and backward, into one graph that serves every layer and every length."""

import contextlib
import copy
import dataclasses
import functools
import logging
import operator
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch._dynamo
from torch import nn

from ultravox.engine.kernels.checking import CheckedGraph
from ultravox.engine.kernels.frozen_products import place_side_by_side, rewrite_products
from ultravox.model.input_errors import first_line

log = logging.getLogger(__name__)

_FOLDER_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
_TOKENS, _LANES, _LENGTH, _SHARED = 1024, 8, 144, 48
# The axes that vary, by field, each with the size that its code is tuned for. Tuning for the first sizes met would
# give a resumed run other code than a straight one, and so other bits. torch traces with these, so they must agree.
_TYPICAL_SIZES: dict[str, tuple[int | None, ...]] = {
    "own.sources": (_LANES, _LENGTH),
    "own.filled": (_LANES, _LENGTH),
    "shared.sources": (_SHARED,),
    "opening": (None, _SHARED),
    "slots": (_TOKENS,),
    "chosen": (_TOKENS,),
    "mask": (_LANES, None, _LENGTH, _SHARED + _LENGTH),
    "ragged.keys": (_TOKENS + _LANES * _SHARED,),
    "ragged.own": (_TOKENS,),
    "query_bounds": (_LANES,),
    "key_bounds": (_LANES,),
    "longest": (_LENGTH, _SHARED + _LENGTH),
}


def leave_open(tensor: torch.Tensor, typical: Sequence[int | None]) -> torch.Tensor:
    """Compiled code takes any size on each axis for which `typical` has one."""
    if not getattr(tensor, "_dynamo_dynamic_indices", None):
        for axis, size in enumerate(typical):
            if size and tensor.shape[axis] > 1:  # torch always specialises on 1
                torch._dynamo.mark_dynamic(tensor, axis, hint_override=size)
    return tensor


def _leave_fields_open(holder: Any, name: str = "") -> None:
    for field, value in vars(holder).items():
        if field == "mask" and holder.shared is None and holder.opening is None:
            leave_open(value, (_LANES, None, _LENGTH, _LENGTH))
        elif isinstance(value, torch.Tensor):
            leave_open(value, _TYPICAL_SIZES.get(f"{name}.{field}") or _TYPICAL_SIZES.get(field, ()))
        elif dataclasses.is_dataclass(value):
            _leave_fields_open(value, field)


@torch.compiler.disable
def _leave_inputs_open(_layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    _leave_fields_open(kwargs["packed"])
    for tensor in (args[0], *kwargs.get("position_embeddings", ())):
        leave_open(tensor, (None, _TOKENS))


def _drop_copies_by_head(module: torch.fx.GraphModule) -> None:
    """Whisper copies its keys and values to lie head by head, and packed attention would only copy them back."""
    for node in module.graph.find_nodes(op="call_method", target="contiguous"):
        if node.args[0].target == "transpose" and [user.target for user in node.users] == [operator.getitem]:
            node.replace_all_uses_with(node.args[0])
            module.graph.erase_node(node)


def _inductor(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    from torch._inductor.compile_fx import compile_fx

    # The checks cost host time at every call, and the guards have already made them.
    return compile_fx(graph, inputs, config_patches={"size_asserts": False, "alignment_asserts": False})


@functools.cache  # torch compiles anew for a backend that it has not seen
def _backend(joined: bool = False) -> Callable[..., Any]:
    def backend(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        def compile_it() -> Any:
            _drop_copies_by_head(graph)
            rewrite_products(graph, joined)
            return _inductor(graph, inputs)

        on_gpu = any(isinstance(one, torch.Tensor) and one.is_cuda for one in inputs)
        return CheckedGraph(copy.deepcopy(graph), compile_it) if on_gpu else compile_it()

    return backend


_OPTIONS: dict[str, Any] = {"fullgraph": True, "dynamic": False}


def compile_layer(layer: nn.Module, joined: bool) -> Callable[..., Any]:
    """With `joined`, frozen products of one input run as one. Returns the compiled forward, which runs no hooks."""
    # All kinds of layer enter through one function of transformers, whose graphs torch counts together.
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 1024
    torch._dynamo.config.optimize_ddp = False  # it would split a layer's graph
    # transformers sets and resets a variable around attention, which a recomputed layer need not do again.
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    if joined:
        place_side_by_side(layer)
    layer.register_forward_pre_hook(_leave_inputs_open, with_kwargs=True)
    layer.compile(backend=_backend(joined), **_OPTIONS)
    forward = torch.compile(layer.forward, backend=_backend(joined), **_OPTIONS)

    def without_hooks(*args: Any, **kwargs: Any) -> Any:
        _leave_inputs_open(layer, args, kwargs)
        return forward(*args, **kwargs)

    return without_hooks


@functools.cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, backend=_backend(), **_OPTIONS)


def seconds_compiling() -> float:
    """In this process, so far."""
    return torch._dynamo.utils.calculate_time_spent()["total_wall_time"]


def keep_compiled_code(folder: Path) -> None:
    """torch's own default is a temporary folder, which a container loses. A folder that the user names stays."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    if os.environ.get(_FOLDER_VARIABLE) in (None, default_cache_dir()):
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            os.environ[_FOLDER_VARIABLE] = str(folder.absolute())
        else:
            log.warning("%s cannot be written, so compiled code is kept in %s.", folder, default_cache_dir())


def why_not_compilable(device: torch.device) -> str | None:
    """Found by trying, as a machine may lack a C++ compiler, Python's headers or Triton."""
    try:
        torch.compile(lambda values: values.exp() + 1, backend=_inductor, **_OPTIONS)(torch.ones(64, device=device))
    except Exception as error:  # each toolchain raises its own
        return first_line(getattr(error, "inner_exception", error))
    return None
