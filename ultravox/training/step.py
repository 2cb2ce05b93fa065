"""One optimizer step's forward and backward passes, with the loss a mean over the global batch."""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from ultravox.runtime.ranks import Ranks
from ultravox.training.batching.batches import Collator, RankBatch
from ultravox.training.objectives.root import PassPlan


@dataclass(frozen=True)
class Share:
    """What a rank tells the others about its batch."""

    tokens: int
    replies: int
    labels: int
    needs: list[tuple[bool, bool]]  # per pass: the encoder, the teacher
    rows: int
    audio_seconds: float
    cut_replies: int
    skipped: list[Any]

    @classmethod
    def of(cls, batch: RankBatch) -> "Share":
        return cls(
            sum(len(one.targets) for one in batch.passes),
            sum(int(one.ends_reply.sum()) for one in batch.passes),
            sum(len(target.labels) for one in batch.passes for target in one.clip_targets),
            [(one.needs_encoder, one.teacher is not None) for one in batch.passes],
            batch.rows,
            batch.audio_seconds,
            batch.cut_replies,
            batch.skipped,
        )


@dataclass(frozen=True)
class StepRunner:
    ranks: Ranks
    collator: Collator
    sharded: bool = False
    eot_loss_weight: float = 1.0
    ctc_weight: float = 0.0

    def run(self, root: Any, batch: RankBatch, shares: list[Share], scale: float = 1.0) -> tuple[float, float]:
        """Accumulate the gradient of `scale` times the loss. Returns this rank's part of that, with CTC's apart."""
        tokens, replies = sum(share.tokens for share in shares), sum(share.replies for share in shares)
        # DDP and FSDP average gradients over ranks, where the parts of a mean should add.
        scale *= self.ranks.size
        label_weight = scale * self.ctc_weight / max(sum(share.labels for share in shares), 1)
        weights = scale / max(tokens, 1), scale * self.eot_loss_weight / max(replies, 1), label_weight
        of_tokens, of_ends, ctc = (self.run_weighted(root, batch, shares, weights) / scale).tolist()
        return of_tokens + of_ends, ctc

    def run_weighted(
        self, root: Any, batch: RankBatch, shares: list[Share], weights: tuple[float, float, float]
    ) -> torch.Tensor:
        """The weighted sums over this rank's tokens, its distilled ends of turn, and its CTC labels."""
        total = torch.zeros(3, device=self.ranks.device)
        count = max(len(share.needs) for share in shares) if self.sharded else max(len(batch.passes), 1)
        for index in range(count):
            needs = [share.needs[index] for share in shares if self.sharded and index < len(share.needs)]
            real = index < len(batch.passes)
            token_weight, end_weight, label_weight = weights if real else (0.0, 0.0, 0.0)
            run_encoder, run_teacher = any(need[0] for need in needs), any(need[1] for need in needs)
            plan = PassPlan(token_weight, end_weight, run_encoder, run_teacher, label_weight)
            defer = hasattr(root, "no_sync") and index < count - 1
            with root.no_sync() if defer else contextlib.nullcontext():
                loss = root(batch.passes[index] if real else self.collator.filler(), plan)
                if loss.requires_grad:
                    loss.sum().backward()
            total += F.pad(loss.detach(), (0, len(total) - len(loss)))
            self.finish_pass()
        return total

    def finish_pass(self) -> None:
        """For a backend that runs nothing until it is told to."""
