"""One whole step: forward, backward, clip and update, with the loss a mean over the global batch."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ultravox.engine.loading.sharding import keep_gathered, whole
from ultravox.runtime.hardware import peak_memory_mb
from ultravox.runtime.phases import phase
from ultravox.runtime.ranks import Ranks
from ultravox.training.batching.batches import PassSize, RankBatch, Share
from ultravox.training.objectives.root import PassPlan


@dataclass(frozen=True)
class StepResult:
    """The same on every rank. `grad_norm` is None if it or the loss was not finite, and nothing was applied."""

    shares: list[Share]
    loss: float
    ctc_loss: float | None
    grad_norm: float | None
    peak_memory_mb: float


@dataclass(frozen=True)
class StepRunner:
    ranks: Ranks
    sharded: bool = False
    eot_loss_weight: float = 1.0
    ctc_weight: float = 0.0
    max_grad_norm: float = 0.0
    # Given a step's largest pass and its number of passes: the sharded layers that may stay gathered through it.
    kept_layers: Callable[[PassSize, int], Sequence[Any]] | None = None

    def step(self, root: Any, optimizer: Any, batch: RankBatch, loss_scale: float = 1.0) -> StepResult:
        """`root` is the training root, or DDP around it."""
        shares = self.ranks.gather(batch.share)
        tokens, replies = sum(share.tokens for share in shares), sum(share.replies for share in shares)
        labels = sum(share.labels for share in shares)
        # Here the loss is divided. DDP and FSDP average gradients over ranks, where the parts of a mean should add.
        scale = loss_scale * self.ranks.size
        loss_weights = (
            scale / max(tokens, 1),
            scale * self.eot_loss_weight / max(replies, 1),
            scale * self.ctc_weight / max(labels, 1),
        )
        losses = self.run_passes(root, batch, shares, loss_weights) / scale

        with phase("optimizer"):
            gradients = _gradients(root)
            scaled_norm = whole(torch.nn.utils.get_total_norm(gradients))
            # The step's one wait for the device. The norm is that of the global batch, so all ranks decide alike.
            of_tokens, of_ends, ctc, norm = torch.cat([losses, scaled_norm[None]]).tolist()
            reports = self.ranks.gather((of_tokens + of_ends, ctc, peak_memory_mb(self.ranks.device)))
            loss, ctc, norm = sum(one[0] for one in reports), sum(one[1] for one in reports), norm / loss_scale
            finite = math.isfinite(norm + loss)
            if finite and tokens:  # with no tokens, every row was skipped
                clipping = min(self.max_grad_norm / (norm + 1e-6), 1.0) if self.max_grad_norm else 1.0
                _multiply(gradients, clipping / loss_scale)
                optimizer.step()
            optimizer.zero_grad()
        ctc_loss = ctc / self.ctc_weight if self.ctc_weight else None
        return StepResult(shares, loss, ctc_loss, norm if finite else None, max(one[2] for one in reports))

    def run_passes(
        self, root: Any, batch: RankBatch, shares: list[Share], weights: tuple[float, float, float]
    ) -> torch.Tensor:
        """The weighted sums over this rank's tokens, its distilled ends of turn and its CTC labels, with gradients."""
        total, unwrapped = torch.zeros(3, device=self.ranks.device), getattr(root, "module", root)
        # Under FSDP every rank runs the same modules equally often. One with nothing to do runs a dummy of weight 0.
        count = max(len(share.needs) for share in shares) if self.sharded else max(len(batch.passes), 1)
        keeps = self.sharded and torch.is_grad_enabled()
        largest = PassSize.covering(share.largest for share in shares)
        kept = self.kept_layers(largest, count) if keeps and self.kept_layers else []
        for index in range(count):
            if keeps and (kept or count > 1):
                keep_gathered(root, kept, for_another_pass=index < count - 1)
            needs = [share.needs[index] for share in shares if self.sharded and index < len(share.needs)]
            real = index < len(batch.passes)
            token_weight, end_weight, label_weight = weights if real else (0.0, 0.0, 0.0)
            run_encoder, run_teacher = any(need[0] for need in needs), any(need[1] for need in needs)
            plan = PassPlan(token_weight, end_weight, run_encoder, run_teacher, label_weight)
            defer = hasattr(root, "no_sync") and index < count - 1
            with root.no_sync() if defer else contextlib.nullcontext():
                loss = root(batch.passes[index] if real else unwrapped.filler(), plan)
                if loss.requires_grad:
                    with phase("student"):
                        loss.sum().backward()
            total += loss.detach()
            unwrapped.finish_pass()
        if kept:
            keep_gathered(root, [], for_another_pass=False)
        return total


def _gradients(root: torch.nn.Module) -> list[torch.Tensor]:
    gradients = []
    for weight in root.parameters():
        if weight.requires_grad:
            # As under FSDP, where a weight that no row used gets zeros.
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
            gradients.append(weight.grad)
    return gradients


def _multiply(gradients: list[torch.Tensor], factor: float) -> None:
    if factor != 1:
        # As a tensor, which XLA does not compile into the graph.
        multiplier = torch.tensor(factor).to(gradients[0].device, non_blocking=True)
        for gradient in gradients:
            gradient.mul_(multiplier)
