"""Takes the clips out of a request's messages. Audio comes only as bytes: no URL is fetched, and no path opened."""

import base64
import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ultravox.model.audio.waveforms import BLOCK_SECONDS, SAMPLE_RATE, stream_audio
from ultravox.model.chat.messages import AUDIO_PLACEHOLDER, Message, check_placeholders, read_message
from ultravox.model.input_errors import InputError
from ultravox.model.limits import Audio
from ultravox.model.network.config import UltravoxConfig
from ultravox.model.request import default_prompt
from ultravox.serving.refusals import Refusal
from ultravox.serving.request_forms import Part, Turn

MAX_CLIPS = 128
_ROLES = ("system", "developer", "user", "assistant", "tool")


@dataclass(frozen=True)
class Upload:
    """An audio file, and the field of the request that holds it."""

    param: str
    file: bytes


def _upload(part: Part, param: str) -> Upload:
    text = part.input_audio.data if part.input_audio else part.audio_url.url if part.audio_url else ""
    head, _, rest = text.partition(",")
    is_data_url = head[:5].lower() == "data:" and head.lower().endswith(";base64")
    try:
        if not is_data_url and part.audio_url:
            raise ValueError(part.type)
        return Upload(param, base64.b64decode("".join((rest if is_data_url else text).split()), validate=True))
    except ValueError as error:
        form = "base64" if part.input_audio else "a URL of the form data:audio/wav;base64,..."
        message = f"{param}: Send the audio file's bytes as {form}. The server fetches no URL and opens no path."
        raise Refusal(message, "invalid_audio", param) from error


def _content(parts: list[Part], param: str, config: UltravoxConfig) -> tuple[str, list[Upload]]:
    """Each clip goes where its part stands, unless the text places the clips. Clips alone get the model's prompt."""
    texts = [part.refusal if part.text is None else part.text for part in parts]
    uploads = [_upload(part, f"{param}.{number}") for number, part in enumerate(parts) if texts[number] is None]
    if uploads and not (words := "".join(filter(None, texts))).strip():
        return default_prompt(config, len(uploads)), uploads
    is_placed = uploads and AUDIO_PLACEHOLDER in words
    return words if is_placed else "".join(AUDIO_PLACEHOLDER if text is None else text for text in texts), uploads


def split_messages(messages: list[Turn], config: UltravoxConfig) -> tuple[list[Message], list[Upload]]:
    turns: list[Message] = []
    uploads: list[Upload] = []
    for number, given in enumerate(messages):
        param = f"messages.{number}"
        if (role := given.role.strip().lower()) not in _ROLES:
            raise Refusal(f"{param}.role must be one of: {', '.join(_ROLES)}.", param=f"{param}.role")
        content, own = _content(given.content, f"{param}.content", config)
        if own and role != "user":
            raise Refusal(f"{param}: Only a user's message may hold audio.", param=param)
        try:
            others = given.model_dump(exclude={"content", "refusal"}, exclude_none=True)
            turns.append(read_message(others | {"content": content + given.refusal}))
            check_placeholders(turns[-1]["content"].count(AUDIO_PLACEHOLDER), len(own))
        except InputError as error:
            raise Refusal(f"{param}: {error}", param=param) from error
        if len(uploads := uploads + own) > MAX_CLIPS:
            raise Refusal(f"A request may hold {MAX_CLIPS} clips.", "audio_too_long", "messages")
    return turns, uploads


def as_audio(uploads: list[Upload], max_seconds: float) -> list[Audio]:
    """Each is decoded only as it is needed. `max_seconds` is for all together."""
    left = max_seconds

    def blocks(upload: Upload) -> Iterator[np.ndarray]:
        nonlocal left
        try:
            for block in stream_audio(upload.file, max_seconds=max(left, 0), piece_seconds=BLOCK_SECONDS):
                left -= len(block) / SAMPLE_RATE
                yield block
        except InputError as error:
            if "too long" not in str(error):
                raise Refusal(f"{upload.param}: {error}", "invalid_audio", upload.param) from error
            message = f"The request has more than {max_seconds:g} s of audio, the server's max_audio_duration_secs."
            raise Refusal(message, "audio_too_long", upload.param) from error

    return [functools.partial(blocks, upload) for upload in uploads]
