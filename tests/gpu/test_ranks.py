"""FSDP and DDP on two GPUs."""

import os

import pytest
import torch

from tests import runs, tiny_models
from tests.recordings import manifest, read_rows
from tests.training.objectives.exactness import SGD, assert_matches_reference, case_options
from ultravox.cli.launcher import RENDEZVOUS_VARIABLE, launch
from ultravox.model.input_errors import InputError

TWO = {"device": "cuda", "batch_size": 4}
SIXTEEN_BITS = runs.KL | runs.LORA | {"data_type": "bfloat16", "max_steps": 2, "lr": 1e-3}
NF4 = SIXTEEN_BITS | {"quantization_config": {"mode": "nf4"}, "max_steps": 1}
ACCUMULATED = {"batch_size": 2, "grad_accum_steps": 2}
FOLLOWING = {
    "fsdp": ("fsdp", SIXTEEN_BITS | {"gradient_checkpointing": True, "keep_products": True}),
    "fsdp-frozen": ("fsdp", runs.KL | {"data_type": "bfloat16", "max_steps": 2, "lr": 1e-3, "torch_compile": True}),
    "fsdp-full": ("fsdp", SIXTEEN_BITS | {"text_model_lora_config": {"unfreeze_layers": [".*"]}}),
    "fsdp-warm": ("fsdp", SIXTEEN_BITS | {"alignment_config": {"steps": 2, "weight": 0.3}, "stack_factor": 2}),
    "ddp": ("ddp", SIXTEEN_BITS),
}


@pytest.fixture(scope="module")
def ranked(varied_rows, tmp_path_factory):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    folder = tmp_path_factory.mktemp("ranks")
    rows, scored = manifest(folder / "rows", 8), {"eval_sets": manifest(folder / "few", 3), "eval_max_tokens": 3}
    wide = tiny_models.save_llm(folder / "wide", hidden_size=128, intermediate_size=256)
    exact = SGD | case_options(folder, "qwen2", "kl", "lora", "live") | scored | {"val_sets": varied_rows}
    plans = {f"exact-{name}": (varied_rows, exact | {"backend": name}) for name in ("fsdp", "ddp")}
    plans |= {name: (rows, keys | ACCUMULATED | {"backend": backend}) for name, (backend, keys) in FOLLOWING.items()}
    plans |= {
        f"nf4-{kind}": (rows, NF4 | {"use_fsdp": True, "text_model": wide, "data_type": kind})
        for kind in ("float16", "bfloat16")
    }
    continued = {"model_load_dir": folder / "exact-fsdp/checkpoint-1", "resume_from_load_dir": True}
    plans["resumed"] = varied_rows, plans["exact-fsdp"][1] | continued | {"do_eval": False}
    runs.train_on_ranks([runs.flags(folder / name, data, **TWO | keys) for name, (data, keys) in plans.items()])
    return folder, plans


@pytest.mark.parametrize("backend", ["fsdp", "ddp"])
def test_fp32_matches_the_reference_and_is_scored(backend, ranked, varied_rows):
    folder, plans = ranked
    assert_matches_reference(folder / f"exact-{backend}", varied_rows, plans[f"exact-{backend}"][1])
    assert read_rows(folder / "exact-fsdp/predictions.jsonl") == read_rows(folder / "exact-ddp/predictions.jsonl")


def test_a_sharded_run_resumes(ranked):
    torch.testing.assert_close(runs.weights(ranked[0] / "resumed"), runs.weights(ranked[0] / "exact-fsdp"))


@pytest.mark.parametrize("name", FOLLOWING)
def test_accumulating_in_16_bits_follows_fp32_on_cpu(name, ranked, tmp_path):
    folder, plans = ranked
    exact = runs.train(
        tmp_path, plans[name][0], **FOLLOWING[name][1] | {"data_type": "float32", "torch_compile": False}
    )
    for key in ("loss", "grad_norm"):
        assert runs.figures(folder / name, key) == pytest.approx(runs.figures(exact, key), rel=0.05)


@pytest.mark.parametrize("data_type", ["float16", "bfloat16"])
def test_nf4_weights_are_gathered_as_they_were_loaded(data_type, ranked, tmp_path):
    """Held as 16-bit floats, the bytes that look like NaN would be rewritten."""
    rows, keys = ranked[1][f"nf4-{data_type}"]
    whole = runs.train(tmp_path, rows, **keys | {"use_fsdp": False, "device": "cuda"})
    assert runs.figures(ranked[0] / f"nf4-{data_type}") == pytest.approx(runs.figures(whole), rel=0.01)


def test_a_slurm_task_that_sees_one_gpu_trains_whatever_its_local_rank(rows, tmp_path):
    rank = {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2", "CUDA_VISIBLE_DEVICES": "0"}
    loopback = {RENDEZVOUS_VARIABLE: f"file://{tmp_path}/rendezvous", "NCCL_SOCKET_IFNAME": "lo"}
    words = runs.flags(tmp_path / "run", rows, device="cuda", backend="ddp", max_steps=2)
    result = runs.command("train", *words, env=os.environ | rank | loopback)
    assert result.returncode == 0, result.stderr
    assert runs.logged_steps(tmp_path / "run") == [1, 2]


def test_two_processes_on_one_gpu_are_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    joining = "from ultravox.cli.terminal import run_command; from ultravox.runtime.ranks import join_ranks; "
    with pytest.raises(InputError, match="2 processes need a GPU each, and have 1"):
        launch(["-c", joining + "exit(run_command(lambda _: join_ranks('cuda').rank * 0))"], 2)
