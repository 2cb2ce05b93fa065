"""The kernels that stand in for torch's own on a CPU give its results."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests import runs, tiny_models
from ultravox import UltravoxModel
from ultravox.engine.forward import attention
from ultravox.engine.kernels import frozen_products
from ultravox.engine.kernels.blocked_layers import BlockedLinear, has_blocked_kernel
from ultravox.serving.opening import load_model


@pytest.mark.parametrize("seed", range(6))
def test_attention_in_blocks_equals_the_fused_kernel(seed, monkeypatch):
    rng, generator = np.random.default_rng(seed), torch.Generator().manual_seed(seed)
    lanes, length, shared, heads, groups = (int(rng.integers(1, most)) for most in (8, 20, 9, 4, 4))
    monkeypatch.setattr(attention, "_SCORES_IN_CACHE", int(rng.integers(1, 3000)))
    query = torch.randn(lanes, length, heads * groups, 8, generator=generator).transpose(1, 2)
    key, value = torch.randn(2, lanes, heads, shared + length, 8, generator=generator)
    seen = torch.rand(lanes, 1, length, shared + length, generator=generator) < 0.5
    seen[..., 0] = True
    result = torch.ops.ultravox.attend_in_blocks(
        query, key, value, attention.additive_mask(seen, query.dtype), 0.3, None
    )
    torch.testing.assert_close(
        result, F.scaled_dot_product_attention(query, key, value, seen, scale=0.3, enable_gqa=True)
    )


@pytest.mark.parametrize("onednn", [False, True])
@pytest.mark.parametrize("widths", [[24], [24, 8, 8]])
def test_a_frozen_product_and_its_gradient_are_those_of_linear_layers(onednn, widths, monkeypatch):
    monkeypatch.setattr(frozen_products, "_MKL_IS_SLOW", onednn)
    torch.manual_seed(0)
    rows, whole = torch.randn(13, 16, requires_grad=True), torch.randn(sum(widths), 16)
    upstream = torch.randn(sum(widths), 13).T
    ours, plain = torch.ops.ultravox.frozen_product(rows, list(whole.split(widths)), False), F.linear(rows, whole)
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad(result, rows, upstream) for result in (ours, plain)))


needs_bfloat16 = pytest.mark.skipif(not has_blocked_kernel(torch.device("cpu"), torch.bfloat16), reason="no bfloat16")


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.02), (torch.float32, 1e-4)])
@pytest.mark.parametrize("family", ["llama", "qwen2", "phi3"])
def test_blocked_layers_give_the_logits_of_plain_ones_and_keep_no_second_copy(family, dtype, tolerance, rows, tmp_path):
    if not has_blocked_kernel(torch.device("cpu"), dtype):
        pytest.skip(f"this CPU gains nothing in {dtype}")
    keys = {"text_model": tiny_models.llm(family), "text_model_lora_config": {"r": 2}, "max_steps": 2}
    folder = str(runs.train(tmp_path, rows, **keys))
    runner, _ = load_model(folder, "cpu", str(dtype).removeprefix("torch."))
    plain, llm = UltravoxModel.from_pretrained(folder, dtype=dtype), runner.model.language_model
    assert [name for name, _ in llm.named_parameters() if name.endswith(("_proj.weight", "base_layer.weight"))] == []
    for length in (1, 16, 100):
        ids = torch.randint(100, (1, length), generator=torch.Generator().manual_seed(length))
        with torch.no_grad(), runner.stock_attention(llm):
            torch.testing.assert_close(runner.model(ids).logits, plain(ids).logits, rtol=tolerance, atol=tolerance)


@needs_bfloat16
def test_a_compiled_graph_takes_each_blocked_layers_own_weight():
    torch.manual_seed(0)
    rows, through = (
        torch.randn(1, 5, 32).bfloat16(),
        torch.compile(lambda layer, rows: layer(rows), backend="aot_eager"),
    )
    for stance in ("default", "fail_on_recompile"):
        linear = torch.nn.Linear(32, 48, dtype=torch.bfloat16).requires_grad_(False)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(through(BlockedLinear(linear), rows), linear(rows))
