"""Builds and loads device.cpp. Running this file only builds it."""

import contextlib
import ctypes
import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

_SOURCE = Path(__file__).with_name("device.cpp")


def _built():
    torch = Path(importlib.util.find_spec("torch").submodule_search_locations[0])
    if (torch / "lib/libtorch_cuda.so").exists():
        sys.exit("error: The pretend GPU needs a CPU-only build of torch.")
    made_from = _SOURCE.read_bytes() + f"{torch} {importlib.metadata.version('torch')}".encode()
    file = _SOURCE.parents[2] / f"build/pretend-cuda-{hashlib.sha256(made_from).hexdigest()[:12]}.so"
    if not file.exists():
        file.parent.mkdir(exist_ok=True)
        unfinished = file.with_suffix(f".{os.getpid()}")
        options = ["-std=c++20", "-O0", "-shared", "-fPIC", "-w", f"-I{torch}/include", f"-L{torch}/lib"]
        linked = [f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu"]
        subprocess.run(["g++", *options, _SOURCE, *linked, "-o", unfinished], check=True)
        unfinished.rename(file)
    return file


assert "torch" not in sys.modules, "torch looks for CUDA's hooks only once"
native = ctypes.PyDLL(str(_built()))


def variable(name):
    """One of device.cpp's numbers, whose `value` can be read and set."""
    return ctypes.c_long.in_dll(native, f"pretend_{name}")


def visible_gpus():
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return list(range(int(os.environ.get("PRETEND_GPUS", 1))) if named is None else filter(None, named.split(",")))


def keeps_only_shapes():
    return bool(variable("shapes_only").value)


variable("devices").value = len(visible_gpus())


@contextlib.contextmanager
def uncounted():
    """For the inner workings of what a real GPU runs as one kernel."""
    native.pretend_hush(1)
    try:
        yield
    finally:
        native.pretend_hush(-1)
