import json

import pytest

from tests.chat_templates import TOOLS, calls, calls_in, says
from tests.data.opened import conversations_in
from tests.mock_servers import serving
from tests.recordings import read_rows, spoken_rows, write_rows
from ultravox import api, prepare
from ultravox.model.input_errors import InputError


def test_a_servers_calls_reasoning_and_silence_become_the_rows_replies(tmp_path):
    replies = [calls(("walk", {"to": "up"})), says("go", reasoning_content="hm"), says(None)]
    rows = [row | {"tools": TOOLS, "response": "old"} for row in spoken_rows(tmp_path, len(replies))]

    def answer(_method, _path, _headers, body):
        request = json.loads(body)
        assert request["tools"] == TOOLS
        place = [row["text"] for row in rows].index(request["messages"][0]["content"])
        return 200, {"choices": [{"message": replies[place], "finish_reason": "stop"}]}, {}

    output = tmp_path / "out.jsonl"
    with serving(answer) as url:
        flags = ["--input", write_rows(tmp_path / "rows.jsonl", rows), "--output", str(output)]
        prepare.main(["respond", *flags, "--model", "big", "--server_url", url])
    assert calls_in(read_rows(output)[0]["messages"][-1]) == [("walk", {"to": "up"})]
    called, reasoned, silent = (one.reply for one in conversations_in(output))
    assert called["tool_calls"][0]["function"]["arguments"] == {"to": "up"}
    assert (reasoned, silent) == (says("go", reasoning_content="hm"), says(""))


def ends(message, reason="stop"):
    return 200, {"choices": [{"message": message, "finish_reason": reason}]}, {}


BROKEN_CALL = {"type": "function", "function": {"name": "walk", "arguments": '{"to": '}}
AT_ONCE = {"Retry-After-Ms": 1}


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (ends(says(None, refusal="I cannot help.")), "I cannot help"),
        (ends(says([{"type": "refusal", "refusal": "No."}])), "refusal"),
        (ends(says("Well,"), "content_filter"), "content_filter"),
        (ends(says(None, tool_calls=[BROKEN_CALL]), "tool_calls"), "not valid JSON"),
        (ends(says(None), "tool_calls"), "sent none"),
        (ends(calls(("fly", {}))), "not among the row's tools"),
        (ends(says('<tool_call>{"name": "walk", "arguments": {"to"')), "malformed call"),
        (ends(says(None, reasoning_content="hm"), "length"), "within its reasoning"),
        ((400, {"error": {"message": "The prompt is too long."}}, {}), "too long"),
        ((400, {"error": {"message": "The prompt and max_tokens are too long."}}, {}), "too long"),
        ((408, {"error": "slow"}, AT_ONCE), "408"),
    ],
)
def test_a_reply_that_is_no_label_is_a_listed_skip_and_the_job_goes_on(answer, reason, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": text, "tools": TOOLS} for text in ("up", "bad", "down")])

    def handle(_method, _path, _headers, body):
        assert b'"max_tokens"' in body or b'"bad"' in body
        return answer if b'"bad"' in body else ends(says("yes"))

    with serving(handle) as url:
        output = api.respond(input=rows, output=tmp_path / "out.jsonl", model="m", server_url=url, batch_size=2)
    assert [(row["prompt"], row["response"]) for row in read_rows(output)] == [("up", "yes"), ("down", "yes")]
    (skipped,) = read_rows(tmp_path / "out.skipped.jsonl")
    assert skipped["line"] == 2 and reason in skipped["reason"]


def test_a_failure_of_the_whole_server_names_the_rows(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "up"}])
    with serving(lambda *_: (500, {}, AT_ONCE)) as url, pytest.raises(InputError, match=r"rows\.jsonl, line 1.*500"):
        api.respond(input=rows, output=tmp_path / "out.jsonl", model="m", server_url=url)
