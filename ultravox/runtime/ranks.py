"""This process's place among the ranks, and the small messages that keep them in step."""

import os
import socket
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ultravox.cli.launcher import RENDEZVOUS_VARIABLE, started_by_launcher
from ultravox.model.input_errors import InputError

Value = TypeVar("Value")
# Rank 0 may download or write a large model while the others wait.
TIMEOUT = timedelta(hours=2)


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    size: int = 1
    local_size: int = 1
    # Messages go over gloo even on GPUs, so that they do not wait for queued kernels.
    group: Any = None

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.group)
        return values

    def from_first(self, value: Value) -> Value:
        return self.gather(value if self.is_first else None)[0]  # type: ignore[return-value]

    def on_first(self, work: Callable[[], Value]) -> Value:
        """Have the first rank do `work`. Every rank gets its result, or its InputError."""
        try:
            result, problem = work() if self.is_first else None, None
        except InputError as error:
            result, problem = None, error
        result, problem = self.from_first((result, problem))
        if problem is not None:
            raise problem
        return result  # type: ignore[return-value]

    def send(self, value: Any, rank: int) -> None:
        dist.send_object_list([value], rank, self.group)

    def receive(self, rank: int) -> Any:
        values = [None]
        dist.recv_object_list(values, rank, self.group)
        return values[0]

    def wait(self) -> None:
        self.gather(None)


def _adopt_slurm_variables() -> None:
    environment = os.environ
    environment["RANK"], environment["LOCAL_RANK"] = environment["SLURM_PROCID"], environment["SLURM_LOCALID"]
    environment["WORLD_SIZE"] = environment["SLURM_STEP_NUM_TASKS"]
    nodes = int(environment.get("SLURM_STEP_NUM_NODES", "1"))
    environment["LOCAL_WORLD_SIZE"] = str(int(environment["WORLD_SIZE"]) // nodes)
    if nodes > 1 and "MASTER_ADDR" not in environment:
        raise InputError("Under srun on several machines, export MASTER_ADDR, as scripts/train.slurm does.")
    environment.setdefault("MASTER_ADDR", "127.0.0.1")
    environment.setdefault("MASTER_PORT", str(20000 + int(environment.get("SLURM_JOB_ID", "0")) % 10000))


def _refuse_shared_gpus(ranks: Ranks) -> None:
    """NCCL would fail at its first collective. A rank that sees one GPU may share it, or have it to itself."""
    gpus = ranks.gather((socket.gethostname(), str(torch.cuda.get_device_properties(ranks.device).uuid)))
    if len(set(gpus)) < len(gpus):
        raise InputError(f"{len(gpus)} processes need a GPU each, and have {len(set(gpus))}. Start fewer processes.")


def join_ranks(device_type: str) -> Ranks:
    """Join the ranks that a launcher started, or stand alone."""
    for name in ("ACCELERATE_USE_FSDP", "ACCELERATE_USE_DEEPSPEED", "ACCELERATE_MIXED_PRECISION"):
        if os.environ.get(name, "no").lower() not in ("no", "false", "0"):
            raise InputError(
                f"accelerate's config sets {name}, which would wrap the model a second time. Launch with "
                "`accelerate launch --multi_gpu --mixed_precision no`, and use the keys use_fsdp and data_type."
            )
    if not started_by_launcher():
        return Ranks(torch.device(device_type, 0) if device_type == "cuda" else torch.device(device_type))
    if "RANK" not in os.environ:
        _adopt_slurm_variables()
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", size))
    device = torch.device(device_type)
    if device_type == "cuda":
        if 1 < torch.cuda.device_count() < local_size:
            raise InputError(f"{local_size} processes need as many GPUs, but {torch.cuda.device_count()} are visible.")
        # Slurm may show each task only its own GPU.
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        backend = "cpu:gloo,cuda:nccl" if device_type == "cuda" else "gloo"
        rendezvous = os.environ.get(RENDEZVOUS_VARIABLE, "env://")
        dist.init_process_group(backend, rendezvous, TIMEOUT, world_size=size, rank=rank)
    group = dist.new_group(backend="gloo", timeout=TIMEOUT) if device_type == "cuda" else None
    ranks = Ranks(device, rank, size, local_size, group)
    if device_type == "cuda":
        _refuse_shared_gpus(ranks)
    return ranks
