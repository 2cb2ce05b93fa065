import json

from tests.chat_templates import TOOLS, calls, calls_in, says
from tests.data.opened import conversations_in
from tests.mock_servers import serving
from tests.recordings import read_rows, spoken_rows, write_rows
from ultravox import prepare


def test_a_servers_calls_reasoning_and_silence_become_the_rows_replies(tmp_path, log):
    broken = says(None, tool_calls=[{"type": "function", "function": {"name": "walk", "arguments": '{"to": '}}])
    replies = [calls(("walk", {"to": "up"})), says("go", reasoning_content="hm"), says(None), broken]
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
    called, reasoned, silent, malformed = (one.reply for one in conversations_in(output))
    assert called["tool_calls"][0]["function"]["arguments"] == {"to": "up"}
    assert (reasoned, silent) == (says("go", reasoning_content="hm"), says(""))
    assert "walk" in malformed["content"] and "malformed call" in log.text
