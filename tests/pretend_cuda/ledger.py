"""What the pretend device has done, and how long an H100 would take over it."""

import collections
import contextlib
import ctypes
import sys
from dataclasses import dataclass, field

from tests.pretend_cuda.library import native, variable

PRODUCT_RATE, MEMORY_RATE, LINK_RATE, LEAST_SECONDS = 650e12, 2.6e12, 350e9, 2e-6
_PRODUCTS = {"aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm", "aten::convolution"}
_open = []


@dataclass
class Ledger:
    """`waits` is by the package's line that caused each. `seconds` is by kernel, and `sent` is bytes by collective."""

    kernels: int = 0
    waits: collections.Counter = field(default_factory=collections.Counter)
    attention_plans: set = field(default_factory=set)
    seconds: collections.Counter = field(default_factory=collections.Counter)
    sent: collections.Counter = field(default_factory=collections.Counter)
    peak_bytes: int = 0

    @property
    def product_seconds(self):
        return sum(seconds for name, seconds in self.seconds.items() if name in _PRODUCTS)

    @property
    def other_seconds(self):
        return self.seconds.total() - self.product_seconds

    @property
    def gathered_bytes(self):
        return sum(size for name, size in self.sent.items() if "allgather" in name)


def _line_of_the_package():
    frame = sys._getframe(1)
    while frame and "/ultravox/" not in frame.f_code.co_filename:
        frame = frame.f_back
    return f"{frame.f_code.co_filename.rpartition('/ultravox/')[2]}:{frame.f_lineno}" if frame else "elsewhere"


def note_kernel(name, size, operations=0):
    for ledger in () if native.pretend_hush(0) else _open:
        ledger.kernels += 1
        ledger.seconds[name] += max(operations / PRODUCT_RATE, size / MEMORY_RATE, LEAST_SECONDS)


def note_attention_plan(shapes):
    for ledger in _open:
        ledger.attention_plans.add(shapes)


def note_wait(cause):
    for ledger in _open:
        ledger.waits[f"{cause} at {_line_of_the_package()}"] += 1


@ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_long, ctypes.c_long)
def _note(kind, name, size, operations):
    if kind == b"kernel":
        note_kernel(name.decode(), size, operations)
    elif kind == b"wait":
        note_wait(name.decode())
    else:
        for ledger in _open:
            ledger.sent[name.decode()] += size


@contextlib.contextmanager
def counting():
    """Yields a ledger of what happens inside. Its peak is known afterwards."""
    callback, peak = ctypes.c_void_p.in_dll(native, "pretend_note"), variable("peak")
    earlier_peak, peak.value, callback.value = (
        peak.value,
        variable("live").value,
        ctypes.cast(_note, ctypes.c_void_p).value,
    )
    _open.append(ledger := Ledger())
    try:
        yield ledger
    finally:
        _open.pop()
        ledger.peak_bytes, peak.value = peak.value, max(peak.value, earlier_peak)
        callback.value = callback.value if _open else None
