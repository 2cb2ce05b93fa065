"""Each fast kernel is right, and one that is wrong on some GPU is found out before its result is used."""

import dataclasses
import types

import pytest
import torch

from tests import runs
from tests.training.objectives.exactness import SGD, assert_matches_reference
from ultravox.engine.forward import attention, packed_encoder
from ultravox.engine.forward.attention import FlashAttention, Reach, attention_for
from ultravox.engine.forward.segments import Segment, lay_out_segments, opening_keys
from ultravox.engine.generate.replayed_step import ReplayedStep
from ultravox.engine.kernels import compiling, flash_attention
from ultravox.runtime.hardware import on_device

GPU = torch.device("cuda", 0)
CONFIG = types.SimpleNamespace(num_attention_heads=4, head_dim=64)
SEGMENTS = [Segment(0, 41), Segment(41, 150, 0, 41), Segment(191, 1, 0, 41), Segment(192, 70), Segment(262, 30, 0, 41)]
ALONE = [Segment(one.start, one.length) for one in SEGMENTS]


@pytest.fixture
def breaks():
    """For a test that breaks a kernel. No verdict or graph passes between it and other tests."""

    def forget():
        attention._flash_serves.cache_clear()
        packed_encoder.makes_mels.cache_clear()
        torch.compiler.reset()

    forget()
    yield
    forget()


@pytest.mark.parametrize(
    ("reach", "segments", "prefixes", "opening"),
    [
        (Reach(True), SEGMENTS, 1, 0),
        (Reach(True, window=7), SEGMENTS, 1, 0),
        (Reach(True), ALONE, None, 41),
        (Reach(True, window=7), ALONE, None, 41),
        (Reach(False), ALONE, None, 0),
    ],
)
def test_the_variable_length_kernel_matches_fp32_attention(reach, segments, prefixes, opening):
    layout, results = on_device(lay_out_segments(segments, 300, prefixes, opening), GPU), []
    torch.manual_seed(0)
    inputs = [torch.randn(300, heads, 64).to(GPU).half() for heads in (4, 2, 2, 4)]
    earlier = torch.randn(2, opening_keys(opening), 2, 64).to(GPU).half()
    for dtype in (torch.float16, torch.float32):
        attends = attention_for(layout, reach, CONFIG, dtype)
        assert isinstance(attends, FlashAttention) == (dtype == torch.float16)
        attends = dataclasses.replace(attends, opening=earlier.to(dtype)) if opening else attends
        *tensors, upstream = (tensor.to(dtype).detach().requires_grad_() for tensor in inputs)
        output = attends.attend(*tensors, 0.125, None)[:292]  # the rest only fills up the shape
        results.append([one.float().cpu() for one in (output, *torch.autograd.grad(output, tensors, upstream[:292]))])
    torch.testing.assert_close(*results, rtol=1e-2, atol=1e-2)


def test_a_flash_kernel_that_ignores_its_window_is_not_used(breaks, monkeypatch, log):
    arguments = flash_attention._arguments
    monkeypatch.setattr(flash_attention, "_arguments", lambda *given: arguments(*given[:-1], 0))
    layout = on_device(lay_out_segments(SEGMENTS, 300, 1), GPU)
    assert isinstance(attention_for(layout, Reach(True), CONFIG, torch.bfloat16), FlashAttention)
    assert not isinstance(attention_for(layout, Reach(True, 7), CONFIG, torch.bfloat16), FlashAttention)
    assert "flash attention gives other results" in log.text


def test_a_wrong_spectrogram_is_not_used(breaks, monkeypatch, varied_rows, tmp_path, log):
    monkeypatch.setattr(packed_encoder, "_DYNAMIC_RANGE", 1.0)
    assert_matches_reference(runs.train(tmp_path, varied_rows, **SGD, device="cuda"), varied_rows, {})
    assert "the spectrogram gives other results" in log.text


def one_wrong_token(outputs):
    return [
        one * (torch.arange(one.shape[-2], device=one.device) != 3)[:, None] if one.ndim > 1 else one for one in outputs
    ]


def wrong_gradients(outputs):
    return [1.1 * one - 0.1 * one.detach() for one in outputs]


def no_toolchain(_):
    raise RuntimeError("ptxas was not found")


@pytest.mark.parametrize("fault", [one_wrong_token, wrong_gradients, no_toolchain])
def test_a_compiled_graph_that_is_wrong_is_not_used(fault, breaks, monkeypatch, varied_rows, tmp_path, log):
    def miscompiled(graph, inputs):
        return graph if len(inputs) == 1 else lambda *given: fault(graph(*given))  # the trial compilation works

    monkeypatch.setattr(compiling, "_inductor", miscompiled)
    run = runs.train(tmp_path, varied_rows, **SGD, device="cuda", torch_compile=True)
    assert_matches_reference(run, varied_rows, {})
    assert "Self-check: on this GPU, a compiled graph" in log.text


def test_a_cuda_graph_that_froze_a_value_is_not_used(breaks, log):
    offset = [0.0]
    right, frozen = ReplayedStep(lambda ids: [ids * 2.0]), ReplayedStep(lambda ids: [ids * 2.0 + offset.pop()])
    for number in range(1, 5):
        ids = torch.full((3,), number).to(GPU)
        assert right(ids)[0].tolist() == [2 * number] * 3
        offset[:] = [0.0, 9.0, 0.0] if number == 2 else [0.0]  # the capture alone sees the 9
        assert frozen(ids)[0].tolist() == [2 * number] * 3
    assert log.text.count("a CUDA graph gives other results") == 1
