"""What particular recipes promise. tests/test_recipes.py takes every one through the product, in one process."""

import json
import runpy

import pytest

from tests import runs
from tests.recipes import RECIPES, recipe_files, recipe_keys, stand_ins
from tests.recordings import read_rows
from ultravox import api, plan


def is_for_ranks(name):
    return recipe_keys(name).get("use_fsdp") or recipe_keys(name).get("backend") in ("ddp", "fsdp")


def test_the_recipes_for_several_ranks_train_on_them(rows, tmp_path):
    names, start = list(filter(is_for_ranks, RECIPES)), runs.train(tmp_path / "start", rows, max_steps=1)
    assert names
    commands = []
    for name in names:
        keys, overlay = stand_ins(name, rows, tmp_path / name, start), tmp_path / f"over-{name}"
        files = keys.pop("config_path")
        overlay.write_text(json.dumps(keys))
        commands.append(["--config_path", *files, str(overlay)])
    runs.train_on_ranks(commands)
    for name in names:
        assert runs.logged_steps(tmp_path / name) == [1, 2]
        assert any("projector" in key for key in runs.weights(tmp_path / name))


def test_adapting_reports_wer_and_distillation_loss_before_and_after(rows, tmp_path):
    run = api.train(**stand_ins("adapt.yaml", rows, tmp_path / "run", runs.train(tmp_path / "start", rows))).output_dir
    lines = read_rows(run / "metrics.jsonl")
    assert [line["step"] for line in lines if f"eval/{rows}/wer" in line] == [0, 2]
    assert [line["step"] for line in lines if "val_loss" in line] == [0, 2]
    assert (run / "before/results.json").exists()


@pytest.mark.parametrize(
    ("name", "llm", "processes", "memory"), [("distill_70b.yaml", "3.3-70b", 8, 80), ("qlora.yaml", "3.1-8b", 1, 24)]
)
def test_a_large_recipe_fits_the_hardware_that_it_names(name, llm, processes, memory, capsys):
    shapes = runs.ROOT / "configs/shapes"
    models = ["--text_model", shapes / f"llama-{llm}", "--audio_model", shapes / "whisper-large-v3-turbo"]
    plan.main(
        [
            "--config_path",
            *recipe_files(name),
            *map(str, [*models, "--num_processes", processes, "--device_memory_gb", memory]),
        ]
    )
    assert "It fits" in capsys.readouterr().out


def test_the_reference_of_keys_is_current():
    script = runpy.run_path(str(runs.ROOT / "scripts/make_key_reference.py"))
    assert script["PAGE"].read_text() == script["render"](), "run scripts/make_key_reference.py"
