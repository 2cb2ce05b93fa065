"""The recipes of configs/, with tiny backbones and few steps laid over them."""

import re

import soundfile

from tests import audio_llms, runs, tiny_models
from tests.chat_templates import NO_TOOLS_TEMPLATE, TOOLS, calls
from tests.recordings import speech, write_rows
from ultravox import api
from ultravox.cli.layered_settings import over_files

RECIPES = sorted(path.name for path in (runs.ROOT / "configs").glob("*.yaml"))
CALLS = [("walk", {"to": "up"}), ("walk", {"to": "down", "steps": 2}), ("walk", {"to": "up left"}), ("halt", {})]
# XLA needs an environment of its own, and tests/training/setup starts the recipes' ranks.
ONE_PROCESS = {"backend": "auto", "use_fsdp": False}
# A grammar holds only a model that begins a call, so that one must really learn. Its LLM, as SmolLM2, knows no tools.
LEARNS_CALLS = {"max_steps": 80, "batch_size": 4, "lr": 0.01, "chat_template": NO_TOOLS_TEMPLATE}
LEARNS_CALLS |= {"text_model_lora_config": {"unfreeze_layers": ["embed_tokens"]}, "min_confidence": 0.001}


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
    if name == "finetune.yaml":
        keys["model_load_dir"] = audio_llms.published("qwen3_asr")
    elif "model_load_dir" in own or "--model_load_dir" in _command(name):
        keys["model_load_dir"] = str(start)
    else:
        encoder = tiny_models.whole_whisper() if hints.get("enabled") else tiny_models.encoder()
        encoder = tiny_models.encoder("parakeet") if "parakeet" in own.get("audio_model", "") else encoder
        keys |= {"text_model": tiny_models.llm(), "audio_model": encoder, "projector_hidden_size": 32}
    if hints.get("rescorer"):
        keys["hint_config"] = {"rescorer": tiny_models.llm()}
    if own.get("alignment_config", {}).get("steps"):
        keys["alignment_config"] = {"steps": 2, "batch_size": 2}
    for key in own.keys() & {"val_sets", "eval_sets"}:
        keys[key] = [one | {"name": rows} if isinstance(one, dict) else rows for one in own[key][:1]]
    return keys | {"eval_max_tokens": 2}


def _rows_for(recipe, folder):
    """A clip of each phrase, with its transcript or, for a recipe that makes calls, with a call."""
    folder.mkdir()
    rows = [{"audio": f"{text}.wav", "text": text} for text in tiny_models.PHRASES]
    for row in rows:
        # Before half a minute of padding, a tiny LLM would hear no difference between short clips.
        word_seconds = 29.5 / len(row["text"].split()) if recipe.get("pad_audio_to_30s") else 0.2
        soundfile.write(folder / row["audio"], speech(row["text"], word_seconds=word_seconds), 16000)
    if recipe.get("constrain"):
        for row, call in zip(rows, CALLS, strict=True):
            row |= {"messages": [{"role": "user", "content": "<|audio|>"}, calls(call)], "tools": TOOLS}
    return write_rows(folder / "rows.jsonl", rows)


def train_recipe(name, run, start=None):
    """Trains into the folder `run`, in this process, and returns the manifest."""
    recipe = recipe_keys(name)
    manifest = _rows_for(recipe, run.with_name(f"{run.name}-rows"))
    api.train(**stand_ins(name, manifest, run, start) | ONE_PROCESS | (LEARNS_CALLS if recipe.get("constrain") else {}))
    return manifest


def train_calls(run, **keys):
    """A model without hints that has learnt CALLS by heart, and is held to its tools. Returns the manifest."""
    manifest = _rows_for({"constrain": True}, run.with_name(f"{run.name}-rows"))
    own = {"constrain": True, "min_confidence": 0, "chat_template_kwargs": {"tool_listing": "names"}}
    own |= {"text_model_lora_config": {"r": 4, "unfreeze_layers": [".*"]}}
    runs.train(run, manifest, **LEARNS_CALLS | own | keys)
    return manifest
