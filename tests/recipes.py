"""The recipes of configs/, with tiny backbones and few steps laid over them."""

import re

from tests import runs, tiny_models
from ultravox.cli.layered_settings import over_files

RECIPES = sorted(path.name for path in (runs.ROOT / "configs").glob("*.yaml"))


def _command(name):
    """The `train` command in a recipe's header."""
    found = re.search(r"^# +ultravox train (.*)", (runs.ROOT / "configs" / name).read_text(), re.MULTILINE)
    assert found, f"configs/{name} needs a comment with the command that trains it"
    return found[1]


def recipe_files(name):
    return [str(runs.ROOT / file) for file in re.findall(r"configs/\S+", _command(name))]


def recipe_keys(name):
    return over_files({"config_path": recipe_files(name)})


def stand_ins(name, rows, folder, start):
    """Keys for `train`. `start` is a trained model, for the recipes that go on from one. Every feature stays on."""
    own, hints = recipe_keys(name), recipe_keys(name).get("hint_config", {})
    keys = {"config_path": recipe_files(name), "train_sets": [rows], "output_dir": str(folder)}
    keys |= {"max_steps": 2, "batch_size": 2, "lr_warmup_steps": 0, "val_steps": 2, "save_steps": 0}
    keys |= {"data_type": "float32", "device": "cpu", "num_workers": 0, "cache_dir": f"{folder}-cache"}
    if "model_load_dir" in own or "--model_load_dir" in _command(name):
        keys["model_load_dir"] = str(start)
    else:
        encoder = tiny_models.whole_whisper() if hints.get("enabled") else tiny_models.encoder()
        keys |= {"text_model": tiny_models.llm(), "audio_model": encoder, "projector_hidden_size": 32}
    if hints.get("rescorer"):
        keys["hint_config"] = {"rescorer": tiny_models.llm()}
    if own.get("alignment_config", {}).get("steps"):
        keys["alignment_config"] = {"steps": 2, "batch_size": 2}
    for key in own.keys() & {"val_sets", "eval_sets"}:
        keys[key] = [one | {"name": rows} if isinstance(one, dict) else rows for one in own[key][:1]]
    return keys | {"eval_max_tokens": 2}
