"""What only a GPU runs: the variable-length kernel, Triton code, CUDA graphs, and running out of device memory."""

import os
import types

import pytest
import torch

from tests import runs, tiny_models
from tests.evaluation.scores import predicted
from tests.exports import exported
from tests.recordings import read_rows
from tests.training.objectives.exactness import SGD, assert_matches_reference, case_options
from ultravox import infer
from ultravox.benchmark.dispatch_counts import counted_step
from ultravox.cli.launcher import RENDEZVOUS_VARIABLE
from ultravox.engine.forward.attention import FlashAttention, Reach, attention_for
from ultravox.engine.forward.llm_families import FAMILIES
from ultravox.engine.forward.runner import on_device
from ultravox.engine.forward.segments import Segment, lay_out_segments
from ultravox.model.input_errors import InputError

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
SEGMENTS = [Segment(0, 41), Segment(41, 150, 0, 41), Segment(191, 1, 0, 41), Segment(192, 70), Segment(262, 30, 0, 41)]
DENSE = [name for name, family in FAMILIES.items() if family.dense]


@pytest.mark.parametrize("reach", [Reach(True), Reach(True, window=7), Reach(False)], ids=str)
def test_the_variable_length_kernel_matches_fp32_attention(reach):
    device, results = torch.device("cuda"), []
    config = types.SimpleNamespace(num_attention_heads=4, head_dim=64)
    segments = SEGMENTS if reach.causal else [Segment(one.start, one.length) for one in SEGMENTS]
    layout = on_device(lay_out_segments(segments, 300, 1 if reach.causal else None), device)
    torch.manual_seed(0)
    inputs = [torch.randn(300, heads, 64, device=device).half() for heads in (4, *[2 if reach.causal else 4] * 2, 4)]
    for dtype in (torch.float16, torch.float32):
        attention = attention_for(layout, reach, config, dtype)
        assert isinstance(attention, FlashAttention) == (dtype == torch.float16)
        *tensors, upstream = (tensor.to(dtype).detach().requires_grad_() for tensor in inputs)
        output = attention.attend(*tensors, 0.125, None)[:292]  # the rest only fills up the shape
        results.append([tensor.float() for tensor in (output, *torch.autograd.grad(output, tensors, upstream[:292]))])
    torch.testing.assert_close(*results, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gemma2", "mixtral", "gpt_neox"])
def test_fp32_matches_the_reference(family, varied_rows, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    options = case_options(tmp_path, family, "kl", "lora", "cache") | {"device": "cuda"}
    assert_matches_reference(runs.train(tmp_path / "run", varied_rows, **SGD, **options), varied_rows, options)


def test_compiled_fp32_matches_the_reference(varied_rows, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    options = case_options(tmp_path, "qwen2", "kl", "lora", "live") | {"device": "cuda", "torch_compile": True}
    assert_matches_reference(runs.train(tmp_path / "run", varied_rows, **SGD, **options), varied_rows, options)


COMPILED = {"data_type": "bfloat16", "torch_compile": True}
SIXTEEN_BITS = {f"{name}-compiled": (name, COMPILED) for name in DENSE}
SIXTEEN_BITS |= {
    f"{name}-{kind}": (name, runs.LORA | {"data_type": kind})
    for name in ("llama", "gemma3_text")
    for kind in ("bfloat16", "float16")
}
SIXTEEN_BITS |= {
    "float16-compiled": ("llama", COMPILED | {"data_type": "float16"}),
    "checkpointing-compiled": ("llama", COMPILED | {"gradient_checkpointing": True}),
    "encoder-compiled": ("llama", COMPILED | runs.LORA),
}


@pytest.mark.parametrize("name", SIXTEEN_BITS)
def test_16_bit_and_compiled_runs_follow_fp32_on_cpu(name, varied_rows, tmp_path):
    family, options = SIXTEEN_BITS[name]
    shared = runs.KL | {"text_model": tiny_models.llm(family), "text_model_lora_config": {"r": 2}, "lr": 1e-3}
    shared |= {"val_sets": varied_rows, "val_steps": 2, "save_steps": 2}  # neither falls in the counted step
    exact = runs.train(
        tmp_path / "cpu", varied_rows, **shared | {key: options[key] for key in runs.LORA.keys() & options}
    )
    with counted_step(4) as counts:
        fast = runs.train(tmp_path / "cuda", varied_rows, **shared | options, device="cuda", num_workers=2)
    for key in ("loss", "grad_norm", "val_loss"):
        assert runs.figures(fast, key) == pytest.approx(runs.figures(exact, key), rel=0.05)
    assert counts["host_syncs_per_step"] == 1
    assert bool(runs.figures(fast, "compile_seconds")) == ("torch_compile" in options)


def test_a_slurm_task_that_sees_one_gpu_trains_whatever_its_local_rank(rows, tmp_path):
    rank = {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2", "CUDA_VISIBLE_DEVICES": "0"}
    loopback = {RENDEZVOUS_VARIABLE: f"file://{tmp_path}/rendezvous", "NCCL_SOCKET_IFNAME": "lo"}
    words = runs.flags(tmp_path / "run", rows, device="cuda", backend="ddp", val_sets=rows, save_steps=2)
    result = runs.command("train", *words, env=os.environ | rank | loopback)
    assert result.returncode == 0, result.stderr
    assert runs.logged_steps(tmp_path / "run") == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("family", "compiles"), [*((name, False) for name in FAMILIES), ("llama", True), ("gemma2", True)]
)
def test_generation_gives_the_cpus_replies_as_the_cache_grows(family, compiles, rows, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    run = runs.train(tmp_path / "run", rows, text_model=tiny_models.llm(family), max_steps=1)
    flags = ["--eval_max_tokens", "130", "--data_type", "float32"]
    on_gpu = predicted(run, rows, tmp_path / "gpu", *flags, "--device", "cuda", "--torch_compile", str(compiles))
    on_cpu = predicted(run, rows, tmp_path / "cpu", *flags, "--device", "cpu")
    assert sum(ours == theirs for ours, theirs in zip(on_gpu, on_cpu, strict=True)) >= len(on_cpu) - 1  # a near tie


def test_running_out_of_memory_gives_advice(rows, tmp_path):
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.002)
    try:
        with pytest.raises(InputError, match="Out of memory on cuda"):
            runs.train(tmp_path, rows, device="cuda", projector_hidden_size=1 << 18)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


FEATURES = {
    "nf4": {"quantization_config": {"mode": "nf4"}},
    "qat": {"quantization_config": {"mode": "qat"}},
    "warm_start": {"alignment_config": {"steps": 4, "weight": 0.3}, "stack_factor": 2, "frame_dropout": 0.1},
}


@pytest.mark.parametrize("data_type", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", FEATURES)
def test_quantized_and_warm_started_runs_follow_the_cpu(name, data_type, varied_rows, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    shared = runs.LORA | runs.KL | FEATURES[name] | {"text_model": tiny_models.llm("qwen2"), "lr": 1e-3}
    exact = runs.train(tmp_path / "cpu", varied_rows, **shared)
    fast = runs.train(tmp_path / "cuda", varied_rows, **shared, data_type=data_type, device="cuda")
    for key in ("loss", "alignment_loss", "ctc_loss"):
        assert runs.figures(fast, key) == pytest.approx(
            runs.figures(exact, key), rel=0.01 if "32" in data_type else 0.1
        )


@pytest.mark.parametrize("data_type", ["float32", "bfloat16"])
def test_a_packed_model_is_scored_and_answers_on_the_gpu(data_type, overfitted, tmp_path, capsys):
    folder, manifest = overfitted
    packed, flags = exported(tmp_path / "int8", folder, quantize="int8"), ["--device", "cuda", "--data_type", data_type]
    assert all(row["prediction"] == row["reference"] for row in predicted(packed, manifest, tmp_path, *flags))
    infer.main(["--model", str(packed), "--audio", manifest.replace("rows.jsonl", "3.wav"), *flags])
    assert capsys.readouterr().out == read_rows(manifest)[3]["text"] + "\n"
