"""Takes the clips out of a request's messages. Audio comes only as bytes: no URL is fetched, and no path opened."""

import base64
from dataclasses import dataclass
from typing import Any

import numpy as np

from ultravox.data.clips import refuse_truncated
from ultravox.model.audio.waveforms import SAMPLE_RATE, read_audio
from ultravox.model.chat.messages import AUDIO_PLACEHOLDER, Message, check_placeholders, read_message
from ultravox.model.input_errors import InputError
from ultravox.model.network.config import UltravoxConfig
from ultravox.model.request import default_prompt
from ultravox.serving.refusals import Refusal

MAX_CLIPS = 128
# Float samples may be far out of range, and the encoder would overflow on them.
_LOUDEST = 2.0**16
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_FIELDS = ("content", "name", "tool_calls", "tool_call_id", "reasoning_content")
_AUDIO_FIELDS = {"input_audio": "data", "audio_url": "url"}


@dataclass(frozen=True)
class Upload:
    """An audio file, and the field of the request that holds it."""

    param: str
    file: bytes


def _upload(part: dict[str, Any], param: str) -> Upload:
    kind, field = part["type"], _AUDIO_FIELDS[part["type"]]
    text = part[kind].get(field) if isinstance(part.get(kind), dict) else None
    if not isinstance(text, str):
        raise Refusal(f"{param} must be {{type: {kind}, {kind}: {{{field}: ...}}}}.", param=param)
    head, _, rest = text.partition(",")
    is_data_url = head[:5].lower() == "data:" and head.lower().endswith(";base64")
    try:
        if not is_data_url and kind == "audio_url":
            raise ValueError(kind)
        return Upload(param, base64.b64decode("".join((rest if is_data_url else text).split()), validate=True))
    except ValueError as error:
        form = "base64" if kind == "input_audio" else "a URL of the form data:audio/wav;base64,..."
        message = f"{param}: Send the audio file's bytes as {form}. The server fetches no URL and opens no path."
        raise Refusal(message, "invalid_audio", param) from error


def _user_content(parts: list[Any], param: str, config: UltravoxConfig) -> tuple[str, list[Upload]]:
    """Each clip goes where its part stands, unless the text places the clips. Clips alone get the model's prompt."""
    uploads, pieces, words = [], [], ""
    for number, part in enumerate(parts):
        kind = part.get("type") if isinstance(part, dict) else None
        if kind in tuple(_AUDIO_FIELDS):
            uploads.append(_upload(part, f"{param}.{number}"))
            pieces.append(AUDIO_PLACEHOLDER)
        elif kind == "text" and isinstance(part.get("text"), str):
            pieces.append(part["text"])
            words += part["text"]
        else:
            message = f"{param}.{number} must be a part of type text, input_audio or audio_url."
            raise Refusal(message, param=f"{param}.{number}")
    if uploads and not words.strip():
        return default_prompt(config, len(uploads)), uploads
    return words if AUDIO_PLACEHOLDER in words else "".join(pieces), uploads


def split_messages(messages: list[dict[str, Any]], config: UltravoxConfig) -> tuple[list[Message], list[Upload]]:
    turns: list[Message] = []
    uploads: list[Upload] = []
    for number, given in enumerate(messages):
        param, own = f"messages.{number}", list[Upload]()
        if not (role := _ROLES.get(str(given.get("role")).strip().lower())):
            raise Refusal(f"{param}.role must be one of: {', '.join(_ROLES)}.", param=f"{param}.role")
        message = {"role": role} | {name: given[name] for name in _FIELDS if name in given}
        if isinstance(parts := message.get("content"), list):
            message["content"], own = _user_content(parts, f"{param}.content", config)
        if own and role != "user":
            raise Refusal(f"{param}: Only a user's message may hold audio.", param=param)
        try:
            turns.append(read_message(message))
            check_placeholders(turns[-1]["content"].count(AUDIO_PLACEHOLDER), len(own))
        except InputError as error:
            raise Refusal(f"{param}: {error}", param=param) from error
        if len(uploads := uploads + own) > MAX_CLIPS:
            raise Refusal(f"A request may hold {MAX_CLIPS} clips.", "audio_too_long", "messages")
    return turns, uploads


def decode(uploads: list[Upload], max_seconds: float) -> list[np.ndarray]:
    """`max_seconds` is for all together."""
    waveforms, left = [], max_seconds
    for upload in uploads:
        try:
            refuse_truncated(upload.file)
            waveforms.append(read_audio(upload.file, max_seconds=max(left, 0)))
            if np.abs(waveforms[-1]).max(initial=0) > _LOUDEST:
                raise InputError("The audio's samples are far outside -1 to 1.")
        except InputError as error:
            if "too long" not in str(error):
                raise Refusal(f"{upload.param}: {error}", "invalid_audio", upload.param) from error
            message = f"The request has more than {max_seconds:g} s of audio, the server's max_audio_duration_secs."
            raise Refusal(message, "audio_too_long", upload.param) from error
        left -= len(waveforms[-1]) / SAMPLE_RATE
    return waveforms
