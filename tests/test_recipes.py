"""Every recipe in configs/ trains, and its model gives one reply through every door. A new one joins by existing."""

import json

import gguf
import pytest

from tests import doors, runs, tiny_models
from tests.recipes import RECIPES, recipe_keys, train_recipe
from ultravox import api

TOKENS = 24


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
    manifest = train_recipe(name, run, start)
    config = json.loads((run / "config.json").read_text())
    for key in recipe.keys() & {"ctc_guide", "loop_guard_tokens", "constrain", "pad_audio_to_30s"}:
        assert config[key] == recipe[key], "training turned a feature off"

    lines = doors.from_evaluate(run, manifest, tmp_path / "scores", TOKENS)
    wanted, texts = [doors.gist(line["message"]) for line in lines], [line["prediction"] for line in lines]
    assert all(0 <= line["message"]["confidence"] <= 1 for line in lines)
    assert all(texts) and len(set(texts)) > 1, "such replies could not show that two doors differ"
    assert all(bool(reply["calls"]) == makes_calls for reply in wanted)

    clips = [request["audio"] for request in doors.requests_of(manifest)]
    assert [doors.from_infer(run, clip, TOKENS) for clip in clips[:2]] == wanted[:2]
    assert doors.from_serve(run, clips, TOKENS) == wanted
    assert from_remote_code(run, clips, TOKENS) == wanted

    def export(kind):
        # After two steps, a model may well need the steering or the unpadded clips that another runtime denies it.
        keys = {"format": kind, "check_samples": 1, "keep_failed": kind != "hf"}
        return api.export(model=[str(run)], output_dir=str(tmp_path / kind), **keys)

    if config["audio_llm"]:  # its export has no code of ours. tests/finetuning gives it to the stock class
        assert doors.from_pipeline(export("hf"), clips, TOKENS) == wanted
        return
    assert from_remote_code(export("hf"), clips, TOKENS) == wanted
    if reads_hints or "parakeet" in recipe.get("audio_model", ""):
        for kind in ("vllm", "gguf"):
            with pytest.raises(api.InputError, match="hints" if reads_hints else "only Whisper"):
                export(kind)
            assert not (tmp_path / kind).exists()
        return
    assert from_remote_code(export("vllm"), clips, TOKENS) == wanted
    # tests/gguf runs such files in llama.cpp.
    folder = export("gguf")
    for file, tensor in (("model.gguf", "token_embd.weight"), ("mmproj.gguf", "mm.a.mlp.2.weight")):
        assert tensor in {one.name for one in gguf.GGUFReader(f"{folder}/{file}").tensors}
