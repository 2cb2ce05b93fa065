"""Holds each fast GPU kernel to the plain one before it is used, as no test can run them on every GPU and driver."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ultravox.model.input_errors import first_line

log = logging.getLogger(__name__)

Function = Callable[..., Sequence[Any]]

# A share of a row's length plus the mean row's. Rounding alone stays several times under it.
_TOLERANCES = {torch.bfloat16: 2.5e-2, torch.float16: 5e-3, torch.float32: 5e-4}


def _is_close(found: torch.Tensor, wanted: torch.Tensor, tolerance: float) -> torch.Tensor:
    """Row by row, so that a fault in one token shows. Where the plain kernel overflows, anything is allowed."""
    gaps, sizes = (
        torch.linalg.vector_norm(torch.atleast_2d(values.where(wanted.isfinite(), 0)), dim=-1, dtype=torch.float32)
        for values in (found - wanted, wanted)
    )
    return (gaps <= tolerance * (sizes + sizes.mean())).all()


def _results(function: Function, inputs: Sequence[Any]) -> list[torch.Tensor]:
    """Its outputs, and its inputs' gradients. The caller's graph is left as it is."""
    inputs = [one.detach().requires_grad_() if getattr(one, "requires_grad", False) else one for one in inputs]
    outputs = [one for one in function(*inputs) if isinstance(one, torch.Tensor) and one.is_floating_point()]
    if not (graded := [one for one in outputs if one.requires_grad]):
        return outputs
    draws = torch.Generator(graded[0].device).manual_seed(0)
    upstream = [one.new_empty(one.shape).normal_(std=0.1, generator=draws) for one in graded]
    leaves = [one for one in inputs if getattr(one, "requires_grad", False)]
    gradients = torch.autograd.grad(graded, leaves, upstream, materialize_grads=True)
    return [*(one.detach() for one in outputs), *gradients]


def passes_check(name: str, fast: Function, plain: Function, inputs: Sequence[Any]) -> bool:
    """Whether `fast` gives the outputs and the gradients of `plain`. If not, the log says so."""
    wanted = _results(plain, inputs)
    dtypes = [one.dtype for one in (*inputs, *wanted) if isinstance(one, torch.Tensor)]
    tolerance, fault = max(_TOLERANCES.get(dtype, 0) for dtype in dtypes), "gives other results than the plain code"
    try:
        pairs = zip(_results(fast, inputs), wanted, strict=True)
        if torch.stack([_is_close(*pair, tolerance) for pair in pairs]).all():
            return True
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # each toolchain and driver raises its own
        fault = f"fails ({first_line(getattr(error, 'inner_exception', error))})"
    log.warning("Self-check: on this GPU, %s %s. The plain code is used, and is slower.", name, fault)
    return False


class CheckedGraph:
    """Compiles a graph and checks it on its first inputs. Graphs hold no collective, so ranks need not agree."""

    def __init__(self, plain: Function, compile_it: Callable[[], Function]) -> None:
        self._plain = plain
        self._chosen: Function | None = None
        self._error: Exception | None = None
        try:
            self._fast = compile_it()
        except Exception as error:
            self._error = error

    def _run_fast(self, *inputs: Any) -> Sequence[Any]:
        if self._error:
            raise self._error
        return self._fast(*inputs)

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        if self._chosen is None:
            is_right = passes_check("a compiled graph", self._run_fast, self._plain, inputs)
            self._chosen = self._fast if is_right else self._plain
        return self._chosen(*inputs)
