"""What a run has counted so far. It is saved with each checkpoint."""

import dataclasses
import json
import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

log = logging.getLogger(__name__)

PROGRESS_FILE = "progress.json"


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
    unlogged_losses: list[float] = field(default_factory=list)
    loss_scale: float = 1.0
    non_finite_streak: int = 0
    best_val_loss: float | None = None
    best_step: int | None = None
    # What best_val_loss was measured on. A resumed run may change that.
    val_sets: list[str] | None = None
    alignment_step: int = 0
    alignment_skipped: int = 0

    def validate_on(self, val_sets: list[str]) -> None:
        if self.val_sets not in (None, val_sets):
            log.info("The validation data has changed, so the best checkpoint is chosen afresh from here on.")
            self.best_val_loss = self.best_step = None
        self.val_sets = val_sets

    def save(self, folder: Path) -> None:
        (folder / PROGRESS_FILE).write_text(json.dumps(dataclasses.asdict(self), indent=1))

    @classmethod
    def load(cls, folder: Path) -> "Progress":
        return cls(**json.loads((folder / PROGRESS_FILE).read_bytes()))
