"""An audio LLM answers as its stock class does, as it is published, once it is tuned, and once that is exported."""

import contextlib
import io
import json
import re
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests import doors, runs
from tests.audio_llms import FAMILIES, PROMPT, published, stock_inputs, stock_model, tuning
from tests.published_models import rewritten
from tests.recordings import noise, read_rows, spoken_rows, write_rows
from ultravox import UltravoxModel, UltravoxProcessor, api
from ultravox.model.audio.waveforms import to_waveform
from ultravox.model.chat.chat_text import AUDIO_ID
from ultravox.model.request import Preparer, Request

TOKENS = 8


def stock_replies(folder, clips):
    model, replies = stock_model(folder), []
    for clip in clips:
        words, inputs = stock_inputs(folder, PROMPT, [to_waveform(clip, None)])
        ids = model.generate(**inputs, do_sample=False, max_new_tokens=TOKENS)[0, inputs["input_ids"].shape[1] :]
        replies.append(words.decode(ids, skip_special_tokens=True).rpartition("<asr_text>")[2])
    return replies


def clips_in(manifest):
    return [request["audio"] for request in doors.requests_of(manifest)]


def predictions(model, manifest, folder):
    return [line["prediction"] for line in doors.from_evaluate(model, manifest, folder, TOKENS)]


def stored(folder):
    return {name: one for file in Path(folder).glob("model*.safetensors") for name, one in load_file(file).items()}


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    folder = tmp_path_factory.mktemp("three")
    return write_rows(folder / "rows.jsonl", spoken_rows(folder, 5)[::2])


@pytest.mark.parametrize("name", FAMILIES)
def test_a_published_model_and_a_tuned_one_answer_as_the_stock_class(name, three, tmp_path):
    source, clips = published(name), clips_in(three)
    untuned = predictions(source, three, tmp_path / "before")
    assert untuned == stock_replies(source, clips)

    run = runs.train(tmp_path / "run", three, **tuning(name), max_steps=3)
    wanted = predictions(run, three, tmp_path / "after")
    assert wanted != untuned and any(wanted)
    assert doors.from_infer(run, clips[0], TOKENS)["content"] == wanted[0]
    assert [reply["content"] for reply in doors.from_serve(run, clips, TOKENS)] == wanted

    export = Path(api.export(model=[str(run)], output_dir=str(tmp_path / "export"), check_samples=1))
    assert (
        not [*export.glob("*.py"), *export.glob("adapter*")] and "auto_map" not in (export / "config.json").read_text()
    )
    before, after = stored(source), stored(export)
    assert before.keys() == after.keys() and all(after[key].equal(before[key]) for key in after if "vision" in key)
    assert stock_replies(export, clips) == wanted
    assert predictions(export, three, tmp_path / "exported") == wanted
    assert str(tmp_path.parent) not in "".join(
        file.read_text() for file in (*export.glob("*.json"), export / "README.md")
    )


@pytest.mark.parametrize("name", ["qwen3_asr", "granite_speech-adapter"])
def test_the_run_folder_is_a_pipeline_and_the_cards_code_gives_its_reply(name, three, tmp_path, monkeypatch):
    keys = {"chat_template_kwargs": {"language": "de"}, "max_steps": 2}
    run, clip = runs.train(tmp_path / "run", three, **tuning(name), **keys), clips_in(three)[0]
    with doors.remote_code(tmp_path) as ask:
        (wanted,) = ask(run, [clip], 100)
    card = Path(
        api.export(model=[str(run)], output_dir=str(tmp_path / "export"), check_samples=1), "README.md"
    ).read_text()
    assert ("language German<asr_text>" in card) == (name == "qwen3_asr")
    monkeypatch.chdir(tmp_path)
    soundfile.write("speech.wav", *soundfile.read(clip))
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], {})
    assert printed.getvalue() == wanted["content"] + "\n"


@pytest.mark.parametrize("name", [name for name in FAMILIES if "-" not in name])
def test_a_clip_of_any_length_is_heard_as_the_stock_model_hears_it(name):
    source = published(name)
    stock, ours = stock_model(source), UltravoxModel.from_pretrained(source, dtype=torch.float32)
    processor, rng = UltravoxProcessor.from_pretrained(source), np.random.default_rng(0)
    text = processor.chat.render([{"role": "user", "content": PROMPT}])
    longer = [] if name in ("qwen2_audio", "gemma4") else [480001, 496000]
    for samples in [3200, *rng.integers(3200, 40000, 5), 479700, 480000, *longer]:
        clip = noise(samples) * np.linspace(0, 1, samples, dtype=np.float32)
        with torch.no_grad():
            wanted = stock(**stock_inputs(source, PROMPT, [clip])[1]).logits
            torch.testing.assert_close(ours(**processor(text, [clip])).logits, wanted, atol=2e-4, rtol=1e-4)
    assert ours(**processor(text, [noise(1)])).logits.isfinite().all()


def test_audio_that_the_stock_processor_would_cut_is_transcribed_in_pieces_or_refused(tmp_path):
    source, long = published("qwen2_audio"), noise(31 * 16000)
    with pytest.raises(api.InputError, match="too long"):
        doors.from_pipeline(source, [{"audio": long, "prompt": "Sum up: <|audio|>"}], 2, max_clip_secs=60)
    preparer = Preparer(UltravoxModel.from_pretrained(source), UltravoxProcessor.from_pretrained(source))
    pieces = [piece.seconds for piece in preparer.check(Request(waveforms=[long]))]
    assert max(pieces) <= 30 and sum(pieces) == pytest.approx(31)
    with pytest.raises(api.InputError, match="hears only the first 30 s"):
        UltravoxProcessor.from_pretrained(source).features(long)


def test_a_request_that_a_family_cannot_take_is_refused_by_name():
    tool = {"type": "function", "function": {"name": "halt"}}
    for name, request, message in (
        ("qwen3_asr", {"prompt": "Translate: <|audio|>"}, "qwen3_asr model only transcribes"),
        ("glmasr", {"prompt": "<|audio|>", "tools": [tool]}, "glmasr model takes no tools"),
        ("gemma4", {"hot_words": ["up"]}, "gemma4 model has no place for hot_words"),
        ("voxtral", {"turns": [{"role": "system", "content": "go"}]}, "Voxtral takes no system prompt"),
    ):
        with pytest.raises(api.InputError, match=message):
            doors.from_pipeline(published(name), [{"audio": noise(8000), **request}], 2)


def test_the_language_that_qwen3_asr_writes_first_is_never_shown():
    reader = UltravoxProcessor.from_pretrained(published("qwen3_asr")).replies
    prompt, ids = (
        reader.prompt([{"role": "user", "content": PROMPT}]),
        reader.chat.encode("language German<asr_text>go up"),
    )
    assert reader.read([*ids, 2], prompt, [2]).text == "go up"
    assert all("go up".startswith(reader.read_so_far(ids[:count], prompt)) for count in range(1, len(ids) + 1))


def test_voxtrals_prompts_are_mistral_commons(tmp_path):
    pytest.importorskip("mistral_common")
    source, clip = published("voxtral"), str(tmp_path / "clip.wav")
    soundfile.write(clip, noise(8000), 16000)
    stock, ours = transformers.AutoProcessor.from_pretrained(source), UltravoxProcessor.from_pretrained(source)

    def ids(processor, *turns):
        marked = processor.chat.encode_with_audio(processor.chat.render(list(turns)))
        return [one for token in marked for one in ([24] * 375 if token == AUDIO_ID else [token])]

    for language in (None, "de"):
        ours.config.chat_template_kwargs = {"language": language}
        speaking = UltravoxProcessor(ours.audio_processor, ours.tokenizer, ours.config)
        wanted = stock.apply_transcription_request(clip, source, language)["input_ids"][0].tolist()
        assert ids(speaking, {"role": "user", "content": PROMPT}) == wanted
    earlier = [{"role": "user", "content": "go"}, {"role": "assistant", "content": "no "}]
    parts = [{"type": "text", "text": "go "}, {"type": "audio", "path": clip}, {"type": "text", "text": " up"}]
    wanted = stock.apply_chat_template([*earlier, {"role": "user", "content": parts}])["input_ids"][0].tolist()
    assert ids(ours, *earlier, {"role": "user", "content": "go <|audio|> up"}) == wanted


def _as_mistral_stores(weights):
    """Under other names, and with the rows of the LLM's queries and keys in the order of its rotation."""

    def reordered(name, weight):
        heads = {"q_proj": 4, "k_proj": 2}.get(name.split(".")[-2]) if "language_model" in name else None
        rows = [head * 8 + half * 4 + at for head in range(heads or 0) for at in range(4) for half in range(2)]
        return weight[rows] if heads else weight.clone()

    return {name[::-1]: reordered(name, weight) for name, weight in weights.items()}


def test_voxtrals_export_for_vllm_has_mistrals_own_files_too(three, tmp_path):
    source = Path(rewritten(published("voxtral"), tmp_path / "voxtral"))
    (source / "params.json").write_text("{}")
    save_file(_as_mistral_stores(stored(source)), source / "consolidated.safetensors")
    llm = {"r": 2, "target_modules": ["q_proj", "k_proj", "v_proj"]}
    run = runs.train(tmp_path / "run", three, model_load_dir=source, text_model_lora_config=llm, max_steps=2)
    for kind in ("hf", "vllm"):
        api.export(model=[str(run)], output_dir=str(tmp_path / kind), format=kind, check_samples=0)
    assert not (tmp_path / "hf/consolidated.safetensors").exists()
    written, wanted = load_file(tmp_path / "vllm/consolidated.safetensors"), _as_mistral_stores(stored(tmp_path / "hf"))
    assert written.keys() == wanted.keys() and all(written[name].equal(wanted[name]) for name in wanted)
    for keys, message in (({"format": "gguf"}, "gguf"), ({"quantize": "int8"}, "quantize")):
        with pytest.raises(api.InputError, match=f"voxtral .*{message}"):
            api.export(model=[str(run)], output_dir=str(tmp_path / "refused"), **keys)


def test_an_export_of_nf4_keeps_the_runs_prompt_and_trains_on(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [row | {"prompt": "<|audio|> go"} for row in spoken_rows(tmp_path, 3)])
    keys = tuning("qwen2_audio") | {"quantization_config": {"mode": "nf4", "group_size": 32}, "max_steps": 2}
    run = runs.train(tmp_path / "run", rows, **keys)
    export = api.export(model=[str(run)], output_dir=str(tmp_path / "export"), check_samples=1)
    clip = str(tmp_path / read_rows(rows)[2]["audio"])
    assert doors.from_infer(export, clip, TOKENS) == doors.from_infer(run, clip, TOKENS)
    again = runs.train(tmp_path / "again", rows, model_load_dir=export, max_steps=1)
    assert json.loads((again / "config.json").read_text())["default_prompt"] == "<|audio|> go"
