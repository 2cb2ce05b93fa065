"""Decides whether a command must first start its own ranks."""

from ultravox.cli.launcher import started_by_launcher
from ultravox.model.input_errors import InputError

_CPU_PROCESSES = 2


def processes_to_start(backend: str, num_processes: int | None, device: str) -> int:
    """1 if this process is to do the work itself."""
    if backend == "xla":
        if num_processes not in (None, 1):
            raise InputError("backend xla drives all devices from one process. Remove num_processes.")
        return 1
    if started_by_launcher():
        return 1
    if num_processes is not None or backend == "auto":
        return num_processes or 1
    if device == "cpu":
        return _CPU_PROCESSES
    import torch

    return torch.cuda.device_count() or _CPU_PROCESSES
