"""Replaces what a CPU-only build of torch lacks of `torch.cuda`, and puts gloo in NCCL's place."""

import contextlib
import ctypes
import functools
import types

import torch
import torch._dynamo  # it lists torch.cuda's functions, and must see the real ones
import torch.distributed as dist

from tests.pretend_cuda.ledger import note_kernel, note_wait
from tests.pretend_cuda.library import native, variable, visible_gpus

TOTAL_BYTES = 81559 << 20
_stock_resize, _stock_init = torch.UntypedStorage.resize_, dist.init_process_group


def _current():
    return native.pretend_choose(-1)


def _index(device):
    index = device if isinstance(device, int) else device and torch.device(device).index
    if index is not None and index >= variable("devices").value:
        raise RuntimeError("CUDA error: invalid device ordinal")
    return _current() if index is None else index


def _exchange(device):
    earlier = _current()
    native.pretend_choose(_index(device))
    return earlier


def _properties(device=None):
    return types.SimpleNamespace(
        name="Pretend H100",
        uuid=f"pretend-{visible_gpus()[_index(device)]}",
        gcnArchName="sm_90",
        major=9,
        minor=0,
        total_memory=TOTAL_BYTES,
        multi_processor_count=132,
        regs_per_multiprocessor=65536,
        max_threads_per_multi_processor=2048,
        memory_clock_rate=2619000,
        memory_bus_width=5120,
    )


class _Stream(torch.Stream):
    """All work is done at once, so there is only one."""

    def __new__(cls, device=None, **_):
        return super().__new__(cls, device=torch.device("cuda", _index(device)))

    def __init__(self, *_, **__):
        pass


class _Event(torch.Event):
    def __new__(cls, *_, **__):
        return super().__new__(cls, device="cuda")


class _Graph:
    """Like a real one, it replays kernels on the same memory, and knows nothing of the Python that launched them."""

    def capture_begin(self, **_):
        self.number = native.pretend_capture(1)

    def capture_end(self):
        native.pretend_capture(0)

    def replay(self):
        note_kernel("graph", 0)
        native.pretend_replay(self.number)


def _resize(storage, size):
    if storage.device.type != "cuda":
        return _stock_resize(storage, size)
    native.pretend_resize(ctypes.c_void_p(storage._cdata), ctypes.c_size_t(size))
    return storage


def _init_process_group(backend=None, *rest, **options):
    return _stock_init("gloo" if "nccl" in str(backend) else backend, *rest, **options)


def _nothing(*_, **__):
    return None


def install():
    live, peak, limit = map(variable, ("live", "peak", "limit"))
    limit.value = TOTAL_BYTES
    vars(torch.cuda).update(
        # torch.compile wants each to be a function of its own.
        {
            name: functools.partial(_nothing)
            for name in ("_lazy_init", "_lazy_call", "init", "empty_cache", "set_rng_state")
        },
        is_available=lambda: variable("devices").value > 0,
        is_initialized=lambda: peak.value > 0,
        is_bf16_supported=lambda *_, **__: True,
        is_current_stream_capturing=lambda: False,
        device_count=lambda: variable("devices").value,
        current_device=_current,
        **{name: functools.partial(_exchange) for name in ("set_device", "_exchange_device", "_maybe_exchange_device")},
        _get_device_properties=_properties,
        get_rng_state=lambda *_: torch.get_rng_state(),
        synchronize=lambda *_: note_wait("synchronize"),
        Stream=_Stream,
        Event=_Event,
        CUDAGraph=_Graph,
        current_stream=_Stream,
        default_stream=_Stream,
        stream=contextlib.nullcontext,
        memory_allocated=lambda *_: live.value,
        memory_reserved=lambda *_: live.value,
        max_memory_allocated=lambda *_: peak.value,
        max_memory_reserved=lambda *_: peak.value,
        mem_get_info=lambda *_: (TOTAL_BYTES - live.value, TOTAL_BYTES),
        reset_peak_memory_stats=lambda *_: setattr(peak, "value", live.value),
        set_per_process_memory_fraction=lambda share: setattr(limit, "value", int(share * TOTAL_BYTES)),
    )
    torch.accelerator.empty_cache, torch.UntypedStorage.resize_ = _nothing, _resize
    dist.init_process_group = _init_process_group
    dist.Logger.set_runtime_stats_and_log = _nothing  # DDP's timer for CUDA is only in the CUDA build
