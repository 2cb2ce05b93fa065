import dataclasses
import json
import subprocess
import sys

import pytest
import simple_parsing.docstring

from tests import runs, tiny_models
from tests.recordings import spoken_rows, write_rows
from ultravox.__main__ import COMMANDS, dispatch
from ultravox.cli.terminal import run_command
from ultravox.train import main
from ultravox.training.setup.settings import TrainSettings


def test_later_files_override_earlier_ones_and_flags_override_files(tmp_path):
    (tmp_path / "a.yaml").write_text(
        "lr: 1e-3\nseed: 1\ntext_model_lora_config: {r: 4, lora_alpha: 16}\nuse_fsdp: true\n"
    )
    (tmp_path / "b.yaml").write_text("\ufeffSeed: 2\r\ntext_model_lora_config: {r: 8}\r\ntrain_sets: x.jsonl\r\n")
    files = ["--config-path", str(runs.ROOT / "configs/small.yaml"), str(tmp_path / "a.yaml"), str(tmp_path / "b.yaml")]
    flags = ["--batch-size=3", "--use_fsdp", "false", "--loss_config", "{loss_function: kl}", "--resume"]
    flags += [
        "--text_model_lora_config.target-modules",
        "q_proj",
        "v_proj",
        "--val_sets",
        "007",
        "{name: y, weight: 2}",
    ]
    settings = runs.settings([*files, *flags, "--pad_audio_to_30s", "--exp_name", "x"])
    assert (settings.lr, settings.seed, settings.batch_size, settings.backend) == (1e-3, 2, 3, "auto")
    assert settings.eval_max_tokens == 256  # nothing comes from the demo
    assert dataclasses.astuple(settings.text_model_lora_config) == (8, 16, ["q_proj", "v_proj"], [])
    assert [(choice.name, choice.weight) for choice in settings.val_sets] == [("007", 1), ("y", 2)]
    assert settings.distils and settings.resume and settings.pad_audio_to_30s


def test_null_lifts_a_recipes_limit_and_an_unused_num_epochs_is_reported(log):
    files = ["--config_path", *(str(runs.ROOT / "configs" / name) for name in ("base.yaml", "small.yaml"))]
    flags = ["--max_response_tokens", "null", "--train_dataset_args.max_audio_duration_secs=null", "--num-epochs", "2"]
    settings = runs.settings([*files, *flags, "--train_sets", "x.jsonl"])
    assert settings.max_response_tokens is settings.train_dataset_args.max_audio_duration_secs is None
    assert "--num_epochs is unused" in log.text


def test_the_demo_applies_only_when_nothing_names_another_run():
    settings = runs.settings(["--use_fsdp", "--lr", "1"])
    assert settings.lr == 1 and "demo_corpus" in settings.train_sets[0].name


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_sise": 2}, "Unknown key 'batch_sise'. Did you mean 'batch_size'?"),
        ({"loss_config.kl_temprature": 2}, "Did you mean 'kl_temperature'?"),
        ({"lr": "fast"}, "lr must be a number, not 'fast'"),
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"train_sets": "absent.jsonl"}, "absent.jsonl does not exist"),
        ({"train_sets": []}, "train_sets is empty"),
        ({"train_sets": "librispeach-clean-transcription"}, "Did you mean 'librispeech-clean-transcription'?"),
        ({"config_path": "absent.yaml"}, "Cannot read the config file"),
        ({"text_model": "./absent"}, "folder './absent' does not exist"),
        ({"text_model": "no such id"}, "neither a folder nor a Hub model"),
        ({"audio_model": tiny_models.llm}, "audio_model is a 'llama' model"),
        ({"text_model": tiny_models.encoder}, "not a causal LM"),
        ({"model_load_dir": tiny_models.llm}, "not an Ultravox checkpoint"),
        ({"text_model_lora_config": {"r": 2, "target_modules": ["q_proj", "k_porj"]}}, "k_porj matches no module"),
        ({"audio_model_lora_config": {"unfreeze_layers": ["layers.7"]}}, "matches no weight"),
        ({"alignment_config": {"step": 5}}, "Did you mean 'steps'?"),
        ({"quantization_config": {"mode": "nf4", "bits": 8}}, "nf4 has 4 bits"),
        ({"quantization_config": {"bits": 4}}, "needs a mode"),
        (
            {"quantization_config": {"mode": "nf4"}, "text_model_lora_config": {"unfreeze_layers": [".*"]}},
            "cannot train",
        ),
        (
            {"quantization_config": {"mode": "qat"}, "text_model": lambda: tiny_models.llm("mixtral")},
            "mixture of experts",
        ),
        ({"loss_config": {"teacher_model": "any"}}, "nothing is distilled"),
        ({"log_model_artifact": True}, "needs wandb in report_logs_to"),
        ({"loss_mask_type": "all", **runs.KL}, "cannot be distilled"),
        ({"lr_scheduler": "cosine_with_min_lr"}, "lr_scheduler_kwargs do not suit"),
        ({"use_fsdp": True, "backend": "ddp"}, "contradicts"),
        ({"train_augmentations": ["pink_nose"]}, "Did you mean 'pink_noise'?"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_ends_in_one_message_and_leaves_the_folder_free(options, message, rows, tmp_path, capsys):
    options = {"train_sets": rows} | {key: value() if callable(value) else value for key, value in options.items()}
    assert run_command(main, runs.flags(tmp_path, **options)) == 2
    error = capsys.readouterr().err
    assert message in error.splitlines()[-1]
    assert "Traceback" not in error
    assert list(tmp_path.iterdir()) == []


def test_a_shape_set_against_the_loaded_model_is_refused(overfitted, rows, tmp_path, capsys):
    assert run_command(main, runs.flags(tmp_path, rows, model_load_dir=overfitted[0], stack_factor=4)) == 2
    assert "stack_factor is 4, but the model in model_load_dir has 8" in capsys.readouterr().err


def test_mismatched_placeholders_give_one_message_from_two_ranks(tmp_path):
    rows = [row | {"prompt": "<|audio|> and <|audio|>"} for row in spoken_rows(tmp_path, 2)]
    result = runs.command(
        "train", *runs.flags(tmp_path / "run", write_rows(tmp_path / "rows.jsonl", rows), use_fsdp=True)
    )
    assert result.returncode == 2
    (message,) = result.stderr.splitlines()
    assert "line 1: The prompt has 2 <|audio|> placeholder(s) for 1 audio clip(s)" in message


@pytest.mark.parametrize("name", COMMANDS)
def test_help_needs_no_heavy_import(name):
    script = "import sys; sys.modules.update(torch=None, numpy=None); import ultravox.__main__ as m; m.main()"
    result = subprocess.run([sys.executable, "-c", script, name, "--help"], capture_output=True, text=True)
    assert (result.returncode, result.stdout.split()[:3]) == (0, ["usage:", "ultravox", name])


def test_every_key_is_explained():
    for field in dataclasses.fields(TrainSettings):
        if not dataclasses.is_dataclass(field.type):
            assert simple_parsing.docstring.get_attribute_docstring(TrainSettings, field.name).docstring_below, (
                field.name
            )


def test_an_unknown_command_names_the_nearest(capsys):
    assert run_command(dispatch, ["trian"]) == 2
    assert "Did you mean 'train'?" in capsys.readouterr().err


def test_a_recipe_with_a_warm_start_takes_a_loaded_models_stack_factor(overfitted, rows, tmp_path, log):
    keys = {"model_load_dir": overfitted[0], "stack_factor": 5, "alignment_config": {"steps": 9}, "max_steps": 1}
    assert json.loads((runs.train(tmp_path, rows, **keys) / "config.json").read_text())["stack_factor"] == 8
    assert "stack_factor is 8, as the projector comes from model_load_dir" in log.text
