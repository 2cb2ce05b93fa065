"""An export in vLLM itself, whose `vllm` command must be on PATH. It needs an environment of its own."""

import base64
import os

import openai
import pytest

from tests import doors, tiny_models
from tests.chat_templates import TOOLS
from tests.exports import exported
from tests.publishing.printed_servers import printed_server
from tests.recipes import train_calls
from tests.recordings import read_rows

pytestmark = pytest.mark.skipif(not os.environ.get("ULTRAVOX_TEST_VLLM"), reason="needs vllm, and ULTRAVOX_TEST_VLLM=1")
SMALL = ["--enforce-eager", "--max-model-len", "1024", "--max-num-seqs", "2", "--kv-cache-memory-bytes", "100000000"]


def test_the_printed_server_answers_a_request_with_tools_with_the_calls_that_were_learnt(tmp_path, log):
    # vLLM has no kernels for the narrow heads of the other tiny models.
    llm = tiny_models.save_llm(tmp_path / "llm", head_dim=32)
    manifest = train_calls(tmp_path / "run", text_model=llm, audio_model="openai/whisper-tiny", max_steps=150)
    lines = doors.from_evaluate(tmp_path / "run", manifest, tmp_path / "scores", 24)
    exported(tmp_path / "vllm", tmp_path / "run", format="vllm", check_samples=4)
    with printed_server(log, *SMALL) as (address, _):
        client = openai.OpenAI(base_url=f"{address}/v1", api_key="none")
        for row, line in zip(read_rows(manifest), lines, strict=True):
            sound = base64.b64encode((tmp_path / "run-rows" / row["audio"]).read_bytes()).decode()
            turn = {
                "role": "user",
                "content": [{"type": "input_audio", "input_audio": {"format": "wav", "data": sound}}],
            }
            ask = {"model": str(tmp_path / "vllm"), "messages": [turn], "tools": TOOLS, "max_tokens": 24}
            wanted = [call["function"] for call in line["message"]["tool_calls"]]
            (whole,) = client.chat.completions.create(**ask).choices
            assert whole.finish_reason == "tool_calls" and not whole.message.content
            assert [call.function.model_dump() for call in whole.message.tool_calls] == wanted
            deltas = [chunk.choices[0].delta for chunk in client.chat.completions.create(**ask, stream=True)]
            assert [call.function.model_dump() for delta in deltas for call in delta.tool_calls or []] == wanted
            (cut,) = client.chat.completions.create(**ask | {"max_tokens": 3}).choices
            assert cut.finish_reason == "length" and not cut.message.tool_calls
