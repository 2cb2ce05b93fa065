"""Reads what a caller asks, and fills in what it leaves out with the way that the model was asked in training."""

from typing import Any

from ultravox.model.chat.messages import (
    AUDIO_PLACEHOLDER,
    DEFAULT_PROMPT,
    Message,
    Tool,
    carried_audio,
    check_placeholders,
    count_placeholders,
    is_audio_part,
    read_list,
    read_message,
    read_messages,
    read_tools,
)
from ultravox.model.input_errors import InputError
from ultravox.model.network.config import UltravoxConfig

_KEYS = ("audio", "audios", "sampling_rate", "prompt", "turns", "tools", "hot_words")


def default_prompt(config: UltravoxConfig, clips: int) -> str:
    places = " ".join([AUDIO_PLACEHOLDER] * clips)
    return (config.default_prompt or DEFAULT_PROMPT).replace(AUDIO_PLACEHOLDER, places)


def with_defaults(
    config: UltravoxConfig, turns: list[Message], tools: list[Tool] | None
) -> tuple[list[Message], list[Tool] | None]:
    """An empty system message, or an empty list of tools, turns that default off."""
    if config.default_system_prompt:
        if not any(turn["role"] in ("system", "developer") for turn in turns):
            turns = [{"role": "system", "content": config.default_system_prompt}, *turns]
        turns = [turn for turn in turns if turn["role"] != "system" or turn["content"]]
    return turns, (config.default_tools if tools is None else tools) or None


def as_request(given: Any) -> dict[str, Any]:
    """A bare clip stands for a request with only that."""
    request = given if isinstance(given, dict) and not given.keys() & {"array", "bytes", "path"} else {"audio": given}
    if unknown := request.keys() - set(_KEYS):
        raise InputError(f"Unknown input key '{min(unknown)}'. The keys are: {', '.join(_KEYS)}.")
    return request


def clips_of(request: dict[str, Any]) -> list[Any]:
    audio = request.get("audios", request.get("audio"))
    if audio is None:
        turns = read_list(request.get("turns") or [], "turns")
        contents = (turn.get("content") for turn in turns if isinstance(turn, dict))
        parts = (part for content in contents if isinstance(content, list) for part in content)
        return [clip for part in parts if is_audio_part(part) and (clip := carried_audio(part))]
    several = isinstance(audio, list | tuple) and not (audio and isinstance(audio[0], int | float))
    return list(audio) if several else [audio]


def conversation_of(request: dict[str, Any], config: UltravoxConfig) -> tuple[list[Message], list[Tool] | None]:
    turns, prompt, clips = read_messages(request.get("turns") or []), request.get("prompt"), len(clips_of(request))
    if prompt is None and clips > count_placeholders(turns):
        prompt = default_prompt(config, clips - count_placeholders(turns))
    if prompt is not None:
        turns.append(read_message({"role": "user", "content": prompt}))
    if not turns:
        raise InputError("Give audio, a prompt or turns.")
    check_placeholders(count_placeholders(turns), clips)
    return with_defaults(config, turns, None if request.get("tools") is None else read_tools(request["tools"]))
