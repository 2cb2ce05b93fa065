"""Trains the projector alone with CTC, before the LLM is run at all.

Every rank trains a whole copy of the projector and the ranks add their gradients, so no backend needs a case of its
own, and a step gathers nothing of a sharded LLM.
"""

import contextlib
import dataclasses
import functools
import logging
import math
from pathlib import Path

import torch
import torch.distributed as dist

from ultravox.data.mix import Mix
from ultravox.data.prefetch import prefetch
from ultravox.engine.cpu_shapes import in_few_shapes
from ultravox.engine.sharding import assign, release_gathered, whole
from ultravox.model.input_errors import InputError
from ultravox.model.projector import UltravoxProjector
from ultravox.runtime.durable_files import PARTIAL_SUFFIX, explained_write_errors
from ultravox.training.batching.batches import Example, clip_targets
from ultravox.training.checkpoints import sealing
from ultravox.training.reporting.progress_bar import ProgressBar
from ultravox.training.session import Session
from ultravox.training.setup.settings import interval, is_due

log = logging.getLogger(__name__)

_STATE_FILE = "projector.pt"
_WARM_UP_STEPS = 20
_FINAL_LR_SHARE = 0.05


class WarmStart:
    def __init__(self, session: Session, saved: Path | None) -> None:
        self.session, self.settings, self.ranks = session, session.settings.alignment_config, session.ranks
        self.steps = interval(self.settings.steps, session.steps)
        release_gathered(session.root)
        self.projector = UltravoxProjector(session.root.model.config).to(self.ranks.device)
        for name, weight in session.root.model.multi_modal_projector.named_parameters():
            assign(self.projector.get_parameter(name), whole(weight.detach()))
        fused = self.ranks.device.type in ("cpu", "cuda")
        self.optimizer = torch.optim.AdamW(self.projector.parameters(), weight_decay=0.0, fused=fused)
        if saved:
            state = torch.load(saved / _STATE_FILE, self.ranks.device, weights_only=True)
            self.projector.load_state_dict(state["projector"])
            self.optimizer.load_state_dict(state["optimizer"])

    def _learning_rate(self, step: int) -> float:
        decay = _FINAL_LR_SHARE + (1 - _FINAL_LR_SHARE) * (1 + math.cos(math.pi * step / self.steps)) / 2
        return self.settings.lr * min((step + 1) / _WARM_UP_STEPS, decay)

    def _backward(self, examples: list[Example], labels: int, run_encoder: bool) -> float:
        """This rank's part of the loss and its gradient."""
        root, chunks = self.session.root, [chunk for example in examples for chunk in example.chunks]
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
        session, progress = self.session, self.session.progress
        usable = [example for example in examples if example.targets]
        own = (
            sum(len(target.labels) for target in clip_targets(usable)),
            any(chunk.frames is None for example in usable for chunk in example.chunks),
            sum(example.has_too_many_tokens for example in examples),
            sum(example.audio_seconds for example in usable),
            session.stop.received,
        )
        labels, needs_encoder, too_long, seconds, stops = map(sum, zip(*self.ranks.gather(own), strict=True))
        progress.alignment_skipped += too_long
        session.stop.agreed = bool(stops)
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
        session, progress = self.session, self.session.progress
        partial = sealing.checkpoint_path(session.folder, progress.alignment_step, sealing.WARM_START)
        with explained_write_errors(partial := partial.with_suffix(PARTIAL_SUFFIX)):
            partial.mkdir()
            state = {"projector": self.projector.state_dict(), "optimizer": self.optimizer.state_dict()}
            with (partial / _STATE_FILE).open("wb") as file:
                torch.save(state, file)
            session.save_progress(partial)
            sealing.seal(partial)
            sealing.prune(session.folder, 2, None, sealing.WARM_START)

    def _train(self, order: Mix, bar: ProgressBar | None) -> None:
        session, progress, ranks = self.session, self.session.progress, self.ranks
        noise = {"max_dropped_frames": self.projector.stack_factor - 1, "frame_dropout": self.settings.frame_dropout}
        maker = dataclasses.replace(session.maker, seed=session.maker.seed + 1, text_only_share=0.0, **noise)  # type: ignore[arg-type]
        mix = Mix(order.sets, self.settings.batch_size, order.seed + 1, order.shuffle)
        rows = (mix.rows(step, ranks.rank, ranks.size) for step in range(progress.alignment_step, self.steps))
        with contextlib.closing(prefetch(maker.examples, rows, session.workers)) as batches:
            for examples, skipped in batches:
                loss, audio_seconds = self._step(examples)
                met = progress.alignment_step * mix.global_batch
                session.skip([row for part in ranks.gather(skipped) for row in part], met)
                if bar:
                    bar.advance(progress.alignment_step, loss, audio_seconds)
                if is_due(session.settings.logging_steps, progress.alignment_step, self.steps):
                    counts = {
                        "alignment_step": progress.alignment_step,
                        "alignment_skipped": progress.alignment_skipped,
                    }
                    session.report({**counts, "alignment_loss": loss, "seconds": session.seconds()})
                if is_due(session.settings.save_steps, progress.alignment_step, self.steps) or session.stop.agreed:
                    ranks.on_first(self._save)
                if session.stop.agreed:
                    return

    def run(self, order: Mix) -> None:
        """Leaves the result in the model's projector."""
        progress, steps = self.session.progress, self.steps
        bar = ProgressBar(progress.alignment_step, steps, "Warm start") if self.ranks.is_first else None
        with contextlib.closing(bar) if bar else contextlib.nullcontext():
            self._train(order, bar)
        if progress.alignment_skipped:
            log.warning(
                "The warm start skipped a row %d times, for having more text tokens than audio tokens. A smaller "
                "stack_factor gives more of those.",
                progress.alignment_skipped,
            )
        release_gathered(self.session.root)
        for name, weight in self.session.root.model.multi_modal_projector.named_parameters():
            assign(weight, self.projector.get_parameter(name).detach())
