"""Cross-entropy and distillation, worked through the tokens in chunks so that a batch's logits never exist at once.

Both have a gradient in closed form, so one function gives the loss and its gradient, and compiles to a few passes. The
weights that make the sums a mean come from training/step.py.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from ultravox.engine.forward.runner import Head
from ultravox.engine.kernels.compiling import compiled, leave_open
from ultravox.engine.kernels.fixed_shapes import in_fixed_size

# Logits per chunk. A GPU needs larger products to run at full speed.
CHUNK_ELEMENTS = {"cpu": 1 << 23, "cuda": 1 << 25}
# Compiled, the loss keeps no float32 copies, so a GPU can take larger chunks in the same memory.
_COMPILED_GPU_FACTOR = 2
_TYPICAL_CHUNK = 256

Terms = tuple[torch.Tensor, torch.Tensor]


def chunk_tokens(device_type: str, is_compiled: bool, vocab_size: int) -> int:
    elements = CHUNK_ELEMENTS.get(device_type, CHUNK_ELEMENTS["cuda"])
    return max(elements * (_COMPILED_GPU_FACTOR if is_compiled and device_type == "cuda" else 1) // vocab_size, 1)


def cross_entropy(logits: torch.Tensor, targets: torch.Tensor, weights: torch.Tensor) -> Terms:
    """Each token's loss, and the gradient of their weighted sum."""
    logs = logits.float().log_softmax(-1)
    is_target = torch.arange(logits.shape[-1], device=logits.device) == targets[..., None]
    gradient = (logs.exp() - is_target.float()) * weights[..., None]
    return -logs.gather(-1, targets[..., None])[..., 0], gradient.to(logits.dtype)


def divergence(logits: torch.Tensor, teacher_logits: torch.Tensor, weights: torch.Tensor, temperature: float) -> Terms:
    """Each token's KL(teacher || student), and the gradient of their weighted sum."""
    teacher = (teacher_logits.float() / temperature).log_softmax(-1)
    student = (logits.float() / temperature).log_softmax(-1)
    wanted = teacher.exp()
    losses = teacher.sub_(student).mul_(wanted).sum(-1)
    return losses, student.exp_().sub_(wanted).mul_((weights / temperature)[..., None]).to(logits.dtype)


@dataclass(frozen=True)
class Distillation:
    teacher_head: Head
    temperature: float


@dataclass(frozen=True)
class ChunkedHead:
    """Turns final hidden states into weighted sums of per-token losses."""

    head: Head
    head_trains: bool
    vocab_size: int
    is_compiled: bool = False

    def _chunk(
        self, states: torch.Tensor, wanted: torch.Tensor, weights: torch.Tensor, teacher: Distillation | None
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The logits, the weighted sums, and their total's gradient by the logits."""
        states, wanted, weights = in_fixed_size(states, wanted, weights)
        logits = self.head(states)
        if teacher:
            wanted = teacher.teacher_head(wanted)
            if wanted.shape[-1] != logits.shape[-1]:  # the longer table ends in padding
                shared = min(wanted.shape[-1], logits.shape[-1])
                logits, wanted = logits[..., :shared], wanted[..., :shared]
        terms: Callable[..., Terms] = divergence if teacher else cross_entropy
        with torch.no_grad():
            inputs = [logits.detach(), wanted.detach(), weights.sum(-1)]
            if self.is_compiled:
                inputs, terms = [leave_open(tensor, (_TYPICAL_CHUNK,)) for tensor in inputs], compiled(terms)
            losses, gradient = terms(*inputs, *([teacher.temperature] if teacher else []))
            return logits, (losses[..., None] * weights).flatten(0, -2).sum(0), gradient

    def _carrying_chunk(self, *arguments: Any) -> torch.Tensor:
        return _carrying(*self._chunk(*arguments))

    def loss(
        self, states: torch.Tensor, wanted: torch.Tensor, weights: torch.Tensor, teacher: Distillation | None = None
    ) -> torch.Tensor:
        """(tokens, width) and (tokens, sums) -> (sums,). Only the gradient of the sums' total is right.

        `wanted` is the target tokens or, with a teacher, its states.
        """
        most = chunk_tokens(states.device.type, self.is_compiled, self.vocab_size)
        count = -(-len(states) // most)  # of equal size, as a short last one is slow
        chunks = list(zip(*(tensor.tensor_split(count) for tensor in (states, wanted, weights)), strict=True))
        if not (torch.is_grad_enabled() and states.requires_grad):
            return torch.stack([self._chunk(own, goal, part, teacher)[1] for own, goal, part in chunks]).sum(0)
        if self.head_trains:
            sums = [checkpoint(self._carrying_chunk, *chunk, teacher, use_reentrant=False) for chunk in chunks]
            return torch.stack(sums).sum(0)
        # With a frozen head, each chunk's gradient is taken at once, so its logits are neither kept nor recomputed.
        losses, gradients = [], []
        for own, goal, part in chunks:
            own = own.detach().requires_grad_()
            logits, loss, gradient = self._chunk(own, goal, part, teacher)
            losses.append(loss)
            gradients += torch.autograd.grad(logits, own, gradient)
            del logits, gradient
        return _carrying(states, torch.stack(losses).sum(0), torch.cat(gradients))


def _carrying(inputs: torch.Tensor, sums: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    """`sums`, with `gradient` as their total's gradient by `inputs`."""
    carrier = (inputs.float() * gradient).sum()
    return sums + (carrier - carrier.detach()) / len(sums)
