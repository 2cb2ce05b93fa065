"""backend xla against plain torch. scripts/test-xla runs these; elsewhere they are skipped."""

import importlib.util
import json
import subprocess
import sys

import pytest
import torch
import transformers

from tests import runs, tiny_models

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch_xla"), reason="needs torch_xla")

# One process for each run, since SPMD mode cannot be left once entered.
TRAIN_AND_REPORT = """
import json, sys
from ultravox.train import main
from ultravox.training.step import StepRunner
import torch_xla.debug.metrics as metrics
import torch_xla

compiles, shardings, step = [], set(), StepRunner.step

def counted_step(self, root, *arguments):
    result = step(self, root, *arguments)
    compiles.append(metrics.metric_data("CompileTime")[0])
    shardings.update(torch_xla._XLAC._get_xla_sharding_spec(weight) for weight in root.parameters())
    return result

StepRunner.step = counted_step
main(sys.argv[1:])
print(json.dumps({"compiles": compiles, "shardings": sorted(shardings)}))
"""


def train_on_xla(folder, rows, **options):
    words = runs.flags(folder, rows, backend="xla", device="auto", **options)
    result = subprocess.run([sys.executable, "-c", TRAIN_AND_REPORT, *words], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


def train_plainly(folder, rows, **options):
    result = runs.command("train", *runs.flags(folder, rows, **options))
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("loss", ["ce", "kl"])
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_five_steps_match_plain_torch_and_load_in_the_pipeline(family, loss, varied_rows, tmp_path):
    options = {"text_model": tiny_models.llm(family), "loss_config": {"loss_function": loss}, "max_steps": 5}
    options |= {"batch_size": 5, "max_dropped_frames": 7, "val_sets": varied_rows, "val_steps": 5, "lr": 1e-3}
    options |= runs.LORA if loss == "kl" else {}
    report = train_on_xla(tmp_path / "xla", varied_rows, **options)
    train_plainly(tmp_path / "plain", varied_rows, **options)
    for key in ("loss", "val_loss"):
        assert runs.figures(tmp_path / "xla", key) == pytest.approx(runs.figures(tmp_path / "plain", key), abs=1e-4)
    assert all("devices=[2" in sharding for sharding in report["shardings"])
    torch.testing.assert_close(runs.weights(tmp_path / "xla"), runs.weights(tmp_path / "plain"), atol=1e-4, rtol=0)
    clip = varied_rows.replace("rows.jsonl", "0.wav")
    pipes = [transformers.pipeline(model=str(tmp_path / name), trust_remote_code=True) for name in ("xla", "plain")]
    assert pipes[0](clip, max_new_tokens=5) == pipes[1](clip, max_new_tokens=5) != ""


def test_compilation_stops_and_a_checkpoint_resumes(rows, tmp_path):
    options = {"batch_size": 4, "max_steps": 20, "save_steps": 15, "lr": 1e-3}
    compiles = train_on_xla(tmp_path / "straight", rows, **options)["compiles"]
    assert compiles[14] == compiles[7]
    start = {"model_load_dir": tmp_path / "straight/checkpoint-15", "resume_from_load_dir": True}
    train_on_xla(tmp_path / "resumed", rows, **options, **start)
    assert runs.figures(tmp_path / "resumed") == pytest.approx(runs.figures(tmp_path / "straight")[15:], abs=1e-5)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"text_model": "mixtral"}, "cannot lay out"), ({"text_model": "gpt_neox"}, "cannot lay out"), ({}, "Whisper")],
)
def test_a_model_that_cannot_be_laid_out_is_refused(options, cause, rows, tmp_path):
    models = (
        {"text_model": tiny_models.llm(options["text_model"])}
        if options
        else {"audio_model": tiny_models.encoder("hubert")}
    )
    result = runs.command("train", *runs.flags(tmp_path, rows, backend="xla", **models))
    assert result.returncode == 2
    assert cause in result.stderr
