"""Exports in llama.cpp itself. `just test-gguf` runs these."""

import base64
import json
import os
import re
import subprocess

import httpx
import jiwer
import pytest
import soundfile
import torch

from tests import runs, tiny_models
from tests.exports import exported
from tests.publishing.printed_servers import printed_server
from tests.publishing.served_prompts import SILENCE, model_with_defaults
from tests.publishing.served_prompts import here as prompt_here
from tests.recordings import noise, read_rows
from ultravox import UltravoxModel, UltravoxProcessor, evaluate, train
from ultravox.model.audio.waveforms import read_audio
from ultravox.model.chat.messages import DEFAULT_PROMPT

pytestmark = pytest.mark.skipif(not os.environ.get("ULTRAVOX_TEST_GGUF"), reason="run by `just test-gguf`")
PROMPT = "Write down exactly what is said, and nothing else: <__media__>"
LLAMA_3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA_3_ROPE |= {"original_max_position_embeddings": 16, "rope_theta": 500000.0}


def output_of(*words):
    result = subprocess.run(list(map(str, words)), capture_output=True, stdin=subprocess.DEVNULL)
    assert result.returncode == 0, result.stderr.decode(errors="replace")
    return result.stdout.decode(errors="replace")


@pytest.mark.parametrize(
    ("family", "options", "quantize"),
    [
        ("llama", {"rope_parameters": LLAMA_3_ROPE}, ""),
        ("qwen2", {"use_sliding_window": False}, "int8"),
        ("qwen3", {}, "int4"),
    ],
)
def test_each_family_continues_text_as_it_does_here(family, options, quantize, rows, tmp_path):
    llm = tiny_models.save_llm(tmp_path / "llm", family, intermediate_size=64, **options)
    everything = {"unfreeze_layers": [".*"]}
    # After more steps, the model ends its turn at once, which leaves nothing to compare.
    run = runs.train(tmp_path / "run", rows, text_model=llm, text_model_lora_config=everything, max_steps=2)
    here, text = (
        exported(tmp_path / "hf", run, quantize=quantize, check_samples=0),
        "go up two left right stop one down yes no go go up",
    )
    ids = UltravoxProcessor.from_pretrained(here)(text)["input_ids"]
    new_ids = UltravoxModel.from_pretrained(here, dtype=torch.float32).generate(ids, max_new_tokens=4)[
        0, ids.shape[1] :
    ]
    model = exported(tmp_path / "gguf", run, format="gguf", quantize=quantize, check_samples=0) / "model.gguf"
    there = output_of("llama-simple", "-m", model, "-n", 4, text).removeprefix(text)
    assert there.removesuffix("\n") == tiny_models.tokenizer().decode(new_ids, skip_special_tokens=True) != ""


def test_llama_server_is_greedy_and_gives_a_bare_clip_the_models_defaults(rows, tmp_path, log):
    run = model_with_defaults(tmp_path / "run", rows, text_model=tiny_models.llm())
    exported(tmp_path / "gguf", run, format="gguf", check_samples=0)
    clip = {"type": "input_audio", "input_audio": {"format": "wav", "data": ""}}
    with printed_server(log, "--threads", "1") as (address, _):
        assert httpx.get(f"{address}/props").json()["default_generation_settings"]["params"]["temperature"] == 0
        reply = httpx.post(f"{address}/apply-template", json={"messages": [{"role": "user", "content": [clip]}]})
        soundfile.write(tmp_path / "speech.wav", noise(8000), 16000)
        upload = {"file": (tmp_path / "speech.wav").read_bytes()}
        assert "cannot transcribe" in httpx.post(f"{address}/v1/audio/transcriptions", files=upload).text
    wanted = prompt_here(UltravoxProcessor.from_pretrained(run), audio=SILENCE)
    assert re.sub("<__media_.*?>", "<|audio|>", reply.json()["prompt"]) == wanted


def test_llama_servers_transcription_route_gives_the_trained_prompt_in_any_language(rows, tmp_path, log):
    run = runs.train(tmp_path / "run", rows, do_train=False)
    exported(tmp_path / "gguf", run, format="gguf", check_samples=0)
    soundfile.write(tmp_path / "speech.wav", noise(8000), 16000)
    wav = (tmp_path / "speech.wav").read_bytes()
    clip = {"type": "input_audio", "input_audio": {"format": "wav", "data": base64.b64encode(wav).decode()}}
    short = {"grammar": 'root ::= "up"'}  # llama-server fails on the invalid UTF-8 that a random model writes
    turn = {"role": "user", "content": [{"type": "text", "text": DEFAULT_PROMPT}, clip]}
    with printed_server(log, "--threads", "1") as (address, _), httpx.Client(base_url=address, timeout=120) as client:
        wanted = client.post("/v1/chat/completions", json={"messages": [turn], **short}).json()
        for fields in ({}, {"language": "en"}):
            reply = client.post("/v1/audio/transcriptions", data=short | fields, files={"file": wav})
            assert reply.json()["usage"]["input_tokens"] == wanted["usage"]["prompt_tokens"]


@pytest.fixture(scope="module")
def model(shared, tmp_path_factory):
    """ULTRAVOX_GGUF_MODEL names a model to test. Without it, one is trained on padded clips first."""
    if "ULTRAVOX_GGUF_MODEL" in os.environ:
        return os.environ["ULTRAVOX_GGUF_MODEL"]
    torch.set_num_threads(os.cpu_count())
    folder, rows = tmp_path_factory.mktemp("padded"), shared / "speech/an4/train.jsonl"
    words = ["--config_path", runs.ROOT / "configs/pad_for_gguf.yaml", "--train_sets", rows]
    train.main(list(map(str, [*words, "--model_load_dir", shared / "compat/v0_5-trained", "--output_dir", folder])))
    return str(folder)


def test_llama_server_transcribes_with_the_printed_request(model, shared, tmp_path, log):
    row = read_rows(shared / "speech/an4/test.jsonl")[26]
    soundfile.write(tmp_path / "speech.wav", read_audio(shared / "speech/an4" / row["audio"]), 16000)
    exported(tmp_path / "gguf", model, format="gguf", check_samples=0)
    with printed_server(log, "--threads", "1") as (_, request):
        reply = json.loads(subprocess.check_output(["sh", "-c", request], cwd=tmp_path))
    assert reply["choices"][0]["message"]["content"] == row["text"]


def test_llama_cpp_transcribes_an4_within_5_points(model, shared, tmp_path):
    an4 = shared / "speech/an4"
    words = ["--model", model, "--eval_sets", str(an4 / "test.jsonl"), "--eval_dataset_args.max_samples", "20"]
    evaluate.main([*words, "--eval_max_tokens", "32", "--output_dir", str(tmp_path)])
    (here,) = json.loads((tmp_path / "results.json").read_text()).values()
    folder, rows, replies = exported(tmp_path / "gguf", model, format="gguf"), read_rows(an4 / "test.jsonl")[:20], []
    files = ["-m", folder / "model.gguf", "--mmproj", folder / "mmproj.gguf", "--audio", tmp_path / "clip.wav"]
    for row in rows:
        soundfile.write(tmp_path / "clip.wav", read_audio(an4 / row["audio"]), 16000)  # llama.cpp reads no Opus
        options = ["--jinja", "--temp", 0, "-n", 32, "--flash-attn", "off", "--no-warmup", "-p", PROMPT]
        replies.append(" ".join(output_of("llama-mtmd-cli", *files, *options).lower().split()))
    there = jiwer.wer([row["text"] for row in rows], replies)
    print(f"WER here {here['wer_raw']:.1%}, and in llama.cpp {there:.1%}")
    assert here["wer_raw"] < 0.3 and abs(there - here["wer_raw"]) <= 0.05
