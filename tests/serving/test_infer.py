import io
import shutil
import sys
import types

import numpy as np
import pytest
import soundfile
import transformers
import wandb

from tests import answering, runs, tiny_models
from tests.recordings import noise, read_rows
from ultravox import infer
from ultravox.cli.layered_settings import parse_settings
from ultravox.model.chat.messages import DEFAULT_PROMPT
from ultravox.model.input_errors import InputError
from ultravox.serving.reply_settings import InferSettings


@pytest.fixture
def ask(overfitted, capsys):
    def answer(*flags, model=overfitted[0]):
        infer.main(["--model", str(model), "--data_type", "float32", *map(str, flags)])
        return capsys.readouterr().out

    return answer


def clip_and_text(overfitted, index=3):
    return overfitted[1].replace("rows.jsonl", f"{index}.wav"), read_rows(overfitted[1])[index]["text"]


def test_infer_prints_the_reply_and_puts_a_clip_that_the_prompt_does_not_place_at_its_end(overfitted, ask):
    clip, text = clip_and_text(overfitted)
    assert ask("--audio", clip) == text + "\n"
    assert ask("--audio", clip, "--prompt", DEFAULT_PROMPT.removesuffix(" <|audio|>")) == text + "\n"
    with pytest.raises(InputError, match=r"2 <\|audio\|> placeholder\(s\) for 1 audio clip"):
        ask("--audio", clip, "--prompt", "<|audio|> or <|audio|>?")


def test_infer_hears_one_part_of_one_side_of_a_call_and_says_when_it_is_cut_off(overfitted, ask, tmp_path, capsys):
    clip, text = clip_and_text(overfitted)
    side = np.pad(soundfile.read(clip)[0], 16000)
    soundfile.write(call := tmp_path / "call.wav", np.stack([noise(len(side)), side], 1), 16000)
    flags = ["--audio", str(call), "--channel", "1", "--start", "1", "--end", str(len(side) / 16000 - 1)]
    assert ask(*flags) == text + "\n"
    infer.main(["--model", str(overfitted[0]), "--max_new_tokens", "1", *flags])
    assert "cut off" in capsys.readouterr().err


def test_an_hour_of_audio_is_refused_from_its_header_before_the_model_is_looked_for(tmp_path):
    soundfile.write(tmp_path / "hour.wav", np.zeros(3600 * 100), 100)
    with pytest.raises(InputError, match="too long: the limit is 600 s"):
        infer.main(["--model", str(tmp_path / "absent"), "--audio", str(tmp_path / "hour.wav"), "--chat"])


def test_an_empty_system_prompt_is_not_an_unset_one():
    assert parse_settings(InferSettings, ["--system_prompt", ""], "infer", None).system_prompt == ""


def test_sampling_options_apply(ask):
    hot = ["--prompt", "go", "--max_new_tokens", 12, "--temperature", 5]
    assert ask(*hot, "--seed", 1) == ask(*hot, "--seed", 1) != ask(*hot, "--seed", 2)
    assert ask(*hot[:-2], "--repetition_penalty", 1e3) != ask(*hot[:-2], "--repetition_penalty", 0.01)
    assert ask(*hot, "--top_k", 1) == ask(*hot, "--top_p", 0.001) == ask(*hot[:-2])


def test_chat_takes_a_turn_for_each_line(overfitted, ask, monkeypatch):
    (first, first_text), (second, second_text) = clip_and_text(overfitted), clip_and_text(overfitted, 1)
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"/audio {first}\n\n/reset\n/audio '{second}'\n"))
    assert ask("--chat").splitlines() == [first_text, second_text]


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gemma2", "gpt_neox"])
def test_a_chat_gives_the_replies_of_the_whole_conversation_read_afresh(family, rows, tmp_path):
    run = runs.train(tmp_path, rows, text_model=tiny_models.llm(family), do_train=False)
    session, clips = answering.session(*answering.loaded(run), "go", max_new_tokens=6), []
    pipe = transformers.pipeline(model=str(run), trust_remote_code=True, device="cpu")
    for prompt, heard in [("one <|audio|>", [noise(4000)]), ("two", []), ("<|audio|> up", [noise(9000, 1)])]:
        abandoned = session.reply("stop", [])
        if len(clips) == 1 and heard:
            next(abandoned)
            abandoned.close()
        clips += heard
        turns = session.so_far.turns or [{"role": "system", "content": "go"}]
        wanted = pipe({"audio": clips, "turns": turns, "prompt": prompt}, max_new_tokens=6)
        assert "".join(session.reply(prompt, heard)) == wanted


@pytest.mark.parametrize("family", ["gemma3_text", "llama"])
def test_a_later_turn_reads_only_its_own_tokens(family, rows, tmp_path):
    run = runs.train(tmp_path, rows, text_model=tiny_models.llm(family), do_train=False)
    session, lengths = answering.session(*answering.loaded(run), "go " * 100, max_new_tokens=3), []
    session.responder.runner.model.language_model.base_model.layers[-1].register_forward_hook(
        lambda _, inputs, __: lengths.append(inputs[0].shape[1])
    )
    for _ in range(2):
        "".join(session.reply("<|audio|>", [noise(4000)]))
    first, second = (length for length in lengths if length > 1)
    assert second < 30 and first > 100


def test_a_wandb_model_is_fetched_through_the_api(overfitted, ask, tmp_path, monkeypatch):
    def artifact(name):
        if name != "team/speech/model:v1":
            raise wandb.errors.CommError("artifact not found")
        return types.SimpleNamespace(digest="d1", download=lambda root: shutil.copytree(overfitted[0], root))

    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(wandb, "Api", lambda: types.SimpleNamespace(artifact=artifact))
    (clip, text), source = clip_and_text(overfitted), "wandb://team/speech/model:v1"
    assert ask("--audio", clip, model=source) == text + "\n"
    run = runs.train(tmp_path / "run", overfitted[1], model_load_dir=source, do_train=False)
    runs.assert_same_bits(run, overfitted[0])
    with pytest.raises(InputError, match="artifact not found"):
        ask("--audio", clip, model="wandb://team/speech/model:v2")
