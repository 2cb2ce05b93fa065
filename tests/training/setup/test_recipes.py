"""Every recipe, laid over the files that its header names, for two steps with tiny stand-in models."""

import re
import runpy

import pytest

from tests import runs, tiny_models
from tests.recordings import read_rows
from ultravox import plan, train

RECIPES = sorted(path.name for path in (runs.ROOT / "configs").glob("*.yaml"))


def recipe_flags(name):
    command = re.search(r"--config_path((?: configs/\S+)+)", (runs.ROOT / "configs" / name).read_text())
    return [
        "--config_path",
        *(str(runs.ROOT / file) for file in (command[1].split() if command else [f"configs/{name}"])),
    ]


def stand_ins(name, rows, folder, start):
    words = [*recipe_flags(name), "--train_sets", rows, "--output_dir", str(folder / name)]
    if name in ("adapt.yaml", "qad_small.yaml", "pad_for_gguf.yaml"):
        words += ["--model_load_dir", str(start)]
    else:
        words += ["--text_model", tiny_models.llm(), "--audio_model", tiny_models.encoder()]
        words += ["--projector_hidden_size", "32"]
    settings = runs.settings(words)
    words += ["--audio_model", "openai/whisper-tiny"] if settings.hint_config.enabled else []  # it has a decoder
    loss = settings.val_sets and settings.loss_of(settings.val_sets[0])
    words += ["--val_sets", f"{{name: {rows}, loss_function: {loss}}}"] if loss else []
    words += ["--eval_sets", rows, "--eval_max_tokens", "2"] if settings.eval_sets else []
    words += ["--alignment_config.steps", "2"] if settings.alignment_config.steps else []
    # XLA needs an environment of its own, where tests/xla runs it.
    words += ["--backend", "auto"] if settings.backend == "xla" else []
    small = ["--max_steps", "2", "--batch_size", "2", "--cache_max_gb", "0", "--num_workers", "0", "--device", "cpu"]
    return [*words, *small], settings.backend in ("ddp", "fsdp")


@pytest.fixture(scope="module")
def finished(rows, tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipes")
    start = runs.train(folder / "start", rows)
    commands = [stand_ins(name, rows, folder, start) for name in RECIPES]
    runs.train_on_ranks([words for words, several in commands if several])
    for words in (words for words, several in commands if not several):
        train.main(words)
    return folder


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_trains_for_two_steps(name, finished):
    assert runs.logged_steps(finished / name) == [1, 2]
    assert any("projector" in key for key in runs.weights(finished / name))


def test_adapting_reports_wer_and_distillation_loss_before_and_after(finished, rows):
    lines = read_rows(finished / "adapt.yaml/metrics.jsonl")
    assert [line["step"] for line in lines if f"eval/{rows}/wer" in line] == [0, 2]
    assert [line["step"] for line in lines if "val_loss" in line][::2] == [0, 2]
    assert (finished / "adapt.yaml/before/results.json").exists()


@pytest.mark.parametrize(
    ("name", "llm", "processes", "memory"), [("distill_70b.yaml", "3.3-70b", 8, 80), ("qlora.yaml", "3.1-8b", 1, 24)]
)
def test_a_large_recipe_fits_the_hardware_that_it_names(name, llm, processes, memory, capsys):
    shapes = runs.ROOT / "configs/shapes"
    models = ["--text_model", shapes / f"llama-{llm}", "--audio_model", shapes / "whisper-large-v3-turbo"]
    plan.main([*recipe_flags(name), *map(str, [*models, "--num_processes", processes, "--device_memory_gb", memory])])
    assert "It fits" in capsys.readouterr().out


def test_the_reference_of_keys_is_current():
    script = runpy.run_path(str(runs.ROOT / "scripts/make_key_reference.py"))
    assert script["PAGE"].read_text() == script["render"](), "run scripts/make_key_reference.py"
