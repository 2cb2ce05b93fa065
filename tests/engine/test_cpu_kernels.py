"""The kernels that stand in for torch's own on a CPU give its results."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from ultravox.engine import attention, frozen_products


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
