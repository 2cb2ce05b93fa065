"""What the official client gets."""

import itertools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

from tests import runs, tiny_models
from tests.chat_templates import TOOLS, calls_in
from tests.recordings import manifest, read_rows, speech, write_rows
from tests.serving.servers import PROMPT, TEXTS, audio, serving, user, wav
from ultravox import api, serve
from ultravox.model.chat.messages import DEFAULT_PROMPT
from ultravox.model.input_errors import InputError

both_ways = pytest.mark.parametrize("stream", [False, True])


def outcome(message, reason):
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"] or []]
    return message["content"] or "", calls, reason


def answered(server, messages, **options):
    choice = server.ask(*messages, **options).choices[0]
    return outcome(choice.message.model_dump(), choice.finish_reason)


def evaluated(model, manifest, folder, **keys):
    api.evaluate(model=model, eval_sets=[manifest], output_dir=folder, data_type="float32", device="cpu", **keys)
    return [outcome(row["message"], row["message"]["finish_reason"]) for row in read_rows(folder / "predictions.jsonl")]


def request_of(row, folder):
    """A row's conversation up to its last reply, with each clip as a part."""
    clips = iter([row["audio"]] if isinstance(row["audio"], str) else row["audio"])

    def parts(text):
        return [
            audio((folder / next(clips)).read_bytes()) if one == "<|audio|>" else one
            for one in re.split(r"(<\|audio\|>)", text)
        ]

    messages = row["messages"][:-1] if "messages" in row else [{"role": "user", "content": "<|audio|>"}]
    turns = [user(*parts(turn["content"])) if turn["role"] == "user" else turn for turn in messages]
    return {"messages": turns, **({"tools": row["tools"]} if "tools" in row else {})}


def assert_as_evaluated(server, manifest, wanted, **options):
    requests = [request_of(row, Path(manifest).parent) for row in read_rows(manifest)]
    cases = list(itertools.product(range(len(requests)), [False, True]))

    def ask(case):
        return answered(server, **requests[case[0]], stream=case[1], **options)

    with ThreadPoolExecutor(16) as clients:
        assert list(clients.map(ask, cases * 2)) == [wanted[row] for row, _ in cases * 2]
    assert list(map(ask, cases)) == [wanted[row] for row, _ in cases]


def test_replies_and_calls_are_those_of_evaluate_streamed_or_not_alone_and_among_sixteen(served, learnt, tmp_path):
    wanted = evaluated(*learnt, tmp_path)
    assert [words for words, _, _ in wanted] == ["up", "down", "left", *TEXTS[3:], "two up", "right", ""]
    assert [name for name, _ in wanted[-1][1]] == ["walk", "halt"]
    assert_as_evaluated(served, learnt[1], wanted)


def test_an_llm_outside_the_packed_families_is_served_too(tmp_path):
    clips = manifest(tmp_path / "data", 5)
    model = runs.train(tmp_path / "run", clips, text_model=tiny_models.llm("gpt_neox"), do_train=False)
    with serving(model) as server:
        assert not server.responder.runner.packs_tokens
        assert_as_evaluated(server, clips, evaluated(model, clips, tmp_path / "out", eval_max_tokens=5), max_tokens=5)


def test_clips_may_be_data_urls_or_be_placed_by_the_text(served):
    url = {
        "type": "audio_url",
        "audio_url": {"url": "data:audio/wav;base64," + audio("two one")["input_audio"]["data"]},
    }
    assert served.words(user(url)) == served.words(user(url, PROMPT)) == "two one"
    assert served.words(user(url, audio("up"), "<|audio|> and <|audio|>")) == "two up"


@both_ways
def test_usage_counts_the_prompt_its_audio_and_what_was_known(served, stream):
    processor, clip = served.responder.processor, speech("up", word_seconds=0.3 + stream / 1000)
    inputs = processor(processor.chat.render([{"role": "user", "content": PROMPT}]), [clip])
    length, heard, start = (
        inputs["input_ids"].shape[1],
        int(inputs["audio_token_len"]),
        int(inputs["audio_token_start_idx"]),
    )
    served.ask(user(audio("up")))
    first, again = (served.ask(user(audio(wav(clip))), stream=stream, max_tokens=1).usage for _ in range(2))
    assert (first.prompt_tokens, first.completion_tokens, first.total_tokens) == (length, 1, length + 1)
    assert (first.prompt_tokens_details.audio_tokens, first.prompt_tokens_details.cached_tokens) == (heard, start)
    assert again.prompt_tokens_details.cached_tokens == length - 1


@both_ways
def test_a_reply_ends_at_its_token_limit_or_before_a_stop(served, stream):
    asked = [user(audio("yes no go stop"))]
    assert answered(served, asked, stream=stream, max_completion_tokens=2) == ("yes no", [], "length")
    assert answered(served, asked, stream=stream, stop=["o go", "stop"]) == ("yes n", [], "stop")
    assert answered(served, asked, stream=stream, stop="no no") == ("yes no go stop", [], "stop")


def test_words_arrive_as_they_are_written(served):
    chunks = served.client.chat.completions.create(model="any", messages=[user(audio("down two"))], stream=True)
    assert [chunk.choices[0].delta.content for chunk in chunks] == ["", "do", "wn", " two", None]


def test_sampling_follows_the_seed_and_idle_options_leave_it_greedy(served):
    hot = [served.words(user("up"), temperature=20, max_tokens=8, seed=seed) for seed in (-1, -1, 2)]
    assert hot[0] == hot[1] != hot[2]
    idle = {"top_p": 1, "n": 1, "presence_penalty": 0, "user": "me", "stop": None, "extra_body": {"top_k": -1}}
    assert (
        len(
            {served.words(user("down left"), max_tokens=8, **options) for options in ({}, idle, {"temperature": 1e-40})}
        )
        == 1
    )


def test_tool_choice_is_obeyed(served):
    def called(text, **options):
        return [name for name, _ in answered(served, [user(audio(text))], tools=TOOLS, max_tokens=40, **options)[1]]

    assert called("down two") == called("down two", tool_choice="required") == ["walk", "halt"]
    assert called("down two", tool_choice="none") == []
    assert called("down two", parallel_tool_calls=False) == ["walk"]
    assert called("up", tool_choice={"type": "function", "function": {"name": "halt"}}) == ["halt"]


def test_a_returned_call_can_be_sent_back_with_its_result(served):
    message = served.ask(asked := user(audio("up")), tools=TOOLS).choices[0].message
    assert (message.content, calls_in(message.model_dump())) == (None, [("walk", {"to": "up"})])
    result = {
        "role": "tool",
        "tool_call_id": message.tool_calls[0].id,
        "content": [{"type": "text", "text": "arrived"}],
    }
    assert served.words(asked, message, result, tools=TOOLS) == "right"


def test_the_models_own_tools_and_system_prompt_apply_unless_a_request_has_its_own(learnt, tmp_path):
    model = shutil.copytree(learnt[0], tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(
        json.dumps(config | {"default_tools": json.dumps(TOOLS), "default_system_prompt": "no"})
    )
    asked, no_system = user(audio("up")), {"role": "system", "content": ""}
    with serving(model) as server:
        assert answered(server, [no_system, asked])[2] == "tool_calls"
        assert server.words(no_system, asked, tools=[]) == "up"
        systems = [[], [{"role": "developer", "content": "no"}], [no_system]]
        default, given, none = (server.ask(*one, asked, max_tokens=1).usage.prompt_tokens for one in systems)
        assert default == given > none


def test_transcriptions(served):
    create, file = served.client.audio.transcriptions.create, ("a.wav", wav(speech("left right one")))
    assert create(model="whisper-1", file=file).text == "left right one"
    assert create(model="whisper-1", file=file, response_format="text", prompt=PROMPT) == "left right one\n"
    *deltas, done = create(model="whisper-1", file=file, stream=True)
    assert ([event.delta for event in deltas], done.text) == (["lef", "t", " right", " one"], "left right one")
    raw = served.client.audio.transcriptions.with_raw_response.create(
        model="any", file=file, language="en", prompt="Hm"
    )
    assert (raw.parse().text, raw.headers["x-ignored-fields"]) == ("left right one", "language, prompt")
    with pytest.raises(openai.BadRequestError, match="timestamp_granularities"):
        create(model="any", file=file, response_format="verbose_json", timestamp_granularities=["word"])


def test_a_model_that_answers_bare_clips_is_asked_for_a_transcript_unless_its_llm_was_tuned(learnt, rows, tmp_path):
    def answering_bare_clips(source, name):
        model = shutil.copytree(source, tmp_path / name)
        config = json.loads((model / "config.json").read_text())
        (model / "config.json").write_text(json.dumps(config | {"default_prompt": "<|audio|>", "task": None}))
        return serving(model)

    def transcript(server, prompt):
        file = ("a.wav", wav(speech("left right one")))
        return server.client.audio.transcriptions.create(model="any", file=file, prompt=prompt).text

    with answering_bare_clips(runs.train(tmp_path / "run", rows, max_steps=1), "frozen") as server:
        assert transcript(server, "") == transcript(server, DEFAULT_PROMPT) != transcript(server, "<|audio|>")
    with answering_bare_clips(learnt[0], "tuned") as server:
        assert transcript(server, DEFAULT_PROMPT) != transcript(server, "<|audio|>")
        with pytest.raises(openai.BadRequestError, match="trained to call tools or to answer"):
            transcript(server, "")


def test_models_and_health(served, learnt):
    assert [model.id for model in served.client.models.list()] == [str(learnt[0])]
    assert served.client.models.retrieve(str(learnt[0])).object == "model"
    assert served.http.get("/health").json()["status"] == "ok"
    with pytest.raises(openai.NotFoundError):
        served.client.models.retrieve("other")


def test_the_command_needs_its_key_and_lets_a_running_reply_finish_after_sigterm(learnt):
    words = [sys.executable, "-m", "ultravox", "serve", "--model", learnt[0], "--port", "0", "--data_type", "float32"]
    with subprocess.Popen(
        words, stderr=subprocess.PIPE, text=True, env=os.environ | {"ULTRAVOX_API_KEY": "k"}
    ) as server:
        try:
            line = next(line for line in server.stderr if line.startswith("Serving"))
            url = re.search(r"http://127\.0\.0\.1:\d+/v1", line)[0]
            assert "join the running batch" in line
            with pytest.raises(openai.AuthenticationError):
                openai.OpenAI(base_url=url, api_key="other").models.list()
            items = {"type": "array", "items": {"type": "boolean"}, "minItems": 300}
            long = {"type": "object", "properties": {"it": items}, "required": ["it"]}
            tools = [{"type": "function", "function": {"name": "say", "parameters": long}}]
            chunks = openai.OpenAI(base_url=url, api_key="k").chat.completions.create(
                model="any",
                messages=[user("go")],
                tools=tools,
                tool_choice="required",
                max_tokens=300,
                stream=True,
                stream_options={"include_usage": True},
            )
            next(chunks)
            server.send_signal(signal.SIGTERM)
            assert list(chunks)[-1].usage.completion_tokens == 300
            assert server.wait(30) == 0
        finally:
            server.kill()


def test_a_busy_port_or_an_empty_key_is_refused_before_the_model_loads(served):
    with pytest.raises(InputError, match="choose another --port"):
        serve.main(["--model", "absent", "--port", served.url.rpartition(":")[2]])
    with pytest.raises(InputError, match="is empty"):
        serve.main(["--model", "absent", "--api_key", ""])


def test_a_client_that_keeps_no_history_still_gets_a_new_id_for_each_call(served):
    made = [served.ask(user(audio("down two")), tools=TOOLS).choices[0].message.tool_calls for _ in range(2)]
    assert len({call.id for calls in made for call in calls}) == 4


def test_a_conversations_clips_are_encoded_once_and_hot_words_reach_the_prompt(served):
    asked, passes = user(audio(wav(speech("down two", word_seconds=0.21)))), []
    with served.responder.runner.model.audio_tower.conv1.register_forward_hook(lambda *_: passes.append(1)):
        first = served.ask(asked, max_tokens=3)
        second = served.ask(asked, first.choices[0].message, user("go"), max_tokens=3)
    assert (len(passes), second.usage.prompt_tokens_details.cached_tokens) == (1, first.usage.total_tokens - 1)
    with_terms = served.ask(asked, max_tokens=1, extra_body={"hot_words": ["left"]})
    assert with_terms.usage.prompt_tokens > first.usage.prompt_tokens
    with pytest.raises(openai.BadRequestError, match="trained without hints"):
        served.ask(asked, extra_body={"hints": True})


@pytest.mark.skipif(not os.environ.get("ULTRAVOX_TEST_LONG"), reason="takes minutes; set ULTRAVOX_TEST_LONG=1")
def test_a_real_model_gives_evaluates_transcripts_of_real_speech(shared, tmp_path):
    model, an4 = shared / "compat/v0_5-trained", shared / "speech/an4"
    rows = [row | {"audio": str(an4 / row["audio"])} for row in read_rows(an4 / "test.jsonl")[::8][:16]]
    clips = write_rows(tmp_path / "rows.jsonl", rows)
    with serving(model) as server:
        assert_as_evaluated(server, clips, evaluated(model, clips, tmp_path / "out"))
