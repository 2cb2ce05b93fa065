"""A model of the recipe for commands: its confidence and its limits through every door, and Wyoming."""

import asyncio
import contextlib
import json
import math

import pytest
import soundfile
import torch
from playwright.sync_api import expect
from wyoming.asr import Transcribe, Transcript
from wyoming.audio import AudioChunk, AudioStart, AudioStop
from wyoming.client import AsyncTcpClient
from wyoming.event import Event
from wyoming.info import Describe, Info
from wyoming.intent import Intent, Recognize

from tests import doors, runs, tiny_models
from tests.browser import browser_page
from tests.chat_templates import RESULT, TOOLS, calls, calls_in, says
from tests.recipes import LEARNS_CALLS, stand_ins
from tests.recordings import speech, write_rows
from tests.serving.servers import audio, serving, user, wav
from ultravox import UltravoxModel, UltravoxPipeline, UltravoxProcessor, api, infer
from ultravox.data.opening import open_sets
from ultravox.data.settings import DatasetArgs, SetChoice
from ultravox.data.tokenization import ChatTokenizer
from ultravox.model.input_errors import InputError
from ultravox.model.request import Request
from ultravox.serving.routes import Service
from ultravox.serving.settings import ServeSettings
from ultravox.serving.sockets import listen
from ultravox.serving.wyoming_server import WyomingServer
from ultravox.training.batching.examples import ExampleMaker

UP, DOWN, BOTH, TALK = tiny_models.PHRASES
WALK_UP, WALK_DOWN = ("walk", {"to": "up"}), ("walk", {"to": "down", "steps": 2})
SPOKEN = {UP: calls(WALK_UP), DOWN: calls(WALK_DOWN), BOTH: calls(WALK_UP, ("halt", {})), TALK: says("")}
WITHOUT_UP = json.loads(json.dumps(TOOLS).replace('"up", ', ""))


def typed(text):
    return {"role": "user", "content": text}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("commands")


@pytest.fixture(scope="module")
def model(folder):
    """Of its typed rows, the last two are held out, and one of those is labelled against the rest."""
    for text in SPOKEN:
        soundfile.write(folder / f"{text}.wav", speech(text), 16000)
    rows = [
        {"audio": f"{text}.wav", "text": text, "messages": [typed("<|audio|>"), reply], "tools": TOOLS}
        for text, reply in SPOKEN.items()
    ]
    halt = {"messages": [typed("Stop!"), calls(("halt", {}))], "tools": TOOLS}
    text_rows = [halt] * 9 + [halt | {"messages": [typed("Stop!"), says("")]}]
    sets = [{"name": write_rows(folder / "voiced.jsonl", rows), "weight": 5}]
    sets += [{"name": write_rows(folder / "typed.jsonl", text_rows), "text_only": True}]
    keys = {"train_sets": sets, "max_steps": 110, "train_augmentations": [], "frame_dropout": 0, "min_confidence": 0.5}
    keys |= {"confidence_config": {"held_out_share": 0.2, "wrong_share": 0.5, "highest_margin": 0.6}}
    return api.train(**stand_ins("commands.yaml", None, folder / "run", None) | LEARNS_CALLS | keys).output_dir


@pytest.fixture(scope="module")
def server(model):
    with serving(model, with_page=True) as served:
        yield served


@pytest.fixture(scope="module")
def pipe(model):
    loaded = UltravoxModel.from_pretrained(model, dtype=torch.float32)
    return UltravoxPipeline(loaded, processor=UltravoxProcessor.from_pretrained(model), device="cpu")


def message_of(server, *messages, **options):
    return server.ask(*messages, **options).choices[0].message.model_dump(exclude_none=True)


def test_held_out_rows_are_not_trained_on_and_raise_the_limit(model):
    assert json.loads((model / "config.json").read_text())["min_confidence"] == 0.6
    assert runs.figures(model, "samples")[-1] == 110 * 4  # an epoch of 30 rows would have had short batches


def test_every_door_gives_the_same_confidence(model, folder, server, pipe, tmp_path, capsys):
    clip = str(folder / f"{DOWN}.wav")
    line = doors.from_evaluate(model, folder / "voiced.jsonl", tmp_path, 40)[1]
    assert (calls_in(line["message"]), line["hint"]) == ([WALK_DOWN], DOWN)
    infer.main(["--model", str(model), "--audio", clip, "--data_type", "float32"])
    printed = float(capsys.readouterr().err.rpartition("Confidence: ")[2].split()[0].rstrip("."))
    messages = [message_of(server, user(audio(DOWN)), stream=stream) for stream in (False, True)]
    messages += [pipe(clip, return_message=True), pipe(clip, return_message=True, num_beams=2)]
    wanted = line["message"]["confidence"]
    assert [printed, *(one["confidence"] for one in messages)] == pytest.approx([wanted] * 5, abs=2e-3)
    odds = server.ask(user(audio(DOWN)), logprobs=True).choices[0].logprobs.content
    assert 0.6 < wanted <= math.exp(sum(one.logprob for one in odds)) + 1e-4 < 1  # its stop counts too


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_that_only_the_grammar_made_valid_is_withheld(server, stream):
    message = message_of(server, asked := user(audio(UP)), tools=WITHOUT_UP, stream=stream)
    assert not message.get("tool_calls") and not message["content"] and message["confidence"] < 0.1
    assert message["withheld_calls"][0]["function"]["name"] == "walk" and "withheld" in message["notice"]
    assert calls_in(message_of(server, asked, tools=WITHOUT_UP, extra_body={"min_confidence": 0}))
    assert calls_in(message_of(server, asked, message, asked)) == [WALK_UP]


def test_the_pipeline_and_evaluate_withhold_it_too(model, folder, pipe, tmp_path, log):
    clip = str(folder / f"{UP}.wav")
    assert pipe(clip, tools=WITHOUT_UP) == "" and "was withheld" in log.text
    asked = {"audio": clip, "messages": [typed("<|audio|>"), calls(WALK_UP)]}
    rows = [asked, asked | {"tools": WITHOUT_UP}, asked | {"messages": [typed("<|audio|>"), says("")]}, asked]
    doors.from_evaluate(model, write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "scores", 60)
    (scores,) = json.loads((tmp_path / "scores/results.json").read_text()).values()
    assert [scores[name] for name in ("tool_call_match", "wrong_calls", "withheld_calls")] == [0.5, 0.25, 0.25]
    points = {
        one["min_confidence"]: (one["right"], one["wrong"], one["withheld"]) for one in scores["by_min_confidence"]
    }
    assert (points[0], points[0.5]) == ((2, 2, 0), (2, 1, 1))
    assert 'aria-label="Wrong calls against coverage"' in (tmp_path / "scores/report.html").read_text()


def test_a_model_of_single_turns_answers_each_alone_and_makes_no_call_after_a_result(server, log):
    earlier, second = [user(audio(UP)), calls(WALK_UP), RESULT], user(audio(DOWN))
    alone, later = server.ask(second), server.ask(*earlier, says(""), second)
    assert later.usage.prompt_tokens == alone.usage.prompt_tokens and "alone" in later.choices[0].message.notice
    assert server.ask(*earlier, second, extra_body={"max_turns": 2}).usage.prompt_tokens > alone.usage.prompt_tokens
    at_once = {"logit_bias": {server.responder.processor.chat.encode("@")[0]: 8}, "extra_body": {"min_confidence": 0}}
    after = message_of(server, *earlier, **at_once)
    assert not after.get("tool_calls") and "after a result" in after["notice"]
    assert calls_in(message_of(server, *earlier, tool_choice="required", **at_once))


def test_tools_that_were_learnt_by_heart_may_be_fewer_but_not_others(server, pipe, folder):
    preparer, clip = pipe.preparer, str(folder / f"{UP}.wav")
    whole, fewer = (next(preparer.check(Request([typed("up")], tools=own))) for own in (None, TOOLS[1:]))
    assert whole.prompt.text == fewer.prompt.text
    made = pipe(clip, tools=TOOLS[1:], constrain=False, min_confidence=0, return_message=True, max_new_tokens=20)
    assert "walk" not in dict(calls_in(made))
    for old, new, named in (
        ('"halt"', '"fly"', "the tool 'fly'"),
        ('"steps"', '"hops"', "the argument 'hops' of walk"),
    ):
        with pytest.raises(InputError, match=f"by heart, and does not know {named}"):
            pipe(clip, tools=json.loads(json.dumps(TOOLS).replace(old, new)))


def test_a_new_value_reaches_whisper_and_keeps_its_spelling_in_a_typed_turn_as_in_training(pipe, tmp_path):
    tools = json.loads(json.dumps(TOOLS).replace('"up", ', '"up", "Mr. Tea Room", '))
    (clip,) = next(pipe.preparer.check(Request(waveforms=[speech(UP)], tools=tools))).clips
    assert clip.cue.context == "Mr. Tea Room." and not clip.cue.hot_words
    turn = typed("Go to mr Tearoom, NOW!")
    (prepared,) = pipe.preprocess(list(pipe.preparer.check(Request([turn], tools=tools))))
    assert "user\n> go to Mr. Tea Room now<" in pipe.processor.chat.decode(prepared.marks)
    manifest = write_rows(tmp_path / "rows.jsonl", [{"messages": [turn, says("")], "tools": tools}])
    (data_set,) = open_sets([SetChoice(manifest, text_only=True)], [], DatasetArgs(), "train")
    maker = ExampleMaker(pipe.processor, ChatTokenizer(pipe.processor.chat), None)
    assert maker.text_of(data_set.row(0))[1].sequence.inputs.tolist() == prepared.marks


def test_in_a_browser_an_order_its_result_and_a_second_order_come_out_right(server):
    with browser_page() as (page, _):
        page.goto(server.url)
        for text in (UP, DOWN):
            file = {"name": "clip.wav", "mimeType": "audio/wav", "buffer": wav(speech(text))}
            page.locator("#files").set_input_files(file)
            page.get_by_role("button", name="Send").click()
            expect(page.locator(".assistant[aria-busy=false]").last).to_contain_text("Confidence: ", timeout=60_000)
            page.get_by_label("Result").fill("ok")
            page.get_by_label("Result").press("Enter")
            expect(page.locator(".assistant[aria-busy=false]").last).to_contain_text("after a result", timeout=60_000)
        assert [json.loads(text) for text in page.locator(".call pre").all_text_contents()] == [
            WALK_UP[1],
            WALK_DOWN[1],
        ]
        expect(page.locator(".assistant").nth(2)).to_contain_text("answers each request alone")


@contextlib.contextmanager
def wyoming(model, **keys):
    """Gives a function that sends events on a new connection, and reads as many as are wanted."""
    service = Service(settings := ServeSettings(model=str(model), data_type="float32", device="cpu", **keys))

    async def exchange(events, count):
        async with AsyncTcpClient(*address) as client:
            for event in events:
                await client.write_event(event if isinstance(event, Event) else event.event())
            return [await asyncio.wait_for(client.read_event(), 60) for _ in range(count)]

    with listen("127.0.0.1", 0, "serve") as listener, service.engine:
        address = listener.getsockname()
        with WyomingServer(service, settings).running(listener):
            yield lambda *events, count=1: asyncio.run(exchange(events, count))


def spoken(text):
    samples = wav(speech(text))[44:]
    chunks = [AudioChunk(16000, 2, 1, samples[at : at + 2048]) for at in range(0, len(samples), 2048)]
    return [Transcribe(language="en"), AudioStart(16000, 2, 1), *chunks, AudioStop()]


def call_of(event):
    intent = Intent.from_event(event)
    return intent.name, {entity.name: entity.value for entity in intent.entities}


def test_a_wyoming_client_gets_transcripts_and_intents(model, log):
    with wyoming(model, max_body_mb=0.1) as ask:
        assert "answers each request alone" in log.text
        described = Info.from_event(*ask(Describe()))
        assert described.asr[0].models[0].languages == described.intent[0].models[0].languages == ["en"]
        transcript, intent = ask(*spoken(DOWN), count=2)
        assert (Transcript.from_event(transcript).text, call_of(intent)) == (DOWN, WALK_DOWN)
        assert ask(Transcript(DOWN)) == [intent]  # as Home Assistant asks, and with the audio's own confidence
        _, start, first, second, stop = ask(*spoken(BOTH), count=5)
        assert (start.type, stop.type) == ("intents-start", "intents-stop")
        assert [call_of(first), call_of(second)] == [WALK_UP, ("halt", {})]
        assert call_of(*ask(Recognize("stop"))) == ("halt", {})
        for events in (spoken(TALK), [AudioStart(16000, 2, 1), AudioStop()]):
            assert [event.type for event in ask(*events, count=2)] == ["transcript", "not-recognized"]
        assert "wrong kind" in ask(Event("recognize", {"text": 5}))[0].data["text"]
        assert "wrong kind" in ask(AudioChunk(16000, 9, 1, b"ab"), AudioStop())[0].data["text"]
        assert ask(AudioChunk(16000, 2, 1, bytes(110_000)))[0].data["code"] == "request_too_large"
        assert call_of(ask(*spoken(UP), count=2)[1]) == WALK_UP


def test_wyoming_refuses_a_model_that_cannot_transcribe(model):
    with pytest.raises(InputError, match="with hints to transcribe by"), wyoming(model, hints=False):
        pass
