"""Sends a run's figures to metrics.jsonl and, when asked, to W&B and TensorBoard."""

import contextlib
import json
import re
import uuid
from pathlib import Path
from typing import Any

from ultravox.model.input_errors import InputError, first_line, require
from ultravox.runs.history import METRICS_FILE, read_history, read_lines
from ultravox.runtime.durable_files import explained_write_errors, flush_to_disk, write_atomically
from ultravox.training.checkpoints.progress import Progress


def before_and_after(folder: Path, scores: list[str]) -> str:
    history = read_history(str(folder))
    keys = [*scores, *sorted({key for line in history for key in line if key.startswith("val_loss")})]
    values = {key: [line[key] for line in history if key in line] for key in keys}
    return "".join(f"\n  {key}: {found[0]:.4f} -> {found[-1]:.4f}" for key, found in values.items() if len(found) > 1)


def _comes_before(line: dict[str, float], progress: Progress) -> bool:
    if "alignment_step" in line:
        return line["alignment_step"] <= progress.alignment_step
    is_final_score = line["step"] > 0 and any(name.startswith("eval/") for name in line)
    return progress.step > 0 and line["step"] <= progress.step and not is_final_score


class Reporter(contextlib.AbstractContextManager["Reporter"]):
    """Used on the first rank alone. A resumed run drops later lines, which it will write again."""

    def __init__(self, folder: Path, progress: Progress, sinks: list[str], described: dict[str, Any]) -> None:
        """`described` is the name, tags and config of the W&B run."""
        self.path, step = folder / METRICS_FILE, progress.step
        kept = [line for line in read_lines(self.path) if _comes_before(line, progress)]
        write_atomically(self.path, "".join(json.dumps(line) + "\n" for line in kept))
        self.wandb: Any = self._start_wandb(folder, described) if "wandb" in sinks else None
        self.tensorboard: Any = None
        if "tensorboard" in sinks:
            writer = require("torch.utils.tensorboard", "TensorBoard", "tensorboard").SummaryWriter
            self.tensorboard = writer(str(folder / "tensorboard"), purge_step=step + 1 if step else 0)

    @staticmethod
    def _start_wandb(folder: Path, described: dict[str, Any]) -> Any:
        wandb, id_file = require("wandb", "W&B"), folder / ".wandb_id"
        if not id_file.exists():
            write_atomically(id_file, uuid.uuid4().hex[:12])
        try:
            run = wandb.init(id=id_file.read_text(), resume="allow", dir=folder, **described)
        except wandb.Error as error:
            advice = "Run `wandb login`, or set WANDB_MODE=offline."
            raise InputError(f"W&B did not start ({first_line(error)}). {advice}") from error
        # W&B's own step cannot go back, and a resumed run's does.
        run.define_metric("*", step_metric="step")
        run.define_metric("alignment_*", step_metric="alignment_step")
        return run

    def write(self, step: int, figures: dict[str, float]) -> None:
        with explained_write_errors(self.path), self.path.open("a") as file:
            file.write(json.dumps({"step": step, **figures}) + "\n")
        if self.wandb:
            self.wandb.log({"step": step, **figures})
        if self.tensorboard:
            for name, value in figures.items():
                self.tensorboard.add_scalar(name, value, figures.get("alignment_step", step))

    def log_model(self, name: str, files: list[Path]) -> None:
        artifact = require("wandb", "W&B").Artifact(re.sub(r"[^A-Za-z0-9_.-]", "-", name), type="model")
        for file in files:
            artifact.add_file(str(file))
        self.wandb.log_artifact(artifact)

    def flush(self) -> None:
        flush_to_disk(self.path)

    def __exit__(self, failure: Any, *_: Any) -> None:
        if self.wandb:
            self.wandb.finish(exit_code=1 if failure else 0)
        if self.tensorboard:
            self.tensorboard.close()
