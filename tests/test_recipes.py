"""Every recipe in configs/ trains, and its model gives one reply through every door. A new one joins by existing."""

import json

import gguf
import pytest
import soundfile

from tests import doors, runs, tiny_models
from tests.chat_templates import NO_TOOLS_TEMPLATE, TOOLS, calls
from tests.recipes import RECIPES, recipe_keys, stand_ins
from tests.recordings import speech, write_rows
from ultravox import api

TOKENS = 24
CALLS = [("walk", {"to": "up"}), ("walk", {"to": "down", "steps": 2}), ("walk", {"to": "up left"}), ("halt", {})]
# XLA needs an environment of its own, and tests/training/setup starts the recipes' ranks.
ONE_PROCESS = {"backend": "auto", "use_fsdp": False}
# A grammar holds only a model that begins a call, so that one must really learn. Its LLM, as SmolLM2, knows no tools.
LEARNS_CALLS = {"max_steps": 80, "batch_size": 4, "lr": 0.01, "chat_template": NO_TOOLS_TEMPLATE}
LEARNS_CALLS |= {"text_model_lora_config": {"unfreeze_layers": ["embed_tokens"]}}


def rows_for(recipe, folder):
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


@pytest.fixture(scope="module")
def start(rows, tmp_path_factory):
    folder = tmp_path_factory.mktemp("start")
    llm = tiny_models.save_llm(folder / "llm", intermediate_size=64)  # whole groups of 32, for QAT
    return runs.train(folder / "run", rows, text_model=llm)


@pytest.fixture(scope="module")
def from_remote_code(tmp_path_factory):
    with doors.remote_code(tmp_path_factory.mktemp("elsewhere")) as ask:
        yield ask


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_gives_one_reply_through_every_door(name, start, from_remote_code, tmp_path):
    recipe, run = recipe_keys(name), tmp_path / "run"
    makes_calls, reads_hints = bool(recipe.get("constrain")), recipe.get("hint_config", {}).get("enabled")
    manifest = rows_for(recipe, tmp_path / "data")
    api.train(**stand_ins(name, manifest, run, start) | ONE_PROCESS | (LEARNS_CALLS if makes_calls else {}))
    config = json.loads((run / "config.json").read_text())
    for key in recipe.keys() & {"ctc_guide", "loop_guard_tokens", "constrain", "pad_audio_to_30s"}:
        assert config[key] == recipe[key], "training turned a feature off"

    lines = doors.from_evaluate(run, manifest, tmp_path / "scores", TOKENS)
    wanted, texts = [doors.gist(line["message"]) for line in lines], [line["prediction"] for line in lines]
    assert all(texts) and len(set(texts)) > 1, "such replies could not show that two doors differ"
    assert all(bool(reply["calls"]) == makes_calls for reply in wanted)

    clips = [request["audio"] for request in doors.requests_of(manifest)]
    assert [doors.from_infer(run, clip, TOKENS) for clip in clips[:2]] == wanted[:2]
    assert doors.from_serve(run, clips, TOKENS) == wanted
    assert from_remote_code(run, clips, TOKENS) == wanted

    def export(kind):
        return api.export(model=[str(run)], output_dir=str(tmp_path / kind), format=kind, check_samples=1)

    assert from_remote_code(export("hf"), clips, TOKENS) == wanted
    if reads_hints:
        for kind in ("vllm", "gguf"):
            with pytest.raises(api.InputError, match="hints"):
                export(kind)
            assert not (tmp_path / kind).exists()
        return
    assert from_remote_code(export("vllm"), clips, TOKENS) == wanted
    # tests/gguf runs such files in llama.cpp.
    folder = export("gguf")
    for file, tensor in (("model.gguf", "token_embd.weight"), ("mmproj.gguf", "mm.a.mlp.2.weight")):
        assert tensor in {one.name for one in gguf.GGUFReader(f"{folder}/{file}").tensors}
