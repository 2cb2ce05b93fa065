"""What a run has counted so far. It is saved with each checkpoint."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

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
    alignment_step: int = 0
    alignment_skipped: int = 0

    def save(self, folder: Path) -> None:
        (folder / PROGRESS_FILE).write_text(json.dumps(dataclasses.asdict(self), indent=1))

    @classmethod
    def load(cls, folder: Path) -> "Progress":
        return cls(**json.loads((folder / PROGRESS_FILE).read_bytes()))
