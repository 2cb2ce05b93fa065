"""Training on one GPU gives the CPU's results, within budgets of waits and kernels."""

import pytest
import torch

from tests import pretend_cuda, runs, tiny_models
from tests.gpu.budgets import counted_calls
from tests.recordings import manifest
from tests.training.objectives.exactness import SGD, assert_matches_reference, case_options
from ultravox.engine.forward.llm_families import FAMILIES
from ultravox.engine.forward.runner import ModelRunner
from ultravox.model.input_errors import InputError
from ultravox.training.step import StepRunner

EVERYTHING = tiny_models.LONG or not pretend_cuda.IS_ON
BFLOAT16 = {"data_type": "bfloat16"}
COMPILED = BFLOAT16 | {"torch_compile": True}
CHEAP = {"gradient_checkpointing": True, "keep_products": True}


@pytest.mark.parametrize(
    ("family", "loss", "keys"),
    [
        *((family, "kl", {}) for family in ("llama", "gemma2", "mixtral", "gpt_neox")),
        ("gemma3_text", "ce", {"gradient_checkpointing": True, "grad_accum_steps": 2, "batch_size": 4}),
        ("llama", "ce", CHEAP),
        ("qwen2", "kl", {"torch_compile": True}),
    ],
)
def test_fp32_matches_the_reference(family, loss, keys, varied_rows, tmp_path):
    options = case_options(tmp_path, family, loss, "lora", "cache") | {"device": "cuda"} | keys
    assert_matches_reference(runs.train(tmp_path / "run", varied_rows, **SGD, **options), varied_rows, options)


SIXTEEN_BITS = {
    "bfloat16": ("llama", runs.LORA | BFLOAT16),
    "float16": ("gemma3_text", runs.LORA | {"data_type": "float16"}),
    "keep_products": ("llama", runs.LORA | BFLOAT16 | CHEAP),
    "wav2vec2": ("llama", BFLOAT16 | {"audio_model": "wav2vec2"}),
    "compiled": ("llama", COMPILED),
}
if EVERYTHING:
    SIXTEEN_BITS |= {f"{name}-compiled": (name, COMPILED) for name, family in FAMILIES.items() if family.dense}
    SIXTEEN_BITS |= {
        "float16-compiled": ("llama", COMPILED | {"data_type": "float16"}),
        "checkpointing-compiled": ("llama", COMPILED | {"gradient_checkpointing": True}),
        "encoder-compiled": ("llama", COMPILED | runs.LORA),
    }


@pytest.mark.parametrize("name", SIXTEEN_BITS)
def test_16_bit_and_compiled_runs_follow_fp32_on_cpu(name, varied_rows, tmp_path, monkeypatch):
    family, options = SIXTEEN_BITS[name]
    shared = runs.KL | {"text_model": tiny_models.llm(family), "text_model_lora_config": {"r": 2}, "lr": 1e-3}
    shared |= {"val_sets": varied_rows, "val_steps": 3, "max_steps": 3} | options
    shared["audio_model"] = tiny_models.encoder(options.get("audio_model", "whisper"))
    exact = runs.train(tmp_path / "cpu", varied_rows, **shared | {"data_type": "float32", "torch_compile": False})
    with counted_calls(monkeypatch, StepRunner, "step") as steps:
        fast = runs.train(tmp_path / "cuda", varied_rows, **shared, device="cuda", num_workers=1)
    for key in ("loss", "grad_norm", "val_loss"):
        assert runs.figures(fast, key) == pytest.approx(runs.figures(exact, key), rel=0.05)
    assert steps[-1].waits.total() == 1 or name == "wav2vec2", steps[-1].waits
    assert not steps[-1].attention_plans
    assert bool(runs.figures(fast, "compile_seconds")) == ("torch_compile" in options)


@pytest.mark.parametrize("keys", [{"data_type": "float32"}, BFLOAT16, COMPILED], ids=str)
def test_a_frozen_llm_reads_the_shared_prompt_once_a_run(keys, tmp_path, monkeypatch):
    rows, options = (
        manifest(tmp_path, 8),
        runs.KL | {"text_model": tiny_models.llm("qwen2"), "max_steps": 2, "lr": 1e-3},
    )
    with monkeypatch.context() as patching:
        patching.setattr(ModelRunner, "keeps_openings", False)
        each_pass = runs.train(tmp_path / "each", rows, **options)
    openings, step = [], StepRunner.step
    monkeypatch.setattr(
        StepRunner, "step", lambda *given: (openings.append(given[3].share.largest.opening), step(*given))[1]
    )
    once = runs.train(tmp_path / "once", rows, **options, **keys, device="cuda")
    assert min(openings) > 8
    for key in ("loss", "grad_norm"):
        assert runs.figures(once, key) == pytest.approx(
            runs.figures(each_pass, key), rel=1e-4 if "32" in str(keys) else 0.05
        )


FEATURES = {
    "nf4": {"quantization_config": {"mode": "nf4"}},
    "qat": {"quantization_config": {"mode": "qat"}},
    "warm_start": {"alignment_config": {"steps": 4, "weight": 0.3}, "stack_factor": 2, "frame_dropout": 0.1},
}


@pytest.mark.parametrize("name", FEATURES)
def test_quantized_and_warm_started_runs_follow_the_cpu(name, varied_rows, tmp_path):
    shared = runs.LORA | runs.KL | FEATURES[name] | {"text_model": tiny_models.llm("qwen2"), "lr": 1e-3, "max_steps": 2}
    exact = runs.train(tmp_path / "cpu", varied_rows, **shared)
    for data_type, tolerance in (("float32", 0.01), ("bfloat16", 0.1)):
        fast = runs.train(tmp_path / data_type, varied_rows, **shared, data_type=data_type, device="cuda")
        for key in ("loss", "alignment_loss", "ctc_loss"):
            assert runs.figures(fast, key) == pytest.approx(runs.figures(exact, key), rel=tolerance)


def test_a_resumed_run_follows_a_straight_one(varied_rows, tmp_path):
    keys = runs.KL | runs.LORA | BFLOAT16 | {"device": "cuda", "save_steps": 2, "lr": 1e-3}
    straight = runs.train(tmp_path / "straight", varied_rows, **keys)
    resumed = runs.train(runs.cut_back(straight, tmp_path / "run", 2), varied_rows, **keys, resume=True)
    assert runs.figures(resumed) == pytest.approx(runs.figures(straight), rel=1e-2)
    if pretend_cuda.IS_ON:  # a real GPU's kernels add in no fixed order
        runs.assert_same_bits(resumed, straight)


def test_running_out_of_memory_gives_advice(rows, tmp_path):
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.002)
    try:
        with pytest.raises(InputError, match="Out of memory on cuda"):
            runs.train(tmp_path, rows, device="cuda", projector_hidden_size=1 << 18)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
