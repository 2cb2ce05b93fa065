import csv
import json
import subprocess
import sys

import pytest
import yaml

from tests import runs, tiny_models
from ultravox import bench
from ultravox.benchmark.matrix import read_scenarios
from ultravox.benchmark.synthetic import run_synthetic


def benchmarked(folder, rows, scenarios, **keys):
    defaults = {"text_model": tiny_models.llm(), "audio_model": tiny_models.encoder(), "projector_hidden_size": 32}
    defaults |= {"train_sets": rows, "num_epochs": 2, "lr_scheduler": "constant", "max_grad_norm": 0}
    defaults |= {"data_type": "float32", "device": "cpu", **keys}
    (folder / "scenarios.yaml").write_text(yaml.safe_dump({"defaults": defaults, "scenarios": scenarios}))
    bench.main(["--scenarios", str(folder / "scenarios.yaml"), "--output-dir", str(folder)])
    return list(csv.DictReader((folder / "results.csv").read_text().splitlines()))


@pytest.mark.skipif(not tiny_models.LONG, reason="starts two pairs of ranks; set ULTRAVOX_TEST_LONG=1")
def test_nf4_under_fsdp_reaches_the_stock_recipes_loss(rows, tmp_path):
    llm = tiny_models.save_llm(tmp_path / "llm", hidden_size=64, head_dim=16, intermediate_size=128)
    keys = {"text_model": llm, "quantization_config": {"mode": "nf4"}, "text_model_lora_config": {"r": 2}}
    scenarios = [{"matrix": {"path": ["baseline", "fast"]}}]
    baseline, fast = benchmarked(tmp_path, rows, scenarios, **keys, use_fsdp=True)
    assert (baseline["error"], fast["error"]) == ("", "")
    assert float(fast["final_loss"]) == pytest.approx(float(baseline["final_loss"]), abs=1e-3)


def test_both_paths_reach_the_same_loss_and_a_failure_is_a_row(rows, tmp_path):
    scenarios = [
        {"name": "=absent", "train_sets": "absent.jsonl"},
        {"name": "tiny", "matrix": {"path": ["baseline", "fast"]}},
    ]
    failed, baseline, fast = benchmarked(tmp_path, rows, scenarios, **runs.KL)
    assert (failed["scenario"], failed["status"]) == ("'=absent", "failed")
    assert "absent.jsonl does not exist" in failed["error"]
    assert float(fast["final_loss"]) == pytest.approx(float(baseline["final_loss"]), abs=1e-4)
    assert all(float(fast[key]) > 0 for key in ("audio_seconds_per_second", "peak_memory_mb", "matmul_share"))
    assert int(fast["operators_per_step"]) > 100 and int(fast["host_syncs_per_step"]) == 1 < int(
        baseline["host_syncs_per_step"]
    )
    assert "torch" in fast["versions"]
    assert "| tiny path=fast | ok |" in (tmp_path / "results.md").read_text()
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")


WITH_ONLY_TORCH_AND_TRANSFORMERS = """
import json, sys
sys.modules.update(dict.fromkeys(["av", "datasets", "jiwer", "librosa", "peft", "pyarrow", "simple_parsing", "wandb"]))
import ultravox.bench, ultravox.benchmark.one_scenario
from ultravox.benchmark.synthetic import run_synthetic
keys = json.loads(sys.argv[1])
paths = (False, False), (True, False), (True, True)
print([run_synthetic(keys | {"cache": cache}, fast)["final_loss"] for fast, cache in paths])
"""


def tiny_gpu_scenario(name):
    keys = read_scenarios(str(runs.ROOT / "configs/bench/gpu.yaml"))[name]
    keys["text_config"] |= {"hidden_size": 64, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 99}
    keys["text_config"] |= {"initializer_range": 0.5}
    keys["audio_config"] |= {"d_model": 40, "encoder_layers": 1, "encoder_ffn_dim": 8, "encoder_attention_heads": 2}
    keys |= {"device": "cpu", "data_type": "float32", "torch_compile": False, "num_workers": 0, "eval_max_tokens": 3}
    del keys["synthetic"]
    return keys | {"rows": 4, "batch_size": 2, "projector_hidden_size": 8}


@pytest.mark.parametrize("name", ["QLoRA", "warm start", "generation by transformers", "generation"])
def test_the_other_jobs_of_the_gpu_scenario_run_on_a_cpu(name):
    keys = tiny_gpu_scenario(name)
    row = run_synthetic(keys, fast=keys.pop("path", "fast") == "fast")
    assert row["samples_per_second"] > 0 and (row["final_loss"] is None) == name.startswith("generation")


def test_the_gpu_scenario_needs_no_data_library_and_its_paths_agree():
    keys = tiny_gpu_scenario("fast")
    result = subprocess.run(
        [sys.executable, "-c", WITH_ONLY_TORCH_AND_TRANSFORMERS, json.dumps(keys)], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    baseline, *fast = json.loads(result.stdout)
    assert fast == pytest.approx([baseline] * 2, rel=1e-4)
