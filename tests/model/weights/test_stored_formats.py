"""LLMs that are published in FP8, MXFP4 and other low-bit formats. Sharded, they are in test_exactness.py."""

import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import save_file

from tests import published_models, runs, tiny_models
from tests.engine.loaded_models import IDS, config_of
from tests.published_models import FP8, fp8, mxfp4, own_llm, rewritten, weights_of
from ultravox import UltravoxModel, api
from ultravox.model.input_errors import InputError
from ultravox.model.weights.backbones import backbones_of
from ultravox.model.weights.stored_formats import widened

NF4 = {"text_model_quantization": {"mode": "nf4", "bits": 4, "group_size": 64}}
LAYER = "model.layers.0.mlp.up_proj"


def logits(folder, **keys):
    return UltravoxModel(config_of(folder, **keys))(IDS).logits


@pytest.mark.parametrize("layout", FP8)
def test_fp8_scales_are_applied_whole_and_under_nf4(layout):
    stored, meant = fp8(layout)
    torch.testing.assert_close(logits(stored), own_llm(meant)(IDS).logits, atol=1e-4, rtol=1e-4)
    assert torch.equal(logits(stored, **NF4), logits(meant, **NF4))


def test_fp8_experts_and_an_fp8_multimodal_model_load(tmp_path):
    stored, meant = fp8("blocks", "qwen3_moe")
    assert torch.equal(logits(stored), logits(meant))
    stored, meant = fp8("whole", "ministral3")
    assert torch.equal(logits(published_models.multimodal("mistral3", stored, tmp_path / "whole")), logits(meant))


def test_mxfp4_experts_are_widened():
    stored, meant = mxfp4()
    torch.testing.assert_close(logits(stored), own_llm(meant)(IDS).logits, atol=1e-4, rtol=1e-4)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 50), min_size=4, max_size=4), st.booleans())
def test_any_slice_is_that_part_of_the_whole(bounds, is_fp8):
    stored, meant = fp8() if is_fp8 else mxfp4()
    name = f"{LAYER}.weight" if is_fp8 else "model.layers.0.mlp.experts.down_proj"
    lazy, whole = backbones_of(config_of(stored))[1].lazy_weights({}, torch.float32)[name], weights_of(meant)[name]
    ends = [sorted(bound % (size + 1) for bound in bounds[2 * n : 2 * n + 2]) for n, size in enumerate(whole.shape[:2])]
    index = tuple(slice(*pair) for pair in ends)
    assert lazy.get_shape() == list(whole.shape)
    assert torch.equal(lazy[index], whole[index]) and torch.equal(lazy[index[0]], whole[index[0]])


def test_scales_stored_as_exponents_are_powers_of_two(tmp_path):
    tensors = {
        "a.weight": torch.ones(1, 4).to(torch.float8_e4m3fn),
        "a.weight_scale_inv": torch.tensor([[126, 129]]).byte(),
    }
    save_file(tensors, tmp_path / "file")
    lazy = {name: safe_open(tmp_path / "file", "pt").get_slice(name) for name in tensors}
    assert widened(lazy, {"quant_method": "fp8"}, torch.float32, "")["a.weight"][...].tolist() == [[0.5, 0.5, 4, 4]]


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({f"{LAYER}.weight_scale_inv": None}, "has no scales"),
        ({f"{LAYER}.weight_scale_inv": torch.ones(5, 3)}, "fits no blocks"),
        ({f"{LAYER}.weight": torch.ones(48, 16, dtype=torch.int8)}, "belongs to no FP8 weight"),
    ],
)
def test_an_unknown_fp8_layout_is_refused_by_name(change, problem, tmp_path):
    weights = {name: tensor for name, tensor in (weights_of(fp8()[0]) | change).items() if tensor is not None}
    folder = rewritten(fp8()[0], tmp_path / "llm", weights)
    for keys in ({}, NF4):
        with pytest.raises(InputError, match=f"layout of fp8 .*{LAYER}.* {problem}"):
            logits(folder, **keys)


@pytest.mark.parametrize(
    "declared",
    [
        {"quant_method": "awq", "bits": 4},
        {"quant_method": "next-years"},
        {"quant_method": "compressed-tensors", "format": "pack-quantized"},
    ],
    ids=lambda declared: declared["quant_method"],
)
def test_other_formats_are_refused_by_name_on_every_path(declared, rows, tmp_path):
    folder = rewritten(tiny_models.llm(), tmp_path / "llm", quantization_config=declared)
    ways = (
        lambda: logits(folder),
        lambda: logits(folder, **NF4),
        lambda: backbones_of(config_of(folder))[1].lazy_weights({}, torch.float32),
        lambda: runs.train(tmp_path / "run", rows, text_model=folder, quantization_config={"mode": "qat"}),
    )
    for load in ways:
        with pytest.raises(InputError, match=f"stored in {declared['quant_method']}"):
            load()


def test_the_export_of_a_tuned_fp8_llm_holds_plain_floats_and_says_so(rows, tmp_path):
    run = runs.train(tmp_path / "run", rows, text_model=fp8()[0], max_steps=2, text_model_lora_config={"r": 2})
    api.export(model=str(run), output_dir=str(tmp_path / "out"), format="vllm")
    assert "quantization_config" not in json.loads((tmp_path / "out/config.json").read_text())["text_config"]
    wanted, found = (UltravoxModel.from_pretrained(one)(IDS).logits for one in (run, tmp_path / "out"))
    torch.testing.assert_close(found[..., : wanted.shape[-1]], wanted, atol=1e-4, rtol=1e-4)
