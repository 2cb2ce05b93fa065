"""The work of a run between the Trainer's calls: steps, figures, validation and saving."""

import dataclasses
import logging
import time
from collections.abc import Generator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from ultravox.data.data_set import SkippedRow
from ultravox.data.mix import Mix
from ultravox.data.prefetch import prefetch
from ultravox.data.skip_log import SkipLog
from ultravox.engine.sharding import release_gathered
from ultravox.runtime.hardware import peak_memory_mb
from ultravox.runtime.ranks import Ranks
from ultravox.training.batching.batches import RankBatch
from ultravox.training.batching.examples import ExampleMaker
from ultravox.training.checkpoints.progress import Progress
from ultravox.training.checkpoints.run_folder import mark_started
from ultravox.training.gradients import FLOAT16_LOSS_SCALE, finish_gradients
from ultravox.training.objectives.root import TrainingRoot
from ultravox.training.objectives.validation import Validator
from ultravox.training.reporting.progress_bar import ProgressBar
from ultravox.training.reporting.reporter import Reporter
from ultravox.training.setup.preparation import Preparation, data_identity
from ultravox.training.setup.settings import TrainSettings
from ultravox.training.step import Share, StepRunner

log = logging.getLogger(__name__)


@dataclass
class StopRequest:
    """Set by SIGTERM on one rank, and `agreed` once every rank has heard of it at the same step."""

    received: bool = False
    agreed: bool = False

    def __call__(self, *_: Any) -> None:
        self.received = True


@dataclass
class Session:
    settings: TrainSettings
    folder: Path
    root: TrainingRoot
    runner: StepRunner
    maker: ExampleMaker
    mix: Mix | None
    steps: int
    workers: int
    validator: Validator | None
    progress: Progress
    skips: SkipLog
    reporter: Reporter | None
    stop: StopRequest
    bar: ProgressBar | None = None
    grad_norm: float | None = None
    model_files: set[str] = field(default_factory=set)
    _ctc_loss: float = 0.0
    _peak_memory_mb: float = 0.0
    _began: float = field(default_factory=time.perf_counter)

    def __post_init__(self) -> None:
        self._began -= self.progress.seconds

    @property
    def ranks(self) -> Ranks:
        return self.runner.ranks

    def seconds(self) -> float:
        return time.perf_counter() - self._began

    def batches(self) -> Generator[RankBatch, None, None]:
        mix, ranks = self.mix, self.ranks
        rows = (mix.rows(step, ranks.rank, ranks.size) for step in range(self.progress.step, self.steps) if mix)
        return prefetch(self.maker.batch, rows, self.workers)

    def _count(self, shares: list[Share]) -> None:
        progress = self.progress
        progress.step += 1
        for share in shares:
            progress.samples += share.rows
            progress.planned_rows += share.rows + len(share.skipped)
            progress.audio_seconds += share.audio_seconds
            progress.cut_replies += share.cut_replies
        self.skip([row for share in shares for row in share.skipped], progress.planned_rows)

    def skip(self, skipped: list[SkippedRow], rows_met: int) -> None:
        if self.mix and skipped:
            self.skips.add(skipped)
            names = {data_set.entry.name for data_set in self.mix.sets}
            self.skips.check(names, rows_met, sum(data_set.size for data_set in self.mix.sets))

    def step(self, wrapped_root: Any, batch: RankBatch) -> None:
        """Leaves the gradient that the optimizer is to apply, or none if the step must not be applied."""
        shares = self.ranks.gather(Share.of(batch))
        self._count(shares)
        own_losses = self.runner.run(wrapped_root, batch, shares, self.progress.loss_scale)
        reports = self.ranks.gather((*own_losses, peak_memory_mb(self.ranks.device), self.stop.received))
        losses, ctc_losses, peaks, stops = zip(*reports, strict=True)
        self._ctc_loss = sum(ctc_losses)
        self._peak_memory_mb, self.stop.agreed = max(peaks), any(stops)
        weights = [weight for weight in self.root.parameters() if weight.requires_grad]
        self.grad_norm = finish_gradients(weights, sum(losses), self.settings.max_grad_norm, self.progress)
        if self.grad_norm is None:
            self.report({"non_finite_step": 1})
        elif any(share.tokens for share in shares):
            self.progress.unlogged_losses += [sum(losses)] if self.settings.logging_steps else []
        else:
            self.root.zero_grad()  # every row was skipped
        if self.bar:
            self.bar.advance(self.progress.step, sum(losses), sum(share.audio_seconds for share in shares))

    def report(self, figures: dict[str, float]) -> None:
        if self.reporter:
            self.reporter.write(self.progress.step, figures)

    def save_progress(self, folder: Path) -> None:
        if self.reporter:
            self.reporter.flush()
        self.progress.seconds = self.seconds()
        self.progress.save(folder)

    def report_training(self, learning_rate: float) -> None:
        progress, losses = self.progress, self.progress.unlogged_losses
        if losses and self.grad_norm is not None:
            figures = {"loss": sum(losses) / len(losses), "grad_norm": self.grad_norm, "learning_rate": learning_rate}
            figures |= {"ctc_loss": self._ctc_loss / self.runner.ctc_weight} if self.runner.ctc_weight else {}
            figures |= {"samples": progress.samples, "audio_seconds": progress.audio_seconds}
            self.report(figures | {"seconds": self.seconds(), "peak_memory_mb": self._peak_memory_mb})
            losses.clear()

    def validate(self) -> dict[str, float]:
        if self.validator is None:
            return {}
        figures, progress = self.validator(self.root.eval(), self.skips), self.progress
        release_gathered(self.root)
        log.info("Validation loss at step %d: %.4f", progress.step, figures["val_loss"])
        self.report(figures)
        best = float("inf") if progress.best_val_loss is None else progress.best_val_loss
        if progress.step and self.settings.save_steps and figures["val_loss"] < best:
            progress.best_val_loss, progress.best_step = figures["val_loss"], progress.step
        return figures


def start_session(
    settings: TrainSettings,
    prepared: Preparation,
    root: TrainingRoot,
    runner: StepRunner,
    folder: Path,
    checkpoint: Path | None,
    stop: StopRequest,
) -> Session:
    ranks, maker = runner.ranks, prepared.maker
    scale = FLOAT16_LOSS_SCALE if root.model.dtype == torch.float16 else 1.0
    progress = Progress.load(checkpoint) if checkpoint else Progress(prepared.identity, loss_scale=scale)
    skips = SkipLog(folder, ranks.is_first, settings.max_skipped_share)
    if checkpoint:
        skips.keep_earlier()
    ranks.wait()  # every rank has read the list before the first rewrites it
    skips.start()
    validator = reporter = None
    if prepared.val_sets and settings.val_steps:
        collator = dataclasses.replace(maker.collator, passes=1)
        plain = ExampleMaker(maker.processor, maker.tokenizer, collator, maker.seed)
        batch_size = settings.val_batch_size or settings.batch_size
        validator = Validator(prepared.val_sets, plain, runner, batch_size, prepared.workers)
        progress.validate_on([data_identity(data_set) for data_set in prepared.val_sets])
    if ranks.is_first:
        mark_started(folder, prepared.identity, settings)
        reporter = Reporter(settings, folder, progress)
    plan = (prepared.mix, prepared.steps, prepared.workers)
    return Session(settings, folder, root, runner, maker, *plan, validator, progress, skips, reporter, stop)
