"""Counts what the host does in a step: the operators that it dispatches, and its waits for the device."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

# Each needs a tensor's values on the host. A CPU does not wait for them, but a GPU would.
_READS = {"aten::item", "aten::is_nonzero", "aten::equal"}
_SIZED_BY_VALUES = {"aten::nonzero", "aten::masked_select", "aten::_unique2"}
_COPIES_TO_THE_HOST = ("<built-in method tolist of Tensor", "<built-in method cpu of Tensor")


def _is_outermost(event: Any) -> bool:
    while event := event.cpu_parent:
        if event.name.startswith("aten::"):
            return False
    return True


@contextlib.contextmanager
def _counting(counts: dict[str, int]) -> Iterator[None]:
    on_gpu = torch.cuda.is_initialized()
    with torch.profiler.profile(with_stack=not on_gpu) as profile:  # only Python's calls show a copy to the host
        yield
    events = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CPU]
    names = [event.name for event in events]
    operators = [event.name for event in events if event.name.startswith("aten::") and _is_outermost(event)]
    would_wait = sum(name in _SIZED_BY_VALUES or name.startswith(_COPIES_TO_THE_HOST) for name in names)
    would_wait += sum(name in _READS for name in operators)
    counts["operators_per_step"] = len(operators)
    counts["host_syncs_per_step"] = names.count("cudaStreamSynchronize") if on_gpu else would_wait


@contextlib.contextmanager
def counted_step(step: int) -> Iterator[dict[str, int]]:
    """The counts from the update before `step`, counted from 1, up to its own. Counting slows those two steps."""
    counts: dict[str, int] = {}
    updates = 0
    with contextlib.ExitStack() as counting:

        def after_update(optimizer: Any, *_: Any) -> None:
            nonlocal updates
            if any(weight.grad is not None for group in optimizer.param_groups for weight in group["params"]):
                updates += 1
                counting.close()
                if updates == step - 1:
                    counting.enter_context(_counting(counts))

        with register_optimizer_step_post_hook(after_update):
            yield counts
