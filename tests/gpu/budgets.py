"""Counts kernels, waits and cuDNN's attention plans, by the pretend GPU's ledger or by a real GPU's profile."""

import collections
import contextlib
import types

import torch

from tests import pretend_cuda


@contextlib.contextmanager
def _profiled():
    counts = types.SimpleNamespace()
    with torch.profiler.profile(record_shapes=True) as profile:
        yield counts
    events = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CPU]
    counts.kernels = sum("LaunchKernel" in event.name or "GraphLaunch" in event.name for event in events)
    counts.waits = collections.Counter(event.name for event in events if event.name == "cudaStreamSynchronize")
    counts.attention_plans = {str(event.input_shapes) for event in events if "cudnn_attention" in event.name}


def counting():
    if not pretend_cuda.IS_ON:
        return _profiled()
    from tests.pretend_cuda import ledger

    return ledger.counting()


@contextlib.contextmanager
def counted_calls(monkeypatch, owner, name):
    """Yields a list that gets the counts of each call of a method."""
    method, calls = getattr(owner, name), []

    def counted(*given, **options):
        with counting() as counts:
            calls.append(counts)
            return method(*given, **options)

    with monkeypatch.context() as patching:
        patching.setattr(owner, name, counted)
        yield calls
