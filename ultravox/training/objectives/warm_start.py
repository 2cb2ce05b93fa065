"""Trains the projector alone with CTC, before the LLM is run at all.

Every rank trains a whole copy of the projector and the ranks add their gradients, so no backend needs a case of its
own, and a step gathers nothing of a sharded LLM.
"""

import contextlib
import dataclasses
import functools
import logging
import math
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist

from ultravox.data.data_set import SkippedRow
from ultravox.data.mix import Mix
from ultravox.engine.cpu_shapes import in_few_shapes
from ultravox.engine.sharding import assign, release_gathered, whole
from ultravox.model.input_errors import InputError
from ultravox.model.projector import UltravoxProjector
from ultravox.runtime.durable_files import PARTIAL_SUFFIX, explained_write_errors
from ultravox.runtime.ranks import Ranks
from ultravox.runtime.stopping import Stopped, StopRequest
from ultravox.training.batching.batches import Example, clip_targets
from ultravox.training.batching.examples import ExampleMaker
from ultravox.training.batching.loader import Loader, LoadingFailed
from ultravox.training.checkpoints import sealing
from ultravox.training.objectives.root import TrainingRoot
from ultravox.training.reporting.ledger import Ledger
from ultravox.training.reporting.progress_bar import ProgressBar
from ultravox.training.setup.feature_settings import AlignmentSettings

log = logging.getLogger(__name__)

_STATE_FILE = "projector.pt"
_WARM_UP_STEPS = 20
_FINAL_LR_SHARE = 0.05


class WarmStart:
    def __init__(
        self, settings: AlignmentSettings, steps: int, root: TrainingRoot, ledger: Ledger, folder: Path, ranks: Ranks
    ) -> None:
        self.settings, self.steps, self.root, self.ledger = settings, steps, root, ledger
        self.folder, self.ranks, self.progress = folder, ranks, ledger.progress
        self._saved_step = self.progress.alignment_step
        release_gathered(root)
        self.projector = UltravoxProjector(root.model.config).to(ranks.device)
        for name, weight in root.model.multi_modal_projector.named_parameters():
            assign(self.projector.get_parameter(name), whole(weight.detach()))
        fused = ranks.device.type in ("cpu", "cuda")
        self.optimizer = torch.optim.AdamW(self.projector.parameters(), weight_decay=0.0, fused=fused)

    def _learning_rate(self, step: int) -> float:
        decay = _FINAL_LR_SHARE + (1 - _FINAL_LR_SHARE) * (1 + math.cos(math.pi * step / self.steps)) / 2
        return self.settings.lr * min((step + 1) / _WARM_UP_STEPS, decay)

    def _backward(self, examples: list[Example], labels: int, run_encoder: bool) -> float:
        """This rank's part of the loss and its gradient."""
        root, chunks = self.root, [chunk for example in examples for chunk in example.chunks]
        read_frames = functools.partial(root.frames, chunks, run_encoder)
        with torch.no_grad():
            frames, _ = root.gathered(read_frames) if run_encoder else read_frames()
        if not examples:
            return 0.0
        stacked = in_few_shapes(self.projector.stack(frames))
        narrow = stacked.dtype == torch.bfloat16  # float16 would need loss scaling
        with torch.autocast(stacked.device.type, torch.bfloat16, enabled=narrow):
            heard = self.projector(stacked if narrow else stacked.float())
        loss = root.aligner.loss(heard, clip_targets(examples)) / labels
        loss.backward()
        return loss.item()

    def _step(self, examples: list[Example]) -> tuple[float, float]:
        """The loss, and the seconds of audio, of the global batch."""
        progress = self.progress
        usable = [example for example in examples if example.targets]
        own = (
            sum(len(target.labels) for target in clip_targets(usable)),
            any(chunk.frames is None for example in usable for chunk in example.chunks),
            sum(example.has_too_many_tokens for example in examples),
            sum(example.audio_seconds for example in usable),
        )
        labels, needs_encoder, too_long, seconds = map(sum, zip(*self.ranks.gather(own), strict=True))
        progress.alignment_skipped += too_long
        loss = sum(self.ranks.gather(self._backward(usable, labels, bool(needs_encoder))))
        for weight in self.projector.parameters():
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
            if self.ranks.size > 1:
                dist.all_reduce(weight.grad)
        if not math.isfinite(loss + torch.nn.utils.clip_grad_norm_(self.projector.parameters(), 1.0).item()):
            raise InputError(
                "The warm start's loss is not finite. Lower alignment_config.lr, or use data_type float32."
            )
        if labels:
            self.optimizer.param_groups[0]["lr"] = self._learning_rate(progress.alignment_step)
            self.optimizer.step()
        self.optimizer.zero_grad()
        progress.alignment_step += 1
        return loss, seconds

    def _save(self) -> None:
        if self._saved_step == self.progress.alignment_step:
            return
        partial = sealing.checkpoint_path(self.folder, self.progress.alignment_step, sealing.WARM_START)
        with explained_write_errors(partial := partial.with_suffix(PARTIAL_SUFFIX)):
            partial.mkdir()
            state = {"projector": self.projector.state_dict(), "optimizer": self.optimizer.state_dict()}
            with (partial / _STATE_FILE).open("wb") as file:
                torch.save(state, file)
            self.ledger.save(partial)
            sealing.seal(partial)
            sealing.prune(self.folder, 2, None, sealing.WARM_START)
        self._saved_step = self.progress.alignment_step

    def _train(self, batches: Iterator[tuple[list[Example], list[SkippedRow]]], stop: StopRequest) -> None:
        ledger, progress, ranks = self.ledger, self.progress, self.ranks
        schedule = dataclasses.replace(ledger.schedule, steps=self.steps)
        with contextlib.closing(ProgressBar(progress.alignment_step, self.steps, ranks.is_first, "Warm start")) as bar:
            for examples, skipped in batches:
                loss, audio_seconds = self._step(examples)
                step = progress.alignment_step
                ledger.skip([row for part in ranks.gather(skipped) for row in part], step * self.settings.batch_size)
                bar.advance(step, loss, audio_seconds)
                if schedule.is_due(schedule.logging_steps, step):
                    counts = {"alignment_step": step, "alignment_skipped": progress.alignment_skipped}
                    ledger.report({**counts, "alignment_loss": loss, "seconds": ledger.seconds()})
                if schedule.is_due(schedule.save_steps, step) or step == self.steps:
                    ranks.on_first(self._save)
                stop.raise_if_any(ranks)

    def run(self, maker: ExampleMaker, order: Mix, loader: Loader, saved: Path | None, stop: StopRequest) -> None:
        """Leaves the result in the model's projector."""
        if saved:
            state = torch.load(saved / _STATE_FILE, self.ranks.device, weights_only=True)
            self.projector.load_state_dict(state["projector"])
            self.optimizer.load_state_dict(state["optimizer"])
        maker = dataclasses.replace(
            maker,
            seed=maker.seed + 1,
            text_only_share=0.0,
            max_dropped_frames=self.projector.stack_factor - 1,
            frame_dropout=self.settings.frame_dropout,
        )
        mix = Mix(order.sets, self.settings.batch_size, order.seed + 1, order.shuffle)
        steps = range(self.progress.alignment_step, self.steps)
        with stop.deferred(), loader.open(maker.examples, mix, steps) as batches:
            try:
                self._train(batches, stop)
            except (Stopped, LoadingFailed):
                self.ranks.on_first(self._save)
                raise
        if self.progress.alignment_skipped:
            log.warning(
                "The warm start skipped a row %d times, for having more text tokens than audio tokens. A smaller "
                "stack_factor gives more of those.",
                self.progress.alignment_skipped,
            )
        release_gathered(self.root)
        for name, weight in self.root.model.multi_modal_projector.named_parameters():
            assign(weight, self.projector.get_parameter(name).detach())
