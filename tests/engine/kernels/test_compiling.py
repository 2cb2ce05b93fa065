"""Compiled layers, through whole runs. ULTRAVOX_TEST_LONG=1 compiles every packed family, which takes a while."""

import gc
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from torch.torch_version import TorchVersion

from tests import runs, tiny_models
from tests.evaluation.scores import predicted
from tests.recordings import manifest
from tests.runs import cut_back
from tests.training.objectives.exactness import SGD, assert_matches_reference, case_options
from ultravox import UltravoxConfig
from ultravox.benchmark.dispatch_counts import counted_step
from ultravox.engine.forward.llm_families import FAMILIES
from ultravox.engine.kernels.compile_policy import Work, choose_compiling
from ultravox.engine.kernels.frozen_products import leave_the_file, place_side_by_side
from ultravox.model.input_errors import InputError
from ultravox.runtime.ranks import Ranks

LONG = bool(os.environ.get("ULTRAVOX_TEST_LONG"))
CASES = {"llama": ("llama", {})}
if LONG:
    CASES |= {family: (family, {}) for family, entry in FAMILIES.items() if not entry.shares_keys}
    CASES |= {"gemma3": ("gemma3", {})}
    CASES |= {"checkpointing": ("qwen2", {"gradient_checkpointing": True}), "encoder": ("llama", runs.LORA)}


def options(folder, name):
    family, own = CASES[name]
    return case_options(folder, family, "kl", "lora", "live") | own | {"torch_compile": True}


@pytest.mark.parametrize("name", CASES)
def test_compiled_layers_match_the_reference(name, varied_rows, tmp_path):
    keys = options(tmp_path, name)
    torch.compiler.reset()  # another family's graph might fit
    run = runs.train(tmp_path / "run", varied_rows, **SGD, **keys)
    assert_matches_reference(run, varied_rows, keys)
    assert runs.figures(run, "compile_seconds")[0] > 0


@pytest.mark.parametrize("name", CASES)
def test_compiled_layers_match_the_reference_under_fsdp(name, varied_rows, tmp_path):
    keys = options(tmp_path, name) | ({} if LONG else {"loss_config": {"loss_function": "ce"}})
    runs.train_on_ranks([runs.flags(tmp_path / "run", varied_rows, **SGD, **keys, use_fsdp=True, batch_size=4)])
    assert_matches_reference(tmp_path / "run", varied_rows, keys)


def test_compiled_layers_match_the_reference_after_a_prompt_that_was_read_earlier(tmp_path):
    rows, keys = (
        manifest(tmp_path, 8),
        case_options(tmp_path, "llama", "kl", "frozen", "live") | {"torch_compile": True},
    )
    assert_matches_reference(runs.train(tmp_path / "run", rows, **SGD, **keys), rows, keys)


@pytest.mark.skipif(not LONG, reason="compiles for a minute")
def test_compiled_bfloat16_follows_float32(varied_rows, tmp_path):
    keys = options(tmp_path, "llama") | {"lr": 1e-3}
    exact = runs.train(tmp_path / "exact", varied_rows, **keys | {"torch_compile": False})
    fast = runs.train(tmp_path / "fast", varied_rows, **keys, data_type="bfloat16")
    for key in ("loss", "grad_norm"):
        assert runs.figures(fast, key) == pytest.approx(runs.figures(exact, key), rel=0.05)


def test_no_new_shape_compiles_again_and_a_resumed_run_has_the_same_bits(rows, tmp_path):
    keys = options(tmp_path, "llama") | {
        "max_steps": 8,
        "save_steps": 2,
        "save_total_limit": 0,
        "max_dropped_frames": 7,
    }
    straight = runs.train(tmp_path / "straight", rows, **keys)
    with torch.compiler.set_stance("fail_on_recompile"):
        runs.train(tmp_path / "other", rows, **keys | {"seed": 1, "batch_size": 10})
    torch.compiler.reset()  # as a new process, which meets other shapes first
    runs.assert_same_bits(runs.train(cut_back(straight, tmp_path / "run", 2), rows, **keys, resume=True), straight)


def test_a_compiled_step_dispatches_a_fraction_of_the_operators_and_waits_once(rows, tmp_path):
    keys = options(tmp_path, "llama") | {"text_model": tiny_models.save_llm(tmp_path / "llm", num_hidden_layers=30)}
    counts = {}
    for compiles in (False, True):
        with counted_step(2) as counts[compiles]:
            runs.train(tmp_path / str(compiles), rows, **keys | {"torch_compile": compiles, "max_steps": 2})
    assert counts[True]["operators_per_step"] < counts[False]["operators_per_step"] / 4
    assert counts[True]["host_syncs_per_step"] == counts[False]["host_syncs_per_step"] == 1


def test_compiled_generation_gives_the_same_replies(overfitted, tmp_path):
    rows = predicted(*overfitted, tmp_path, "--torch_compile", "--cache_dir", str(tmp_path / "cache"))
    assert [row["prediction"] for row in rows] == [row["reference"] for row in rows]


def test_joined_weights_keep_their_values_and_have_no_second_copy():
    layer = transformers.AutoModelForCausalLM.from_pretrained(tiny_models.llm()).requires_grad_(False).model.layers[0]
    before = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    place_side_by_side(layer)
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)
    weights = [getattr(layer.self_attn, f"{name}_proj").weight for name in "qkv"]
    assert {weight.untyped_storage().nbytes() for weight in weights} == {sum(weight.nbytes for weight in weights)}


def test_weights_that_leave_their_file_free_its_mapping(tmp_path):
    folder = tiny_models.save_llm(tmp_path / "llm")
    llm, maps = transformers.AutoModelForCausalLM.from_pretrained(folder), Path("/proc/self/maps")
    if not maps.exists():
        pytest.skip("needs Linux")
    assert str(folder) in maps.read_text()
    leave_the_file(llm)
    gc.collect()
    assert str(folder) not in maps.read_text()


@pytest.mark.parametrize(
    ("family", "tokens", "device", "ranks", "said"),
    [
        ("llama", 1e3, "cpu", 1, "not compiled: that would save about 0 s"),
        ("llama", 1e10, "cpu", 1, "are compiled, as there is work to repay it"),
        ("mixtral", 1e10, "cpu", 1, "leaves a 'mixtral' LLM as it is"),
        ("llama", 1e9, "cuda", 1, "not compiled: that would save about 7 s"),
    ],
)
def test_auto_says_what_it_chose(family, tokens, device, ranks, said, tmp_path, log):
    config = UltravoxConfig(text_model_id=tiny_models.llm(family), audio_model_id=tiny_models.encoder())
    chosen = choose_compiling(None, config, Work(tokens, 10), Ranks(torch.device(device), size=ranks), tmp_path)
    assert said in log.text and chosen == said.startswith("are compiled")


def test_torch_2_9_is_refused_by_its_version_and_auto_does_without(tmp_path, monkeypatch, log):
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.9.1"))
    config = UltravoxConfig(text_model_id=tiny_models.llm(), audio_model_id=tiny_models.encoder())
    rest = config, Work(1e10, 10), Ranks(torch.device("cpu")), tmp_path
    assert not choose_compiling(None, *rest) and "needs torch 2.10" in log.text
    with pytest.raises(InputError, match=r"needs torch 2\.10 or later, and this is 2\.9\.1"):
        choose_compiling(True, *rest)


@pytest.mark.parametrize(("words", "value"), [([], True), (["auto"], None), (["False"], False)])
def test_the_flag_takes_auto_as_well(words, value):
    assert runs.settings(["--torch_compile", *words]).torch_compile is value


def test_with_no_compiler_a_run_says_so_and_trains_eagerly(rows, tmp_path):
    words = runs.flags(tmp_path / "run", rows, torch_compile=True, cache_dir=tmp_path / "cache")
    environment = {name: value for name, value in os.environ.items() if name != "TORCHINDUCTOR_CACHE_DIR"}
    command = [sys.executable, "-m", "ultravox.train", *words]
    result = subprocess.run(command, capture_output=True, text=True, env=environment | {"CXX": str(tmp_path / "none")})
    assert result.returncode == 0 and "runs eagerly" in result.stderr and "C++ compiler" in result.stderr, result.stderr
    assert (tmp_path / "cache/compiled").is_dir()
    runs.assert_same_bits(tmp_path / "run", runs.train(tmp_path / "eager", rows))
