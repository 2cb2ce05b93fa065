"""Chooses the device and the dtype, and measures memory."""

import ctypes
import dataclasses
import os
import platform
import resource
import sys
from pathlib import Path
from typing import Any, TypeVar

import torch

from ultravox.cli.value_checks import one_of
from ultravox.model.input_errors import InputError

Value = TypeVar("Value")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def choose_device(wanted: str) -> str:
    wanted = one_of("device", wanted, ("auto", "cpu", "cuda", "mps"))
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if wanted == "auto":
        wanted = "cuda" if available["cuda"] else "cpu"
    if not available[wanted]:
        raise InputError(f"device is '{wanted}', but torch finds no such device here. Use --device cpu.")
    if wanted == "cuda":
        # An H100 would prefer cuDNN's attention, which plans anew for each shape, and shapes here keep changing.
        torch.backends.cuda.enable_cudnn_sdp(False)
    return wanted


def own_device(wanted: str) -> torch.device:
    """Given only "cuda", transformers takes the local rank as the GPU's number, which a Slurm task may not see."""
    kind = choose_device(wanted)
    return torch.device(kind, torch.cuda.current_device()) if kind == "cuda" else torch.device(kind)


def on_device(value: Value, device: torch.device) -> Value:
    """A tensor, or a layout with all the tensors in it. The host does not wait for the copies."""
    if isinstance(value, torch.Tensor):
        return value.to(device, non_blocking=True)  # type: ignore[return-value]
    if device.type == "cpu" or not dataclasses.is_dataclass(value):
        return value
    kind: Any = type(value)
    return kind(**{name: on_device(part, device) for name, part in vars(value).items()})


def device_name(device_type: str) -> str:
    if device_type == "cuda":
        return torch.cuda.get_device_name()
    described = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    name = described.partition("model name")[2].partition("\n")[0].strip("\t: ") or platform.machine()
    return f"{name}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"


def has_native_bfloat16(device_type: str) -> bool:
    """Emulated bfloat16 is many times slower than float32."""
    if device_type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device_type == "cpu":
        return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return device_type == "xla"


def choose_dtype(wanted: str, device_type: str, needs_float32: bool = False) -> torch.dtype:
    if (wanted := one_of("data_type", wanted, ("auto", "bfloat16", "float16", "float32"))) == "auto":
        return torch.bfloat16 if has_native_bfloat16(device_type) and not needs_float32 else torch.float32
    return getattr(torch, wanted)


def tune_allocator(sharded: bool = False) -> None:
    """glibc returns large tensors to the kernel, and every step pays to fault them in again, so have it keep them.

    Not under FSDP: activations settle in the holes that gathered layers leave, until the heap is as large as the LLM.
    """
    # oneDNN keeps a megabyte or so for each shape of 16-bit product, a thousand by default. A pass uses a few dozen.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "64")
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        # A projector's gradient is larger than 32 MiB, but an old glibc refuses more than that.
        for limit in (256 << 10,) if sharded else (32 << 20, 256 << 20):
            libc.mallopt(_M_MMAP_THRESHOLD, limit)
        libc.mallopt(_M_TRIM_THRESHOLD, 16 << 20 if sharded else 1 << 30)


def peak_memory_mb(device: torch.device) -> float:
    """The most that this process has held: allocated on a GPU, resident on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    if sys.platform == "linux":
        # Unlike ru_maxrss, this does not start from the parent's peak.
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
