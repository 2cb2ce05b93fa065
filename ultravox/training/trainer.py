"""The transformers Trainer, driving a Session.

Every private Trainer name that the project overrides is in this file. To the Trainer, a run is one epoch of
`max_steps` batches with no accumulation: a batch is a rank's whole share of a step.
"""

import contextlib
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer import TRAINER_STATE_NAME

from ultravox.model.input_errors import InputError, first_line
from ultravox.runtime.durable_files import PARTIAL_SUFFIX, explained_write_errors
from ultravox.training.batching.batches import RankBatch
from ultravox.training.checkpoints import saving, sealing
from ultravox.training.checkpoints.run_folder import write_settings
from ultravox.training.reporting.progress_bar import ProgressBar
from ultravox.training.session import Session
from ultravox.training.setup.settings import TrainSettings, interval, is_due

log = logging.getLogger(__name__)


def check_schedule(settings: TrainSettings) -> None:
    """Build the schedule once, so that a wrong name or argument is refused before any weights load."""
    names = [kind.value for kind in transformers.SchedulerType if kind.value not in ("reduce_lr_on_plateau", "greedy")]
    if settings.lr_scheduler not in names:
        raise InputError(f"lr_scheduler is '{settings.lr_scheduler}'. Choose from: {', '.join(names)}.")
    if settings.lr_scheduler.startswith("constant") and settings.lr_scheduler_kwargs:
        raise InputError(f"lr_scheduler {settings.lr_scheduler} takes no lr_scheduler_kwargs. Set them to null.")
    if settings.lr_scheduler == "constant" and settings.lr_warmup_steps:
        raise InputError("lr_scheduler constant has no warm-up. Use constant_with_warmup, or lr_warmup_steps 0.")
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=settings.lr or 1.0)
    try:
        transformers.get_scheduler(settings.lr_scheduler, optimizer, 1, 1_000_000, settings.lr_scheduler_kwargs)
    except (TypeError, ValueError) as error:
        raise InputError(f"lr_scheduler_kwargs do not suit {settings.lr_scheduler}: {first_line(error)}") from error


def _arguments(session: Session) -> transformers.TrainingArguments:
    settings, device = session.settings, session.ranks.device
    fused = settings.optimizer == "adamw_torch" and device.type in ("cpu", "cuda")
    trains_backbone = settings.text_model_lora_config.trains or settings.audio_model_lora_config.trains
    arguments = transformers.TrainingArguments(
        output_dir=str(session.folder),
        max_steps=max(session.steps, 1),
        optim="adamw_torch_fused" if fused else settings.optimizer,
        learning_rate=settings.lr,
        lr_scheduler_type=settings.lr_scheduler,
        lr_scheduler_kwargs=settings.lr_scheduler_kwargs,
        warmup_steps=interval(settings.lr_warmup_steps, session.steps),
        weight_decay=settings.weight_decay,
        max_grad_norm=0.0,
        seed=settings.seed,
        use_cpu=device.type == "cpu",
        # Without this, validation would come before the DDP wrap.
        eval_on_start=session.validator is not None and session.progress.step == 0,
        save_strategy="no",
        logging_strategy="no",
        logging_nan_inf_filter=False,
        ignore_data_skip=True,
        ddp_find_unused_parameters=trains_backbone,
        ddp_broadcast_buffers=False,
        report_to="none",
        disable_tqdm=True,
    )
    arguments._n_gpu = min(arguments.n_gpu, 1)  # one process uses one GPU, never nn.DataParallel
    return arguments


class _Schedule(transformers.TrainerCallback):
    """Says when to log, validate, save and stop."""

    def __init__(self, session: Session) -> None:
        self.session = session

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        session, settings, step = self.session, self.session.settings, state.global_step
        control.should_log = is_due(settings.logging_steps, step, session.steps)
        control.should_evaluate = session.validator is not None and is_due(settings.val_steps, step, session.steps)
        control.should_save = is_due(settings.save_steps, step, session.steps) or session.stop.agreed
        control.should_training_stop |= session.stop.agreed


class _Batches:
    """Has no length, so the Trainer neither divides the run into epochs nor reads batches to skip them."""

    def __init__(self, batches: Iterator[RankBatch]) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[RankBatch]:
        return self._batches


class UltravoxTrainer(transformers.Trainer):
    def __init__(self, session: Session) -> None:
        self.session = session
        super().__init__(session.root, _arguments(session), callbacks=[_Schedule(session)])
        self.remove_callback(transformers.PrinterCallback)
        # Keeps accelerate from wrapping a sharded model in DDP. Set earlier, it would forbid checkpoints.
        self.is_distributed_loading_by_transformers = session.runner.sharded
        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")

    def run(self, checkpoint: Path | None) -> None:
        session = self.session
        with contextlib.closing(session.batches()) as self._batches:
            session.bar = ProgressBar(session.progress.step, session.steps) if session.ranks.is_first else None
            try:
                self.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)
            finally:
                if session.bar:
                    session.bar.close()

    def get_train_dataloader(self) -> Any:
        return _Batches(self._batches)

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        self.session.step(model.train(), inputs)
        return torch.zeros((), device=self.args.device)  # the session keeps the losses

    def get_decay_parameter_names(self, model: torch.nn.Module) -> list[str]:
        return [name for name, weight in model.named_parameters() if weight.ndim > 1]

    def floating_point_ops(self, inputs: Any) -> int:
        return 0

    def _get_num_items_in_batch(self, batch_samples: Any, device: Any) -> None:
        return None

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> float | None:
        return self.session.grad_norm

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "learning_rate" in logs:
            self.session.report_training(logs["learning_rate"])
        self.control.should_log = False

    def evaluate(self, *_: Any, **__: Any) -> dict[str, float]:
        figures = self.session.validate()
        self.control.should_evaluate = False
        # The best model is kept, so it must be saved even between two regular checkpoints.
        self.control.should_save |= self.session.progress.best_step == self.session.progress.step
        return figures

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        saving.write_model(self.session, Path(output_dir or self.session.folder))

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        session, progress = self.session, self.session.progress
        partial = sealing.checkpoint_path(session.folder, progress.step).with_suffix(PARTIAL_SUFFIX)
        with explained_write_errors(partial):
            self.save_model(str(partial))
            saving.write_optimizer(session, self._inner_optimizer(), partial)
            if session.reporter:
                session.save_progress(partial)
                write_settings(partial, session.settings)
                self.state.save_to_json(str(partial / TRAINER_STATE_NAME))
                sealing.seal(partial)
                sealing.prune(session.folder, session.settings.save_total_limit, progress.best_step)
        session.ranks.wait()

    def _inner_optimizer(self) -> Any:
        return getattr(self.optimizer, "optimizer", self.optimizer)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """The weights are restored before the Trainer starts, since a finished run needs them too."""

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """There is none: all that is drawn is seeded by the run's seed, the pass and the row."""

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        saving.restore_optimizer(self.session, self._inner_optimizer(), Path(str(checkpoint)))
        scheduler: Any = self.lr_scheduler
        scheduler.last_epoch = self.session.progress.step - 1
        scheduler.step()
