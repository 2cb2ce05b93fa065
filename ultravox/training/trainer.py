"""The transformers Trainer, which makes the optimizer and its schedule, and drives the steps.

Every private Trainer name that the project overrides is in this file. To the Trainer, a run is one epoch of
`max_steps` batches with no accumulation: a batch is a rank's whole share of a step.
"""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from ultravox.data.skip_log import DataFailed
from ultravox.runtime.stopping import Stopped, StopRequest
from ultravox.training.batching.batches import RankBatch
from ultravox.training.checkpoints.saving import Saver
from ultravox.training.objectives.validation import Validator
from ultravox.training.reporting.ledger import Ledger
from ultravox.training.reporting.progress_bar import ProgressBar
from ultravox.training.setup.optimization import give_own_rates
from ultravox.training.step import StepRunner


class _AfterStep(transformers.TrainerCallback):
    def __init__(self, work: Any) -> None:
        self.work = work

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.work()


class UltravoxTrainer(transformers.Trainer):
    def __init__(
        self,
        arguments: transformers.TrainingArguments,
        runner: StepRunner,
        validator: Validator | None,
        saver: Saver,
        ledger: Ledger,
        stop: StopRequest,
        own_rates: dict[torch.nn.Module, float],
    ) -> None:
        self.own_rates = own_rates
        self.runner, self.validator, self.saver, self.ledger, self.stop = runner, validator, saver, ledger, stop
        self.ranks, self.progress, self._saved_step = runner.ranks, ledger.progress, ledger.progress.step
        arguments._n_gpu = min(arguments.n_gpu, 1)  # one process uses one GPU, never nn.DataParallel
        super().__init__(saver.root, arguments, callbacks=[_AfterStep(self._after_step)])
        self.remove_callback(transformers.PrinterCallback)
        # Keeps accelerate from wrapping a sharded model in DDP. Set earlier, it would forbid checkpoints.
        self.is_distributed_loading_by_transformers = runner.sharded
        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")

    def take_steps(self, batches: Iterator[RankBatch], checkpoint: Path | None) -> None:
        """Raises Stopped after SIGTERM. Then, and when the data fails, the last finished step is saved first."""
        self._batches = batches
        self._bar = ProgressBar(self.progress.step, self.args.max_steps, shown=self.ranks.is_first)
        with contextlib.closing(self._bar):
            try:
                self.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)
            except (Stopped, DataFailed):
                self._write_checkpoint()
                raise

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        """The step makes its own update, so the Trainer's finds no gradient."""
        result = self.runner.step(model, self._inner_optimizer(), inputs, self.progress.loss_scale)
        self.ledger.add_step(result, self._inner_optimizer().param_groups[-1]["lr"])
        self._bar.advance(self.progress.step, result.loss, sum(share.audio_seconds for share in result.shares))
        return torch.zeros((), device=self.args.device)  # the ledger keeps the losses

    def _after_step(self) -> None:
        schedule, step = self.ledger.schedule, self.progress.step
        self.progress.owes_validation = self.validator is not None and schedule.is_due(schedule.val_steps, step)
        self.ledger.skips.check(self.progress.planned_rows)
        self.stop.raise_if_any(self.ranks)
        if self.progress.owes_validation:
            self.validate()
        # The best model is kept, so it must be saved even between two regular checkpoints.
        if schedule.is_due(schedule.save_steps, step) or self.progress.best_step == step:
            self._write_checkpoint()

    def validate(self) -> None:
        if self.validator:
            self.ledger.add_validation(self.validator(self.saver.root, self.ledger.skips, self.stop))

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> list[Path]:
        self.saver.root.model.config.widen_limits(self.progress.longest_clip_secs, self.progress.most_turns)
        return self.saver.write_model(Path(output_dir or self.saver.folder))

    def _write_checkpoint(self) -> None:
        if self._saved_step < self.progress.step:
            with self.saver.checkpoint(self._inner_optimizer(), self.ledger, self.state) as folder:
                self.save_model(str(folder))
            self._saved_step = self.progress.step

    def get_train_dataloader(self) -> Any:
        """It has no length, so the Trainer neither divides the run into epochs nor reads batches to skip them."""
        return self._batches

    def _wrap_model(self, model: Any, *_: Any, **__: Any) -> Any:
        """accelerate would give DDP the local rank as its device, which a Slurm task that sees one GPU lacks."""
        if self.runner.sharded or not torch.distributed.is_initialized():
            return model
        backbones = (model.model.language_model, model.model.audio_tower)
        some_unused = any(weight.requires_grad for backbone in backbones for weight in backbone.parameters())
        return torch.nn.parallel.DistributedDataParallel(
            model, broadcast_buffers=False, find_unused_parameters=some_unused
        )

    def create_optimizer(self, model: Any = None) -> Any:
        is_new, optimizer = self.optimizer is None, super().create_optimizer(model)
        if is_new:
            give_own_rates(optimizer, self.own_rates)
        return optimizer

    def get_decay_parameter_names(self, model: torch.nn.Module) -> list[str]:
        return [name for name, weight in model.named_parameters() if weight.ndim > 1]

    def floating_point_ops(self, inputs: Any) -> int:
        return 0

    def _get_num_items_in_batch(self, batch_samples: Any, device: Any) -> None:
        return None

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> None:
        return None

    def _inner_optimizer(self) -> Any:
        return getattr(self.optimizer, "optimizer", self.optimizer)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """The weights are restored before the Trainer starts, since a finished run needs them too."""

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """There is none: all that is drawn is seeded by the run's seed, the pass and the row."""

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        self.saver.restore_optimizer(self._inner_optimizer(), Path(str(checkpoint)))
        scheduler: Any = self.lr_scheduler
        scheduler.last_epoch = self.progress.step - 1
        scheduler.step()
