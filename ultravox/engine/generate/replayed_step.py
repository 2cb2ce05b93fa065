"""A GPU takes a step of generation in less time than the host needs to launch it, so the step is a CUDA graph."""

import functools
from collections.abc import Callable
from typing import Any

import torch


class ReplayedStep:
    """Calls `step` once, and from then on replays it. Each result overwrites the one before."""

    def __init__(self, step: Callable[[torch.Tensor], Any]) -> None:
        self.step = step
        self.indices: Any = None
        self.graph: Any = None

    def __call__(self, indices: torch.Tensor) -> Any:
        if self.indices is None:  # kernels are compiled and tuned in the first, which no graph can hold
            self.indices = indices.clone()
            return self.step(indices)
        if self.graph is None:
            # Not torch.cuda.graph, which empties the allocator's cache each time.
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.stream(_capture_stream(indices.device)):
                self.graph.capture_begin(capture_error_mode="thread_local")
                try:
                    self.result = self.step(self.indices)
                finally:
                    self.graph.capture_end()
        self.indices.copy_(indices)
        self.graph.replay()
        return self.result


@functools.cache
def _capture_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)
