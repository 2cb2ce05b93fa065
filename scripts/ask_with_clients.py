"""The clients' half of scripts/test-clients. Each is told only the server's address, and keeps its own defaults."""

import asyncio
import base64
import json
import sys
import wave
from pathlib import Path
from typing import Any

import litellm
import openai
from livekit import rtc
from livekit.agents import llm as livekit_llm
from livekit.plugins import openai as livekit_openai
from pipecat.adapters.schemas.function_schema import FunctionSchema
from pipecat.adapters.schemas.tools_schema import ToolsSchema
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.services.openai.llm import OpenAILLMService
from pipecat.services.openai.stt import OpenAISTTService

URL, MODEL, CLIP, TOOL = sys.argv[1:]
SERVER: Any = {"base_url": URL, "api_key": "none"}
AUDIO = Path(CLIP).read_bytes()
TOOLS = json.loads(json.loads(Path(MODEL, "config.json").read_bytes())["default_tools"])
SPOKEN: Any = [
    {
        "role": "user",
        "content": [
            {"type": "input_audio", "input_audio": {"data": base64.b64encode(AUDIO).decode(), "format": "wav"}}
        ],
    }
]

Answers = tuple[str, list[str]]


def names_in(completion: Any) -> list[str]:
    return [call.function.name for call in completion.choices[0].message.tool_calls or []]


async def with_openai() -> Answers:
    client = openai.OpenAI(**SERVER)
    text = client.audio.transcriptions.create(model="whisper-1", file=("clip.wav", AUDIO)).text
    return text, names_in(client.chat.completions.create(model="any", messages=SPOKEN, tools=TOOLS))


async def with_litellm() -> Answers:
    server = {"api_base": URL, "api_key": "none"}
    text = litellm.transcription(model="openai/whisper-1", file=("clip.wav", AUDIO), **server).text
    return text, names_in(litellm.completion(model="openai/any", messages=SPOKEN, tools=TOOLS, **server))


async def with_pipecat() -> Answers:
    (frame,) = [frame async for frame in OpenAISTTService(**SERVER).run_stt(AUDIO)]
    schemas = [
        FunctionSchema(one["name"], one.get("description", ""), own.get("properties", {}), own.get("required", []))
        for one, own in ((tool["function"], tool["function"]["parameters"]) for tool in TOOLS)
    ]
    chunks = await OpenAILLMService(**SERVER).get_chat_completions(LLMContext(SPOKEN, ToolsSchema(schemas)))
    calls = [call async for chunk in chunks for choice in chunk.choices for call in choice.delta.tool_calls or []]
    return frame.text, [call.function.name for call in calls]


async def with_livekit() -> Answers:
    """Its LLM client sends no audio, so the model gets the transcript as typed text."""

    async def run_tool(raw_arguments: dict[str, object]) -> None: ...

    with wave.open(CLIP) as file:
        frame = rtc.AudioFrame(file.readframes(-1), file.getframerate(), file.getnchannels(), file.getnframes())
    text = (await livekit_openai.STT(**SERVER).recognize(frame)).alternatives[0].text
    (context := livekit_llm.ChatContext()).add_message(role="user", content=text)
    tools = [livekit_llm.function_tool(run_tool, raw_schema=tool["function"]) for tool in TOOLS]
    async with livekit_openai.LLM(**SERVER).chat(chat_ctx=context, tools=tools) as stream:
        return text, [call.name async for chunk in stream if chunk.delta for call in chunk.delta.tool_calls]


async def main() -> int:
    answers = {ask.__name__: await ask() for ask in (with_openai, with_litellm, with_pipecat, with_livekit)}
    for name, (text, calls) in answers.items():
        print(f"{name.removeprefix('with_')}: {text!r}, {calls}")
    text = answers["with_openai"][0]
    return 0 if text and all(own == (text, [TOOL]) for own in answers.values()) else 1


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
