import os
import re

import pytest
import torch
import yaml

from tests import runs, tiny_models
from tests.recordings import spoken_rows, write_rows
from ultravox import plan
from ultravox.data.catalog import catalog_examples, resolve_entry
from ultravox.model.input_errors import InputError
from ultravox.training.objectives.root import TrainingRoot

SHAPES = runs.ROOT / "configs/shapes"
LARGE = ["--text_model", str(SHAPES / "llama-3.3-70b"), "--audio_model", str(SHAPES / "whisper-large-v3-turbo")]
LARGE += ["--config_path", str(runs.ROOT / "configs/base.yaml"), "--num_processes", "8", "--device_memory_gb", "80"]


def planned(capsys, *words):
    plan.main(words)
    return capsys.readouterr().out


def test_70b_fits_eight_gpus_only_when_sharded_and_the_advice_works(capsys):
    text = planned(capsys, *LARGE)
    assert "70,553,706,496" in text
    assert "does not fit" in text
    advice = text.splitlines()[-1].split(": ")[-1].split()
    assert "--use_fsdp" in advice
    assert "It fits" in planned(capsys, *LARGE, *advice)


@pytest.mark.parametrize(("name", "weights"), [("qwen3-8b", "8,190,735,360"), ("qwen3-32b", "32,762,123,264")])
def test_the_shapes_of_qwen3_have_its_weights(name, weights, capsys):
    assert weights in planned(capsys, *LARGE, "--text_model", str(SHAPES / name))


def test_it_advises_a_batch_that_hides_the_gathering_and_says_that_times_are_modelled(capsys):
    text = planned(capsys, *LARGE, "--use_fsdp")
    step, hours = (float(re.search(pattern, text)[1]) for pattern in (r"step +(\S+) s", r"at (\S+) hours"))
    assert (
        f"gathering{step:13.3f} s" in text and "Advised batch_size: 16," in text and "modelled and not measured" in text
    )
    assert "10,000 steps" in text and hours == pytest.approx(10000 * step / 3600, abs=0.01)


@pytest.mark.parametrize("llm", ["tiny", "shapes"])
def test_long_prompts_and_more_clips_take_more_memory(llm, tmp_path, capsys):
    def activations(change):
        rows = write_rows(tmp_path / "rows.jsonl", [row | change(row) for row in spoken_rows(tmp_path, 8)])
        text_model = (
            SHAPES / "llama-3.1-8b"
            if llm == "shapes"
            else tiny_models.save_llm(tmp_path / "llm", intermediate_size=1 << 15)
        )
        keys = {"text_model": text_model, "device": "cuda", "device_memory_gb": 80, "data_type": "bfloat16"}
        text = planned(capsys, *runs.flags(tmp_path / "run", rows, **keys))
        assert ("4 characters each" in text) == (llm == "shapes")
        return float(re.search(r"activations +(\S+) GB", text)[1])

    bare = activations(lambda _: {})
    assert activations(lambda row: {"prompt": row["audio"] + " go" * 900 + " <|audio|>"}) > 5 * bare
    assert (
        activations(lambda row: {"audio": [row["audio"]] * 30, "text": ["go"] * 30, "prompt": "<|audio|>" * 30})
        > 2 * bare
    )


def test_sizes_on_disk_are_those_of_a_real_run(rows, tmp_path, capsys):
    options = runs.LORA | {"projector_hidden_size": 8192, "max_steps": 1, "save_steps": 1}
    model, checkpoint = map(
        float,
        re.search(
            r"On disk: (\S+) GB for the model, (\S+) GB", planned(capsys, *runs.flags(tmp_path, rows, **options))
        ).groups(),
    )
    runs.train(tmp_path, rows, **options)
    assert (tmp_path / "model.safetensors").stat().st_size / 1e9 == pytest.approx(model, abs=1e-3)
    assert sum(f.stat().st_size for f in tmp_path.glob("checkpoint-1/**/*")) / 1e9 == pytest.approx(
        checkpoint, abs=1e-3
    )


def test_running_out_of_memory_gives_the_plans_advice(rows, tmp_path, monkeypatch):
    monkeypatch.setattr(TrainingRoot, "forward", lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    with pytest.raises(InputError, match=r"Out of memory on cpu; the run needs about .* (smallest change|No setting)"):
        runs.train(tmp_path, rows)


def test_a_recipe_with_every_key_and_catalog_name_resolves_offline(tmp_path):
    recipe = yaml.safe_load((runs.ROOT / "tests/training/every_key.yaml").read_text())
    for name in catalog_examples():
        trains = any((split.split or split.name) == "train" for split in resolve_entry(name, []).splits)
        recipe["train_sets" if trains else "eval_sets"].append({"name": name, "weight": 0.5})
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    words = [*LARGE, "--config_path", tmp_path / "recipe.yaml"]
    result = runs.command("plan", *words, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert result.returncode == 0, result.stderr
    assert "fixie-ai/covost2, zh-CN_en, test" in result.stdout
    assert "fixie-ai/librispeech_asr, clean, train.100 + train.360" in result.stdout
    assert (
        "my-calls (streamed from fixie-ai/peoples_speech, clean, train, 1,000 rows, weight 2, CrossEntropy)"
        in result.stdout
    )
