"""One step of the warm start.

Every rank trains a whole copy of the projector and the ranks add their gradients, so no backend needs a case of its
own, and a step gathers nothing of a sharded LLM.
"""

import functools
import math
from dataclasses import dataclass

import torch
import torch.distributed as dist

from ultravox.engine.loading.sharding import assign, release_gathered, whole
from ultravox.model.input_errors import InputError
from ultravox.model.network.projector import projector_of
from ultravox.runtime.ranks import Ranks
from ultravox.training.batching.batches import WarmBatch
from ultravox.training.objectives.root import TrainingRoot


@dataclass(frozen=True)
class WarmResult:
    """Of the global batch."""

    loss: float
    audio_seconds: float
    too_long: int


class WarmStep:
    def __init__(self, root: TrainingRoot, ranks: Ranks) -> None:
        self.root, self.ranks = root, ranks
        release_gathered(root)
        self.projector = projector_of(root.model.config).to(ranks.device)
        for name, weight in root.model.multi_modal_projector.named_parameters():
            assign(self.projector.get_parameter(name), whole(weight.detach()))
        fused = ranks.device.type in ("cpu", "cuda")
        self.optimizer = torch.optim.AdamW(self.projector.parameters(), weight_decay=0.0, fused=fused)

    def _backward(self, batch: WarmBatch, labels: int, run_encoder: bool) -> torch.Tensor:
        """This rank's part of the loss and its gradient."""
        root = self.root
        read_frames = functools.partial(root.stacked_frames, batch.audio, run_encoder)
        with torch.no_grad():
            stacked = root.gathered(read_frames) if run_encoder else read_frames()
        if batch.ctc is None:
            return stacked.new_zeros((), dtype=torch.float32)
        narrow = stacked.dtype == torch.bfloat16  # float16 would need loss scaling
        with torch.autocast(stacked.device.type, torch.bfloat16, enabled=narrow):
            heard = self.projector(stacked if narrow else stacked.float(), batch.audio.counts)
        loss = root.aligner.loss(heard, root.place(batch.ctc)) / max(labels, 1)
        loss.backward()
        return loss.detach()

    def __call__(self, batch: WarmBatch, learning_rate: float) -> WarmResult:
        own = (sum(batch.ctc.counts) if batch.ctc else 0, batch.audio.live is not None, batch.too_long)
        shares = self.ranks.gather((*own, batch.audio_seconds))
        labels, needs_encoder, too_long, seconds = map(sum, zip(*shares, strict=True))
        own_loss = self._backward(batch, labels, bool(needs_encoder))
        for weight in self.projector.parameters():
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
            if self.ranks.size > 1:
                dist.all_reduce(weight.grad)
        loss, norm = torch.stack([own_loss, torch.nn.utils.clip_grad_norm_(self.projector.parameters(), 1.0)]).tolist()
        if not math.isfinite((loss := sum(self.ranks.gather(loss))) + norm):
            raise InputError(
                "The warm start's loss is not finite. Lower alignment_config.lr, or use data_type float32."
            )
        if labels:
            self.optimizer.param_groups[0]["lr"] = learning_rate
            self.optimizer.step()
        self.optimizer.zero_grad()
        return WarmResult(loss, seconds, too_long)

    def hand_over(self) -> None:
        """Copy the result into the model's projector."""
        release_gathered(self.root)
        for name, weight in self.root.model.multi_modal_projector.named_parameters():
            assign(weight, self.projector.get_parameter(name).detach())
