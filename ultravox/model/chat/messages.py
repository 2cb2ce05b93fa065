"""Reads OpenAI's form of a conversation into the one that chat templates take: content as text, arguments as values."""

import base64
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from transformers.utils import get_json_schema

from ultravox.model.chat.json_text import parse_json
from ultravox.model.input_errors import InputError

AUDIO_PLACEHOLDER = "<|audio|>"
DEFAULT_PROMPT = f"Write down exactly what is said, and nothing else: {AUDIO_PLACEHOLDER}"
# A Unicode noncharacter. Text is tokenized apart on each side of it, so no control token can form across it.
TOKEN_BREAK = "\ufdd0"
# The same inside a word, where the text after it must not gain the space that SentencePiece puts before a text.
WORD_BREAK = "\ufdd1"
# The types of a message's part that stand for a clip.
AUDIO_PARTS = ("audio", "input_audio", "audio_url")

Message = dict[str, Any]
Tool = dict[str, Any]


def as_literal(text: str) -> str:
    """Keep a placeholder inside a transcript or other data from being taken for a clip."""
    return text.replace(AUDIO_PLACEHOLDER, AUDIO_PLACEHOLDER[0] + TOKEN_BREAK + AUDIO_PLACEHOLDER[1:])


def map_text(change: Callable[[str], str], value: Any) -> Any:
    """`value` with every string in it changed, keys too."""
    if isinstance(value, list | tuple):
        return [map_text(change, item) for item in value]
    if isinstance(value, dict):
        return {map_text(change, key): map_text(change, item) for key, item in value.items()}
    return change(value) if isinstance(value, str) else value


def without_breaks(value: Any) -> Any:
    return map_text(lambda text: text.replace(TOKEN_BREAK, "").replace(WORD_BREAK, ""), value)


def with_transcripts(turns: list[Message], transcripts: list[str]) -> list[Message]:
    """Each clip's transcript in its place, tokenized on its own, as distillation's teacher reads it."""
    pending, placeholder = iter(transcripts), re.compile(re.escape(AUDIO_PLACEHOLDER))
    return [
        turn | {"content": placeholder.sub(lambda _: TOKEN_BREAK + next(pending) + TOKEN_BREAK, turn["content"])}
        for turn in turns
    ]


def count_placeholders(turns: list[Message]) -> int:
    return sum(turn["content"].count(AUDIO_PLACEHOLDER) for turn in turns)


def check_placeholders(placeholders: int, clips: int) -> None:
    if placeholders != clips:
        raise InputError(
            f"The prompt has {placeholders} {AUDIO_PLACEHOLDER} placeholder(s) for {clips} audio clip(s). "
            f"Write {AUDIO_PLACEHOLDER} once where each clip goes."
        )


def read_list(value: Any, name: str) -> list[Any]:
    """A list, which a spreadsheet's cell holds as JSON."""
    try:
        value = parse_json(value) if isinstance(value, str) else value
    except ValueError as error:
        raise InputError(f"'{name}' is not valid JSON: {error}.") from error
    if not isinstance(value, list | tuple):
        raise InputError(f"'{name}' must be a list.")
    return list(value)


def is_audio_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in AUDIO_PARTS


def carried_audio(part: dict[str, Any]) -> bytes | None:
    """The file that an audio part holds in base64: as `input_audio`'s data, or in a data URL."""
    given = part.get(part["type"])
    data = given.get("data") or given.get("url") if isinstance(given, dict) else given
    if not isinstance(data, str) or not (data.startswith("data:") or part["type"] == "input_audio"):
        return None
    try:
        return base64.b64decode("".join(data.rpartition(",")[2].split()), validate=True)
    except ValueError as error:
        raise InputError(f"The audio of a message's {part['type']} part is not valid base64.") from error


def _content(content: Any) -> str:
    """Content may be a list of parts. An audio part stands for the next clip."""
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, int | float) and not isinstance(content, bool):
        return str(content)
    if not isinstance(content, list):
        raise InputError(f"'content' must be text, not {content!r:.60}.")
    parts = []
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind not in ("text", *AUDIO_PARTS) or (kind == "text" and part.get("text") is None):
            raise InputError(f"A part of a message must be text or audio, not {part!r:.60}.")
        parts.append(str(part["text"]) if kind == "text" else AUDIO_PLACEHOLDER)
    return "".join(parts)


def read_call(call: Any) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict) or not function.get("name") or not isinstance(function["name"], str):
        raise InputError("A tool call must be {type: function, function: {name, arguments}}.")
    arguments = function.get("arguments") or {}
    try:
        arguments = parse_json(arguments) if isinstance(arguments, str) else arguments
    except ValueError as error:
        raise InputError(f"The arguments of the call to {function['name']} are not valid JSON.") from error
    if not isinstance(arguments, dict):
        raise InputError(f"The arguments of the call to {function['name']} must be a JSON object.")
    return {**call, "function": {**function, "arguments": arguments}}


def read_message(given: Any) -> Message:
    if not isinstance(given, dict) or not isinstance(given.get("role"), str):
        raise InputError("Each of 'messages' must be {role, content}.")
    # Some templates test whether a field is there, not whether it holds anything.
    message = {name: value for name, value in given.items() if value not in (None, "", [])}
    role, content = given["role"].strip().lower(), given.get("content")
    role = "system" if role == "developer" else role  # OpenAI's newer name, which most templates drop or misread
    if role == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    message["role"], message["content"] = role, _content(content)
    if role in ("assistant", "tool"):
        message["content"] = as_literal(message["content"])
    if "tool_calls" in message:
        message["tool_calls"] = [read_call(call) for call in read_list(message["tool_calls"], "tool_calls")]
    if "reasoning_content" in message:
        message["reasoning_content"] = _content(message["reasoning_content"])
    if message.get("weight", 1) not in (0, 1):
        raise InputError(f"A message's 'weight' must be 0 or 1, not {message['weight']!r:.60}.")
    return message


def read_messages(given: Any) -> list[Message]:
    return [read_message(message) for message in read_list(given, "messages")]


def _tool(given: Any) -> Tool:
    given = get_json_schema(given) if callable(given) else given  # as transformers' own templating takes a function
    function = given.get("function", given) if isinstance(given, dict) else None
    if not isinstance(function, dict) or not function.get("name") or not isinstance(function["name"], str):
        raise InputError(f"A tool must be {{type: function, function: {{name, parameters}}}}, not {given!r:.60}.")
    parameters = function.get("parameters") or {}
    if not isinstance(parameters, dict) or not isinstance(parameters.get("properties") or {}, dict):
        raise InputError(f"The parameters of the tool {function['name']} must be the JSON schema of an object.")
    return given


def read_tools(given: Any) -> list[Tool]:
    return [_tool(tool) for tool in read_list(given, "tools")]


def parameters_by_name(tools: list[Tool] | None) -> dict[str, dict[str, Any]]:
    functions = (tool.get("function", tool) for tool in tools or [])
    return {function["name"]: function.get("parameters") or {} for function in functions}


def _enum_texts(schema: Any) -> Iterator[str]:
    if isinstance(schema, dict):
        values = schema.get("enum")
        yield from (value for value in values if isinstance(value, str)) if isinstance(values, list) else []
    for part in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else []:
        yield from _enum_texts(part)


def listed_values(tools: list[Tool] | None) -> tuple[str, ...]:
    """The texts in the tools' enums."""
    return tuple(dict.fromkeys(_enum_texts(tools)))


def uses_tools(messages: list[Message], tools: list[Tool] | None) -> bool:
    return bool(tools) or any(message.get("tool_calls") or message["role"] == "tool" for message in messages)


def is_learnt(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight", 1) != 0


def in_openai_form(message: Message) -> Message:
    """The message as an OpenAI client or server takes it, with each call's arguments as JSON text."""
    message = without_breaks(message)
    for call in message.get("tool_calls") or []:
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return message
