"""What a run has counted so far. It is saved with each checkpoint."""

import dataclasses
import json
import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ultravox.model.input_errors import InputError
from ultravox.runs.records import PROGRESS_FILE
from ultravox.runtime.durable_files import write_atomically

log = logging.getLogger(__name__)

FLOAT16_LOSS_SCALE = 2.0**12
_STEPS_BETWEEN_SCALE_RAISES = 500
_MAX_NON_FINITE_STREAK = 20


@dataclass
class Progress:
    # All that decides the result: settings, data, backbones. A resumed run must have the same.
    identity: dict[str, Any]
    step: int = 0
    samples: int = 0
    planned_rows: int = 0
    audio_seconds: float = 0.0
    seconds: float = 0.0
    cut_replies: int = 0
    longest_clip_secs: float = 0.0
    most_turns: int = 0
    unlogged_losses: list[float] = field(default_factory=list)
    loss_scale: float = 1.0
    non_finite_streak: int = 0
    best_val_loss: float | None = None
    best_step: int | None = None
    # What best_val_loss was measured on. A resumed run may change that.
    val_sets: list[str] | None = None
    alignment_step: int = 0
    alignment_skipped: int = 0
    # Set while the validation that is due at this step has not ended.
    owes_validation: bool = False
    # The checksum of the final weights, once they are saved.
    final_weights: str | None = None

    def adjust_loss_scale(self, finite: bool) -> None:
        """After a step. A run that keeps failing is stopped."""
        self.non_finite_streak = 0 if finite else self.non_finite_streak + 1
        if finite:
            self.loss_scale *= 2 if self.loss_scale > 1 and self.step % _STEPS_BETWEEN_SCALE_RAISES == 0 else 1
            return
        log.warning("Step %d has a non-finite loss or gradient, and is not applied.", self.step)
        self.loss_scale /= 2 if self.loss_scale > 2 else 1
        if self.non_finite_streak >= _MAX_NON_FINITE_STREAK:
            raise InputError(
                f"{_MAX_NON_FINITE_STREAK} steps in a row had a non-finite loss or gradient, and none was applied. "
                "Lower lr, or use data_type bfloat16 or float32."
            )

    def validate_on(self, val_sets: list[str]) -> None:
        if self.val_sets not in (None, val_sets):
            log.info("The validation data has changed, so the best checkpoint is chosen afresh from here on.")
            self.best_val_loss = self.best_step = None
        self.val_sets = val_sets

    def save(self, folder: Path) -> None:
        write_atomically(folder / PROGRESS_FILE, json.dumps(dataclasses.asdict(self), indent=1))

    @classmethod
    def load(cls, folder: Path) -> "Progress":
        return cls(**json.loads((folder / PROGRESS_FILE).read_bytes()))
