"""The phase that trains the projector alone with CTC, before the LLM is run at all."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Iterator
from pathlib import Path

import torch

from ultravox.data.mix import Mix
from ultravox.data.skip_log import DataFailed
from ultravox.runtime.durable_files import explained_write_errors
from ultravox.runtime.outputs import publish, work_folder
from ultravox.runtime.ranks import Ranks
from ultravox.runtime.stopping import Stopped, StopRequest
from ultravox.training.batching.batches import WarmBatch
from ultravox.training.batching.examples import ExampleMaker
from ultravox.training.batching.loader import Loader
from ultravox.training.checkpoints import sealing
from ultravox.training.objectives.root import TrainingRoot
from ultravox.training.objectives.warm_step import WarmStep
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
        self.settings, self.steps, self.ledger = settings, steps, ledger
        self.folder, self.ranks, self.progress = folder, ranks, ledger.progress
        self._saved_step = self.progress.alignment_step
        self.step = WarmStep(root, ranks)

    def _learning_rate(self, step: int) -> float:
        decay = _FINAL_LR_SHARE + (1 - _FINAL_LR_SHARE) * (1 + math.cos(math.pi * step / self.steps)) / 2
        return self.settings.lr * min((step + 1) / _WARM_UP_STEPS, decay)

    def _save(self) -> None:
        if self._saved_step == self.progress.alignment_step:
            return
        partial = sealing.partial_path(self.folder, self.progress.alignment_step, sealing.WARM_START)
        with explained_write_errors(self.folder):
            partial.mkdir()
            state = {"projector": self.step.projector.state_dict(), "optimizer": self.step.optimizer.state_dict()}
            with (partial / _STATE_FILE).open("wb") as file:
                torch.save(state, file)
            self.ledger.save(partial)
            sealing.seal(partial)
            publish(work_folder(self.folder, sealing.WORK_NAME))
            sealing.prune(self.folder, 2, None, sealing.WARM_START)
        self._saved_step = self.progress.alignment_step

    def _train(self, batches: Iterator[WarmBatch], stop: StopRequest) -> None:
        ledger, progress, ranks = self.ledger, self.progress, self.ranks
        schedule = dataclasses.replace(ledger.schedule, steps=self.steps)
        with contextlib.closing(ProgressBar(progress.alignment_step, self.steps, ranks.is_first, "Warm start")) as bar:
            for batch in batches:
                result = self.step(batch, self._learning_rate(progress.alignment_step))
                step = progress.alignment_step = progress.alignment_step + 1
                progress.alignment_skipped += result.too_long
                ledger.skips.add(row for part in ranks.gather(batch.skipped) for row in part)
                bar.advance(step, result.loss, result.audio_seconds)
                if schedule.is_due(schedule.logging_steps, step):
                    counts = {"alignment_step": step, "alignment_skipped": progress.alignment_skipped}
                    ledger.report({**counts, "alignment_loss": result.loss, "seconds": ledger.seconds()})
                if schedule.is_due(schedule.save_steps, step) or step == self.steps:
                    ranks.on_first(self._save)
                ledger.skips.check(step * self.settings.batch_size)
                stop.raise_if_any(ranks)

    def run(self, maker: ExampleMaker, order: Mix, loader: Loader, saved: Path | None, stop: StopRequest) -> None:
        """Leaves the result in the model's projector."""
        if saved:
            state = torch.load(saved / _STATE_FILE, self.ranks.device, weights_only=True)
            self.step.projector.load_state_dict(state["projector"])
            self.step.optimizer.load_state_dict(state["optimizer"])
        maker = dataclasses.replace(
            maker,
            seed=maker.seed + 1,
            text_only_share=0.0,
            max_dropped_frames=self.step.projector.stack_factor - 1,
            frame_dropout=self.settings.frame_dropout,
        )
        mix = Mix(order.sets, self.settings.batch_size, order.seed + 1, order.shuffle)
        steps = range(self.progress.alignment_step, self.steps)
        with stop.deferred(), loader.open(maker.warm_batch, mix, steps) as batches:
            try:
                self._train(batches, stop)
            except (Stopped, DataFailed):
                self.ranks.on_first(self._save)
                raise
        if self.progress.alignment_skipped:
            log.warning(
                "The warm start skipped a row %d times, for having more text tokens than audio tokens. A smaller "
                "stack_factor gives more of those.",
                self.progress.alignment_skipped,
            )
        self.step.hand_over()
