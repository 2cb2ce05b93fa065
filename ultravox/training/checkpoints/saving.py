"""What a saved model and a checkpoint hold. They are written and restored the same way on every backend."""

import contextlib
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as distributed_checkpoint
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from transformers.trainer import TRAINER_STATE_NAME

from ultravox.engine.loading.sharding import assign, release_gathered
from ultravox.model.audio.processor import UltravoxProcessor
from ultravox.model.weights.model_files import open_weights
from ultravox.runtime.durable_files import explained_write_errors, flush_to_disk, write_atomically
from ultravox.runtime.outputs import publish, work_folder
from ultravox.runtime.ranks import Ranks
from ultravox.training.checkpoints import sealing
from ultravox.training.checkpoints.run_folder import SETTINGS_FILE, WEIGHTS_FILE
from ultravox.training.checkpoints.weight_writing import write_weights
from ultravox.training.objectives.root import TrainingRoot
from ultravox.training.reporting.ledger import Ledger

_OPTIMIZER_FOLDER = "optimizer"


@dataclass(frozen=True)
class Saver:
    """Every rank calls each method. `keep` is how many checkpoints stay, beside the best."""

    folder: Path
    root: TrainingRoot
    processor: UltravoxProcessor
    ranks: Ranks
    settings_text: str
    keep: int

    def write_model(self, folder: Path) -> list[Path]:
        """The files replace those in `folder` only once all are on disk, the weights last. The first rank gets them."""
        release_gathered(self.root)
        first, partial, files = self.ranks.is_first, work_folder(self.folder, sealing.WORK_NAME) / "model", []
        with explained_write_errors(folder):
            if first:
                partial.mkdir(parents=True, exist_ok=True)
                self.root.model.save_definition(partial)
                self.processor.save_pretrained(partial)
            write_weights(self.root.model.state_dict(), partial / WEIGHTS_FILE if first else None)
            if first:
                folder.mkdir(parents=True, exist_ok=True)
                for file in sorted(partial.iterdir(), key=lambda file: file.name == WEIGHTS_FILE):
                    flush_to_disk(file)
                    files.append(file.replace(folder / file.name))
                partial.rmdir()
                flush_to_disk(folder)
        self.ranks.wait()
        return files

    @contextlib.contextmanager
    def checkpoint(self, optimizer: Any, ledger: Ledger, trainer_state: Any) -> Iterator[Path]:
        """A checkpoint is the model, which the block saves, the optimizer's state, the progress and the settings."""
        partial = sealing.partial_path(self.folder, ledger.progress.step)
        with explained_write_errors(sealing.checkpoint_path(self.folder, ledger.progress.step)):
            yield partial
            # Each rank writes its own shards, and any number of ranks can read them back.
            state = _readable(get_optimizer_state_dict(self.root, optimizer)["state"])
            distributed_checkpoint.save({"state": state}, **self._optimizer_options(partial))
            if self.ranks.is_first:
                ledger.save(partial)
                write_atomically(partial / SETTINGS_FILE, self.settings_text)
                trainer_state.save_to_json(str(partial / TRAINER_STATE_NAME))
                sealing.seal(partial)
                publish(work_folder(self.folder, sealing.WORK_NAME))
                sealing.prune(self.folder, self.keep, ledger.progress.best_step)
        self.ranks.wait()

    def restore_weights(self, saved: Path) -> None:
        tensors = self.root.model.tensors_by_plain_name()
        for name, stored in self.root.model.claim_checkpoint(open_weights(str(saved))).items():
            assign(tensors[name], stored)

    def restore_optimizer(self, optimizer: Any, checkpoint: Path) -> None:
        """Only its per-weight state: the settings give the rest, and the step gives the learning rate."""
        release_gathered(self.root)
        whole_state: dict[str, Any] = get_optimizer_state_dict(self.root, optimizer)
        whole_state["state"] = _readable(whole_state["state"])
        distributed_checkpoint.load({"state": whole_state["state"]}, **self._optimizer_options(checkpoint))
        set_optimizer_state_dict(self.root, optimizer, whole_state)

    def _optimizer_options(self, checkpoint: Path) -> dict[str, Any]:
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        group = {"process_group": self.ranks.group, "no_dist": self.ranks.size == 1}
        return {"checkpoint_id": checkpoint / _OPTIMIZER_FOLDER, **group}


def _readable(state: Any) -> dict[str, dict[str, Any]]:
    """An XLA tensor has no storage that a checkpoint could read or fill."""
    return {
        name: {key: value.cpu() if getattr(value, "is_xla", False) else value for key, value in values.items()}
        for name, values in state.items()
    }
