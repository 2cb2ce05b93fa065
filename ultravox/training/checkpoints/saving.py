"""Saves the model and checkpoints, and restores them, the same way on every backend."""

import warnings
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as distributed_checkpoint
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

from ultravox.engine.sharding import assign, release_gathered
from ultravox.model.model_files import open_weights
from ultravox.runtime.durable_files import PARTIAL_SUFFIX, explained_write_errors, flush_to_disk
from ultravox.training.checkpoints.run_folder import WEIGHTS_FILE
from ultravox.training.checkpoints.weight_writing import write_weights
from ultravox.training.session import Session

_OPTIMIZER_FOLDER = "optimizer"


def write_model(session: Session, folder: Path) -> None:
    """Every rank calls this. The files replace those in `folder` only once all are on disk, the weights last."""
    release_gathered(session.root)
    first, partial = session.ranks.is_first, folder / f"model{PARTIAL_SUFFIX}"
    with explained_write_errors(partial):
        if first:
            partial.mkdir(parents=True, exist_ok=True)
            session.root.model.save_definition(partial)
            session.maker.processor.save_pretrained(partial)
        write_weights(session.root.model.state_dict(), partial / WEIGHTS_FILE if first else None)
        if first:
            for file in sorted(partial.iterdir(), key=lambda file: file.name == WEIGHTS_FILE):
                flush_to_disk(file)
                session.model_files.add(file.replace(folder / file.name).name)
            partial.rmdir()
            flush_to_disk(folder)
    session.ranks.wait()


def restore_weights(session: Session, checkpoint: Path) -> None:
    model = session.root.model
    tensors = model.tensors_by_plain_name()
    for name, stored in model.claim_checkpoint(open_weights(str(checkpoint))).items():
        assign(tensors[name], stored)


def _options(session: Session, checkpoint: Path) -> dict[str, Any]:
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    ranks = session.ranks
    return {"checkpoint_id": checkpoint / _OPTIMIZER_FOLDER, "process_group": ranks.group, "no_dist": ranks.size == 1}


def _readable(state: Any) -> dict[str, dict[str, Any]]:
    """An XLA tensor has no storage that a checkpoint could read or fill."""
    return {
        name: {key: value.cpu() if getattr(value, "is_xla", False) else value for key, value in values.items()}
        for name, values in state.items()
    }


def write_optimizer(session: Session, optimizer: Any, checkpoint: Path) -> None:
    """Each rank writes its own shards, and any number of ranks can read them back."""
    state = _readable(get_optimizer_state_dict(session.root, optimizer)["state"])
    distributed_checkpoint.save({"state": state}, **_options(session, checkpoint))


def restore_optimizer(session: Session, optimizer: Any, checkpoint: Path) -> None:
    """Only its per-weight state: the settings give the rest, and the step gives the learning rate."""
    release_gathered(session.root)
    whole_state: dict[str, Any] = get_optimizer_state_dict(session.root, optimizer)
    whole_state["state"] = _readable(whole_state["state"])
    distributed_checkpoint.load({"state": whole_state["state"]}, **_options(session, checkpoint))
    set_optimizer_state_dict(session.root, optimizer, whole_state)
