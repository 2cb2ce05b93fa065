"""A model gets no clip that is longer than it learnt from: a transcript is made in pieces, through every door."""

import json
import shutil
import threading
import tracemalloc

import numpy as np
import openai
import pysubs2
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import runs
from tests.recordings import noise, read_rows, speech, write_rows
from tests.serving.servers import audio, serving, until, user, wav
from ultravox import UltravoxConfig, UltravoxModel, UltravoxPipeline, UltravoxProcessor, api, infer
from ultravox.model.chat.messages import DEFAULT_PROMPT
from ultravox.model.chat.reply_reading import Reply
from ultravox.model.input_errors import InputError
from ultravox.model.limits import ClipLimits

RATE = 16000
TEXTS = ["yes no", "go stop left", "up", "one two"]
SAID = [TEXTS[place] for place in np.random.default_rng(0).integers(4, size=20)]
LIMITS = ClipLimits.of(UltravoxConfig(longest_clip_secs=2.0))


def recording(texts):
    """A sentence every 1.5 s, each with a hum that only the pause before the next lacks."""
    clips = [
        np.pad(speech(text), (4000, 24000))[:24000] + 0.01 * np.sin(np.arange(24000) / 20, dtype=np.float32)
        for text in texts
    ]
    return np.concatenate([np.pad(clip[1600:-1600], 1600) for clip in clips])


@pytest.fixture(scope="module")
def long_file(tmp_path_factory):
    soundfile.write(file := tmp_path_factory.mktemp("long") / "long.wav", recording(SAID), RATE, "FLOAT")
    return str(file)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It has heard each sentence alone."""
    folder = tmp_path_factory.mktemp("short")
    for text in TEXTS:
        soundfile.write(folder / f"{text}.wav", recording([text]), RATE, "FLOAT")
    rows = write_rows(folder / "rows.jsonl", [{"audio": f"{text}.wav", "text": text} for text in TEXTS])
    return runs.train(
        folder / "run", rows, max_steps=80, batch_size=4, text_model_lora_config={"unfreeze_layers": [".*"]}
    )


@pytest.fixture(scope="module")
def pipeline(model):
    return UltravoxPipeline(UltravoxModel.from_pretrained(model), processor=UltravoxProcessor.from_pretrained(model))


@pytest.fixture(scope="module")
def server(model):
    with serving(model) as served:
        yield served


def test_a_model_records_what_it_was_trained_on(model, varied_rows, tmp_path):
    def recorded(folder):
        config = json.loads((folder / "config.json").read_text())
        return config["task"], config["longest_clip_secs"], config["most_turns"]

    assert recorded(model) == ("transcript", 1.5, 1)
    assert recorded(runs.train(tmp_path, varied_rows, model_load_dir=model, max_steps=1))[1:] == (1.5, 2)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.integers(1, 200_000), st.integers(1000, 90_000))
def test_pieces_add_up_to_the_clip_and_do_not_depend_on_how_it_is_read(samples, block):
    clip = noise(samples)
    pieces = list(LIMITS.in_pieces(clip))
    streamed = LIMITS.in_pieces(lambda: np.split(clip, range(block, samples, block)))
    assert list(map(len, streamed)) == list(map(len, pieces)) and np.array_equal(np.concatenate(pieces), clip)
    assert len(pieces) == 1 if samples <= 2.5 * RATE else all(0.5 * RATE <= len(one) <= 2 * RATE for one in pieces)


def test_a_model_with_no_record_gets_short_pieces():
    limits = ClipLimits.of(UltravoxConfig())
    assert limits.answered == 32
    assert len(list(limits.in_pieces(noise(16 * RATE)))) == 1
    assert max(map(len, limits.in_pieces(noise(120 * RATE)))) <= 10 * RATE


def test_every_door_gives_the_whole_transcript(model, pipeline, server, long_file, tmp_path, capsys):
    whole = " ".join(SAID)
    assert pipeline(long_file, max_clip_secs=60) != whole
    assert pipeline([long_file, recording(SAID[:1]), recording(SAID)], batch_size=7) == [whole, SAID[0], whole]
    infer.main(["--model", str(model), "--audio", long_file, "--data_type", "float32"])
    assert capsys.readouterr().out == whole + "\n"
    rows = write_rows(tmp_path / "rows.jsonl", [{"audio": long_file, "text": whole}])
    api.evaluate(model=str(model), eval_sets=[rows], output_dir=str(tmp_path), data_type="float32")
    assert read_rows(tmp_path / "predictions.jsonl")[0]["prediction"] == whole
    file, create = wav(recording(SAID), "FLOAT"), server.client.audio.transcriptions.create
    assert server.words(user(audio(file))) == server.words(user(audio(file)), stream=True) == whole
    assert create(model="any", file=("a.wav", file), response_format="text") == whole + "\n"
    *deltas, done = create(model="any", file=("a.wav", file), stream=True)
    assert "".join(event.delta for event in deltas) == done.text == whole and len(deltas) > 5


def test_each_piece_has_its_times(server):
    create, file = server.client.audio.transcriptions.create, ("a.wav", wav(recording(SAID), "FLOAT"))
    wanted = [(1.5 * place, 1.5 * place + 1.5, text) for place, text in enumerate(SAID)]
    verbose = create(model="any", file=file, response_format="verbose_json")
    assert [(one.start, one.end, one.text) for one in verbose.segments] == wanted and verbose.duration == 30
    for kind in ("srt", "vtt"):
        cues = pysubs2.SSAFile.from_string(create(model="any", file=file, response_format=kind), kind)
        assert [(cue.start / 1000, cue.end / 1000, cue.text) for cue in cues] == wanted


def test_ten_times_the_length_is_read_in_the_same_memory(pipeline, tmp_path):
    peaks = []
    for times in (1, 10):
        soundfile.write(file := tmp_path / f"{times}.wav", recording(SAID[:12] * times), RATE, "FLOAT")
        tracemalloc.start()
        pipeline(str(file), batch_size=4, max_new_tokens=1)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 180 * RATE * 4 / 5


def test_any_other_reply_to_too_long_a_clip_is_refused(pipeline, server):
    with pytest.raises(InputError, match=r"up to 2\.5 s at once"):
        pipeline({"audio": noise(3 * RATE), "prompt": "Transcribe this: <|audio|>"})
    with pytest.raises(openai.BadRequestError, match="max_clip_secs"):
        server.ask(user("Answer: ", audio(wav(noise(33 * RATE)))))


def test_an_llm_that_was_tuned_to_answer_is_not_passed_off_as_a_transcriber(model, tmp_path):
    config = json.loads((file := shutil.copytree(model, tmp_path / "model") / "config.json").read_text())
    file.write_text(json.dumps(config | {"task": "reply"}))
    with serving(file.parent) as server, pytest.raises(openai.BadRequestError, match="no hints to transcribe by"):
        server.client.audio.transcriptions.create(model="any", file=("a.wav", wav(recording(SAID[:1]))))


def test_a_transcript_never_depends_on_earlier_turns(pipeline, server):
    clip, silence = recording(TEXTS[1:2]), np.zeros(RATE, np.float32)
    earlier = [{"role": "user", "content": DEFAULT_PROMPT}, {"role": "assistant", "content": "no no no no"}]
    assert pipeline({"audio": [silence, clip], "turns": earlier}) == TEXTS[1]
    alone, later = (
        server.ask(*turns, user(audio(wav(clip)))) for turns in ([], [user(audio(wav(silence))), earlier[1]])
    )
    assert (later.usage.prompt_tokens, later.choices[0].message.content) == (alone.usage.prompt_tokens, TEXTS[1])


def test_a_cut_reply_has_a_sign_even_as_plain_text(model, pipeline, long_file, log):
    pipeline(long_file, max_new_tokens=1, batch_size=20)
    assert "were cut off" in log.text
    with serving(model, max_new_tokens=1) as server:
        raw = server.client.audio.transcriptions.with_raw_response
        reply = raw.create(model="any", file=("a.wav", wav(recording(SAID[:3]))), response_format="text")
        assert reply.headers["x-finish-reason"] == "length"


def test_a_short_request_waits_for_little_of_a_long_one_which_shows_as_load(server):
    tower, passes, ended = server.responder.runner.model.audio_tower, [], []
    file = ("a.wav", wav(recording(SAID * 10) + noise(300 * RATE) / 1000))
    long = threading.Thread(
        target=lambda: ended.append(server.client.audio.transcriptions.create(model="a", file=file))
    )
    with tower.conv1.register_forward_hook(lambda *_: passes.append(1)):
        long.start()
        until(lambda: passes)
        assert server.load() == (1, 0)
        server.ask(user("go"), max_tokens=1)
        assert len(passes) < 100 and not ended
        long.join()


def test_many_short_clips_are_heard_a_few_at_a_time(server):
    tower, columns = server.responder.runner.model.audio_tower, []
    clips = [audio(wav(noise(2 * RATE, seed))) for seed in range(60)]
    with tower.conv1.register_forward_hook(lambda _, inputs, __: columns.append(inputs[0].shape[2])):
        server.ask(user("Answer: ", *clips), max_tokens=1)
    assert len(columns) == 4 and max(columns) < 3500


def test_pieces_in_a_script_without_spaces_are_joined_without_one():
    assert (
        Reply.joined(list(map(Reply.in_words, ["今天。", "", " 下雨", "ok", "안녕", "하세요"]))).text
        == "今天。下雨 ok 안녕 하세요"
    )
