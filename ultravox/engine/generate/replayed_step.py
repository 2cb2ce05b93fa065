"""A GPU takes a step of generation in less time than the host needs to launch it, so the step is a CUDA graph."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ultravox.engine.kernels.checking import passes_check


class ReplayedStep:
    """Calls `step` once, and from then on replays it. Each result overwrites the one before."""

    def __init__(self, step: Callable[[torch.Tensor], Any]) -> None:
        self._step = step
        self._indices: Any = None
        self._graph: Any = None
        self._is_right: bool | None = None

    def _replay(self, indices: torch.Tensor) -> Any:
        if self._graph is None:
            # Not torch.cuda.graph, which empties the allocator's cache each time.
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.stream(_capture_stream(indices.device)):
                self._graph.capture_begin(capture_error_mode="thread_local")
                try:
                    self._result = self._step(self._indices)
                finally:
                    self._graph.capture_end()
        self._indices.copy_(indices)
        self._graph.replay()
        return self._result

    def __call__(self, indices: torch.Tensor) -> Any:
        if self._indices is None:  # kernels are compiled and tuned in the first, which no graph can hold
            self._indices = indices.clone()
            return self._step(indices)
        if self._is_right is None:
            # It is captured with the first call's indices, so this also finds any of their values that it froze.
            self._is_right = passes_check("a CUDA graph", self._replay, self._step, [indices])
        return (self._replay if self._is_right else self._step)(indices)


@functools.cache
def _capture_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)
