"""Cross-entropy and distillation, worked through the tokens in chunks so that a batch's logits never exist at once."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

# Logits per chunk. A GPU needs larger products to run at full speed.
CHUNK_ELEMENTS = {"cpu": 1 << 23, "cuda": 1 << 25}

Head = Callable[[torch.Tensor], torch.Tensor]
ChunkLoss = Callable[[torch.Tensor, slice], torch.Tensor]


def cross_entropy(targets: torch.Tensor) -> ChunkLoss:
    def loss(logits: torch.Tensor, part: slice) -> torch.Tensor:
        flat = F.cross_entropy(logits.flatten(0, -2).float(), targets[part].flatten(), reduction="none")
        return flat.view(logits.shape[:-1])

    return loss


class _Divergence(torch.autograd.Function):
    """KL(teacher || student) per token. Its gradient has a closed form, which saves half the passes over the logits."""

    @staticmethod
    def forward(ctx: Any, student_logits: torch.Tensor, teacher_logits: torch.Tensor, temperature: float) -> Any:
        teacher = F.log_softmax(teacher_logits.float() / temperature, dim=-1)
        student = F.log_softmax(student_logits.float() / temperature, dim=-1)
        wanted = teacher.exp()
        divergence = teacher.sub_(student).mul_(wanted).sum(-1)
        ctx.temperature = temperature
        ctx.save_for_backward(student.exp_().sub_(wanted))
        return divergence

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> Any:
        return ctx.saved_tensors[0] * (upstream / ctx.temperature)[..., None], None, None


def distillation(teacher_states: torch.Tensor, teacher_head: Head, temperature: float) -> ChunkLoss:
    def loss(logits: torch.Tensor, part: slice) -> torch.Tensor:
        with torch.no_grad():
            teacher_logits = teacher_head(teacher_states[part])
        if teacher_logits.shape[-1] != logits.shape[-1]:  # the longer table ends in padding
            shared = min(teacher_logits.shape[-1], logits.shape[-1])
            logits, teacher_logits = logits[..., :shared], teacher_logits[..., :shared]
        return _Divergence.apply(logits, teacher_logits, temperature)

    return loss


@dataclass(frozen=True)
class ChunkedHead:
    """Turns final hidden states into weighted sums of per-token losses."""

    head: Head
    head_trains: bool
    vocab_size: int

    def loss(self, states: torch.Tensor, weights: torch.Tensor, per_token: ChunkLoss) -> torch.Tensor:
        """(tokens, width) and (tokens, sums) -> (sums,). Only the gradient of the sums' total is right."""
        most = max(CHUNK_ELEMENTS.get(states.device.type, CHUNK_ELEMENTS["cuda"]) // self.vocab_size, 1)
        size = -(-len(states) // -(-len(states) // most))  # equal chunks, as a short last one is slow
        parts = [slice(start, start + size) for start in range(0, len(states), size)]

        def chunk_loss(chunk: torch.Tensor, part: slice) -> torch.Tensor:
            return (per_token(self.head(chunk), part)[..., None] * weights[part]).flatten(0, -2).sum(0)

        if not (torch.is_grad_enabled() and states.requires_grad):
            return torch.stack([chunk_loss(states[part], part) for part in parts]).sum(0)
        if self.head_trains:
            return torch.stack([checkpoint(chunk_loss, states[part], part, use_reentrant=False) for part in parts]).sum(
                0
            )
        # With a frozen head, each chunk's gradient is taken at once, so its logits are neither kept nor recomputed.
        losses, gradients = [], []
        for part in parts:
            chunk = states[part].detach().requires_grad_()
            loss = chunk_loss(chunk, part)
            gradients.append(torch.autograd.grad(loss.sum(), chunk)[0])
            losses.append(loss.detach())
        carrier = (states.float() * torch.cat(gradients)).sum()
        return torch.stack(losses).sum(0) + (carrier - carrier.detach()) / weights.shape[-1]
