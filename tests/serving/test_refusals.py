"""Bad requests, limits and clients that leave."""

import gc
import json
import os
import random
import select
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from tests.chat_templates import TOOLS
from tests.recordings import noise, speech
from tests.serving.servers import TEXTS, audio, serving, until, user, wav
from ultravox.serving import gate

CHAT = "/v1/chat/completions"
GO = {"messages": [user("go")]}
BAD_SCHEMA = [{"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": {"type": "text"}}}}}]
HALF = {"name": "walk", "arguments": '{"to": "\\ud800"}'}
# A body, and the status and some words of its refusal.
BAD = {
    "not JSON": (b"{", 400, "Invalid JSON"),
    "not UTF-8": (b'{"messages": "\xff"}', 400, "Invalid JSON"),
    "half a character": (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', 400, "Invalid JSON"),
    "very deep": (b'{"messages": ' + b"[" * 100_000, 400, "Invalid JSON"),
    "a list": ([], 400, "The body"),
    "no messages": ({"messages": []}, 400, "messages"),
    "an unknown role": ({"messages": [{"role": "boss", "content": "go"}]}, 400, "messages.0.role"),
    "an image": ({"messages": [user({"type": "image_url"})]}, 400, "messages.0.content.0"),
    "a part with no data": ({"messages": [user({"type": "input_audio"})]}, 400, "data"),
    "a marker with no clip": ({"messages": [user("<|audio|>")]}, 400, "once where each clip goes"),
    "a broken file": ({"messages": [user(audio(b"RIFF...."))]}, 400, "not audio"),
    "half a file": ({"messages": [user(audio(wav(noise(8000))[:8000]))]}, 400, "truncated"),
    "an empty file": ({"messages": [user(audio(b""))]}, 400, "empty"),
    "NaN samples": ({"messages": [user(audio(wav(np.full(800, np.nan), "FLOAT")))]}, 400, "NaN"),
    "huge samples": ({"messages": [user(audio(wav(noise(800) * 1e30, "FLOAT")))]}, 400, "samples"),
    "a NaN temperature": (GO | {"temperature": float("nan")}, 400, "temperature"),
    "several choices": (GO | {"n": 2}, 400, "n: This server does not support it"),
    "a field of a message": ({"messages": [user("go") | {"audio": {"id": "a"}}]}, 400, "messages.0.audio"),
    "a field of a part": ({"messages": [user({"type": "text", "text": "go", "pitch": 2})]}, 400, "content.0.pitch"),
    "a field of a tool": (GO | {"tools": [TOOLS[1] | {"defer": True}]}, 400, "defer"),
    "a field of stream_options": (GO | {"stream_options": {"every": 2}}, 400, "stream_options.every"),
    "reasoning that the model lacks": (GO | {"reasoning_effort": "high"}, 400, "never reasons"),
    "a bias past the vocabulary": (GO | {"logit_bias": {"99999": 1}}, 400, "past the last"),
    "JSON beside a call": (GO | {"tools": TOOLS, "response_format": {"type": "json_object"}}, 400, "both JSON and"),
    "half a character in a call": (
        {"messages": [user("go"), {"role": "assistant", "tool_calls": [{"function": HALF}]}, user("go")]},
        400,
        "half",
    ),
    "a nameless tool": (GO | {"tools": [{}]}, 400, "A tool must be"),
    "an absent tool": (GO | {"tools": TOOLS, "tool_choice": {"function": {"name": "run"}}}, 400, "walk, halt"),
    "a call with no tools": (GO | {"tool_choice": "required"}, 400, "no tools"),
    "a bad schema": (GO | {"tools": BAD_SCHEMA, "tool_choice": "required"}, 400, "not a JSON type"),
    "a long body": ({"messages": [user("x" * 2**20)]}, 413, "max_body_mb"),
    "long audio": ({"messages": [user(*[audio(wav(noise(80_000)))] * 2)]}, 400, "more than 8 s"),
    "many clips": ({"messages": [user(*[audio(wav(noise(80)))] * 129)]}, 400, "128 clips"),
    "a long prompt": ({"messages": [user("go " * 2100)]}, 400, "max_context_tokens"),
    "a huge prompt": ({"messages": [user("go " * 100_000)]}, 400, "max_context_tokens"),
    "a long reply": (GO | {"max_tokens": 2048}, 400, "max_tokens is 2048"),
}


def encoded(body):
    return body if isinstance(body, bytes) else json.dumps(body).encode()


def assert_refused(response, status, words):
    error = response.json()["error"]
    assert (response.status_code, set(error)) == (status, {"message", "type", "param", "code"})
    assert words in error["message"]


def begin(server, body, sent=None):
    """A connection that has sent a request, or its first bytes, and reads nothing."""
    body, connection = encoded(body), socket.create_connection(("127.0.0.1", server.http.base_url.port))
    connection.sendall(
        f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body[:sent]
    )
    return connection


@pytest.mark.parametrize("name", BAD)
def test_a_bad_request_is_refused_in_openais_form(served, name):
    assert_refused(served.http.post(CHAT, content=encoded(BAD[name][0])), *BAD[name][1:])


def test_so_are_a_body_of_unstated_size_a_form_with_no_file_and_an_unknown_path(served):
    assert_refused(served.http.post(CHAT, content=iter([b" " * 2**19] * 3)), 413, "max_body_mb")
    assert_refused(served.http.post("/v1/audio/transcriptions", data={"file": "a.wav"}), 400, "multipart")
    assert_refused(served.http.get("/v1/files"), 404, "Not Found")


def test_any_value_in_any_field_is_answered_or_refused_and_never_a_fault(served):
    call = {"id": "a", "type": "function", "function": {"name": "walk", "arguments": '{"to": "up"}'}}
    turns = [
        user(audio("up"), "go"),
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "ok"},
    ]
    good = {
        "messages": turns,
        "tools": TOOLS[:1],
        "tool_choice": {"function": {"name": "walk"}},
        "stop": ["x"],
        "seed": 1,
    }
    good |= {"temperature": 1, "top_k": 3, "top_p": 0.5, "stream_options": {"include_usage": True}}
    odd, rng = [None, "", "x", -1, 10**30, 0.5, True, [], [[]], [1], {}, {"a": {}}], random.Random(0)

    def variants(value):
        yield from rng.sample(odd, 3)
        for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
            for changed in variants(value[key]):
                (copy := value.copy())[key] = changed
                yield copy

    for body in variants(good):
        body = body | {"max_tokens": 2} if isinstance(body, dict) else body
        assert served.http.post(CHAT, content=encoded(body)).status_code in (200, 400), body


def test_no_url_is_fetched_and_no_path_opened(served, tmp_path, monkeypatch):
    (path := tmp_path / "up.wav").write_bytes(wav(speech("up")))
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as mock:
        url = f"http://127.0.0.1:{mock.getsockname()[1]}/up.wav"
        names = [url, str(path), path.as_uri(), path.name]
        parts = [{"type": "audio_url", "audio_url": {"url": name}} for name in names]
        parts += [{"type": "input_audio", "input_audio": {"data": name}} for name in names]
        parts += [audio(f"ffconcat version 1.0\nfile {name}\n".encode()) for name in names]
        for part in parts:
            assert_refused(served.http.post(CHAT, json={"messages": [user(part)]}), 400, "messages.0.content.0")
        assert select.select([mock], [], [], 0)[0] == []


def test_a_full_queue_refuses_at_once_and_a_client_that_leaves_frees_its_place(learnt):
    with serving(learnt[0], max_running=1, max_waiting=1, max_new_tokens=2000) as server, server.endless(0.05):
        with begin(server, GO | {"stream": True}):
            until(lambda: server.load() == (1, 0))
            with begin(server, GO):
                until(lambda: server.load() == (1, 1))
                assert_refused(server.http.post(CHAT, json=GO), 429, "max_waiting")
            until(lambda: server.load() == (1, 0))
            assert_refused(server.http.post(CHAT, json=GO | {"max_tokens": 9000}), 400, "max_context_tokens")
            next_in_line = begin(server, GO)
            until(lambda: server.load() == (1, 1))
        with next_in_line:
            until(lambda: server.load() == (1, 0))
        until(lambda: server.load() == (0, 0))
        assert server.words(user("go"), max_tokens=2) == " go go"


def test_an_upload_that_stalls_is_given_up(served, monkeypatch):
    monkeypatch.setattr(gate, "_STALL_SECONDS", 0.05)
    with begin(served, GO, sent=5) as connection:
        assert connection.recv(12) == b"HTTP/1.1 408"


def test_an_upload_that_trickles_is_given_up_too(served, monkeypatch):
    monkeypatch.setattr(gate, "_STALL_SECONDS", 0.5)
    with begin(served, {"messages": [user("go " * 100)]}, sent=1) as connection:
        for _ in range(100):
            if select.select([connection], [], [], 0.1)[0]:
                break
            connection.sendall(b" ")
        assert connection.recv(12) == b"HTTP/1.1 408"


def test_a_lack_of_memory_between_passes_is_told_and_the_server_goes_on(served, log, monkeypatch):
    def fail(*_):
        raise MemoryError("no room")

    monkeypatch.setattr(served.responder.scheduler, "_drop_those_over", fail)
    assert_refused(served.http.post(CHAT, json=GO), 500, "Its log has the cause")
    assert "no room" in log.text and served.words(user(audio("up"))) == "up"


def test_a_fault_in_the_model_is_told_and_the_server_goes_on(served, log):
    def fail(*_):
        raise MemoryError("no room")

    with served.responder.runner.model.language_model.get_output_embeddings().register_forward_hook(fail):
        assert_refused(served.http.post(CHAT, json=GO | {"stream": True}), 500, "Its log has the cause")
    assert "no room" in log.text and served.words(user(audio("up"))) == "up"


def test_among_mixed_requests_every_good_one_is_right_and_memory_is_flat(served, log):
    bad = [(encoded(body), status, words) for body, status, words in BAD.values()]

    def send(number):
        rng = random.Random(number)
        text, kind = rng.choice(TEXTS), rng.random()
        samples = speech(text)
        samples[:11] = (number >> np.arange(11) & 1) * 1e-4  # no two requests share a clip
        asked = user(audio(wav(samples)))
        if kind < 0.5:
            assert served.words(asked, stream=rng.random() < 0.5) == text
        elif kind < 0.8:
            body, *refusal = rng.choice(bad)
            assert_refused(served.http.post(CHAT, content=body), *refusal)
        else:
            body = {"messages": [asked], "temperature": 100, "stream": kind < 0.9}
            with begin(served, body, sent=rng.choice([None, None, 100])) as connection:
                select.select([connection], [], [], rng.random() / 20)

    def memory_after(numbers):
        list(clients.map(send, numbers))
        until(lambda: served.load() == (0, 0))
        gc.collect()
        return psutil.Process().memory_info().rss / 2**20, len(gc.get_objects())

    count = 2000 if os.environ.get("ULTRAVOX_TEST_LONG") else 160
    with ThreadPoolExecutor(16) as clients:
        sizes, objects = zip(*(memory_after(part.tolist()) for part in np.split(np.arange(count), 4)), strict=True)
    print(f"After each quarter of {count} requests: {[round(size) for size in sizes]} MiB, {objects} objects")
    assert objects[3] - objects[1] < 1000 and (count < 2000 or sizes[3] - sizes[1] < 15)
    assert [record.message for record in log.records if record.levelname == "ERROR"] == []
