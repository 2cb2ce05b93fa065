"""Counts a run's steps, rows and validations into its Progress, and reports them."""

import logging
import time
from pathlib import Path

from ultravox.data.skip_log import SkipLog
from ultravox.engine.kernels.compiling import seconds_compiling
from ultravox.training.checkpoints.progress import Progress
from ultravox.training.reporting.reporter import Reporter
from ultravox.training.setup.schedule import Schedule
from ultravox.training.step import StepResult

log = logging.getLogger(__name__)


class Ledger:
    """Every rank keeps one. Only the first has a `reporter`."""

    def __init__(self, progress: Progress, schedule: Schedule, skips: SkipLog, reporter: Reporter | None) -> None:
        self.progress, self.schedule, self.skips, self.reporter = progress, schedule, skips, reporter
        self._began = time.perf_counter() - progress.seconds
        self._compiled_before = seconds_compiling()

    def seconds(self) -> float:
        return time.perf_counter() - self._began

    def report(self, figures: dict[str, float]) -> None:
        if self.reporter:
            self.reporter.write(self.progress.step, figures)

    def add_step(self, result: StepResult, learning_rate: float) -> None:
        progress, schedule, losses = self.progress, self.schedule, self.progress.unlogged_losses
        progress.step += 1
        for share in result.shares:
            progress.samples += share.rows
            progress.planned_rows += share.rows + len(share.skipped)
            progress.audio_seconds += share.audio_seconds
            progress.cut_replies += share.cut_replies
            progress.longest_clip_secs = max(progress.longest_clip_secs, share.longest_clip_secs)
            progress.most_turns = max(progress.most_turns, share.most_turns)
        self.skips.add(row for share in result.shares for row in share.skipped)
        progress.adjust_loss_scale(finite=result.grad_norm is not None)
        if result.grad_norm is None:
            self.report({"non_finite_step": 1})
            return
        if schedule.logging_steps and any(share.tokens for share in result.shares):
            losses.append(result.loss)
        if losses and schedule.is_due(schedule.logging_steps, progress.step):
            figures = {"loss": sum(losses) / len(losses), "grad_norm": result.grad_norm, "learning_rate": learning_rate}
            figures |= {} if result.ctc_loss is None else {"ctc_loss": result.ctc_loss}
            figures |= {"samples": progress.samples, "audio_seconds": progress.audio_seconds}
            figures |= {"compile_seconds": spent} if (spent := seconds_compiling() - self._compiled_before) else {}
            self.report(figures | {"seconds": self.seconds(), "peak_memory_mb": result.peak_memory_mb})
            losses.clear()

    def add_validation(self, figures: dict[str, float]) -> None:
        progress = self.progress
        log.info("Validation loss at step %d: %.4f", progress.step, figures["val_loss"])
        self.report(figures)
        progress.owes_validation = False
        best = float("inf") if progress.best_val_loss is None else progress.best_val_loss
        if progress.step and self.schedule.save_steps and figures["val_loss"] < best:
            progress.best_val_loss, progress.best_step = figures["val_loss"], progress.step

    def save(self, folder: Path) -> None:
        if self.reporter:
            self.reporter.flush()
        self.progress.seconds = self.seconds()
        self.progress.save(folder)

    def log_what_was_left_out(self) -> None:
        if self.skips.rows:
            log.warning("%d row(s) could not be used. They are listed in %s.", len(self.skips.rows), self.skips.path)
        if self.progress.cut_replies:
            log.info("max_response_tokens cut %d of %d replies.", self.progress.cut_replies, self.progress.samples)
