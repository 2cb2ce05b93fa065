"""Turns a row's columns into a conversation with its clips."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ultravox.data.clips import Clip
from ultravox.data.records import AUDIO_COLUMNS, TEXT_COLUMNS, Record, column_name
from ultravox.data.settings import SetEntry
from ultravox.data.templates import render_template
from ultravox.model.chat_text import AUDIO_PLACEHOLDER, DEFAULT_PROMPT, Message, as_literal, check_placeholders
from ultravox.model.input_errors import InputError


@dataclass(frozen=True)
class Conversation:
    """`turns` is all that comes before `reply`. Rows without labels have no reply or no transcripts."""

    turns: list[Message]
    reply: Message | None
    tools: list[Any] | None
    clips: list[Clip]
    transcripts: list[str] | None


def _present(value: Any) -> bool:
    return value is not None and not (isinstance(value, str | list) and len(value) == 0)


def _first(columns: dict[str, Any], names: tuple[str, ...]) -> Any:
    return next((columns[name] for name in names if _present(columns.get(name))), None)


def _text(value: Any, column: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float) or value != value:
        raise InputError(f"'{column}' must be text, not {value!r:.60}.")
    try:
        # Spreadsheets and web pages leave no-break spaces, which tokenize as other words.
        return str(value).replace("\xa0", " ").strip().encode().decode()
    except UnicodeEncodeError as error:
        raise InputError(f"'{column}' holds half of a Unicode character.") from error


def _number(columns: dict[str, Any], *names: str) -> float | None:
    value = _first(columns, names)
    if value is None or not str(value).strip():
        return None
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not 0 <= number < math.inf:
        raise InputError(f"'{names[0]}' must be a number from 0 up, such as 1.5, not {value!r}.")
    return number


def _structure(value: Any, column: str) -> list[Any]:
    """A list, which a spreadsheet's cell holds as JSON."""
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise InputError(f"'{column}' is not valid JSON: {error}.") from error
    if not isinstance(value, list):
        raise InputError(f"'{column}' must be a list.")
    return value


def _items(value: Any, column: str, several: bool) -> list[Any]:
    return _structure(value, column) if several or isinstance(value, list) else [value]


def _locate(value: Any, folder: Path | None) -> str | bytes:
    if isinstance(value, dict):
        value = value["bytes"] if value.get("bytes") is not None else value.get("path")
    if isinstance(value, bytes):
        return value
    if not isinstance(value, str) or "\0" in value:
        raise InputError(f"'audio' must be a path or {{bytes, path}}, not {value!r:.60}.")
    written, folder = value.strip(), folder or Path()
    # A manifest made on Windows, and Common Voice, which keeps its audio in clips/.
    candidates = [folder / Path(written).expanduser(), folder / written.replace("\\", "/"), folder / "clips" / written]
    try:
        return str(next((path for path in candidates if path.is_file()), candidates[0]))
    except OSError as error:
        raise InputError(f"The audio path {written:.80} cannot be read: {error.strerror}.") from error


def read_clips(record: Record, audio_field: str | None = None) -> list[Clip]:
    columns = {column_name(name): value for name, value in record.values.items()}
    audio = _first(columns, (column_name(audio_field),) if audio_field else AUDIO_COLUMNS)
    if audio is None:
        return []
    files = _items(audio, "audio", several=isinstance(audio, str) and audio.startswith('["'))
    start, end = _number(columns, "start", "offset"), _number(columns, "end")
    if end is None and (start is not None or "audio_filepath" in columns) and (length := _number(columns, "duration")):
        end = (start or 0.0) + length
    if end is not None and end <= (start or 0.0):
        raise InputError(f"The segment from {start or 0:g} to {end:g} s is empty.")
    channel = _number(columns, "channel")
    if channel is not None and not channel.is_integer():
        raise InputError(f"'channel' must be a whole number, not {channel:g}.")
    if len(files) > 1 and (start or end):
        raise InputError("'start' and 'end' apply to a row with one clip.")
    picked = None if channel is None else int(channel)
    return [Clip(_locate(file, record.folder), start or 0.0, end, picked) for file in files]


def _content(content: Any) -> str:
    """OpenAI's content, which may be a list of parts. An audio part stands for the row's next clip."""
    if not isinstance(content, list):
        return "" if content is None else content if isinstance(content, str) else _text(content, "content")
    parts = []
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind not in ("text", "audio", "input_audio"):
            raise InputError(f"A part of a message must be text or audio, not {part!r:.60}.")
        parts.append(str(part.get("text")) if kind == "text" else AUDIO_PLACEHOLDER)
    return "".join(parts)


def _tool_call(call: Any) -> dict[str, Any]:
    """OpenAI stores the arguments as JSON text, and chat templates want them as values."""
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict) or not function.get("name"):
        raise InputError("A tool call must be {type: function, function: {name, arguments}}.")
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except ValueError as error:
        raise InputError(f"The arguments of the call to {function['name']} are not valid JSON.") from error
    return {**call, "function": {**function, "arguments": arguments}}


def _message(given: Any) -> Message:
    if not isinstance(given, dict) or not isinstance(given.get("role"), str):
        raise InputError("Each of 'messages' must be {role, content}.")
    # Parquet gives every message every field, as null.
    message = {name: value for name, value in given.items() if _present(value)}
    message["role"], content = given["role"].strip().lower(), _content(given.get("content"))
    message["content"] = content if message["role"] == "user" else as_literal(content)
    if "tool_calls" in message:
        message["tool_calls"] = [_tool_call(call) for call in _structure(message["tool_calls"], "tool_calls")]
    return message


def _transcripts(record: Record, columns: dict[str, Any], entry: SetEntry, clips: int) -> list[str] | None:
    given = _first(columns, TEXT_COLUMNS)
    if entry.transcript_template is not None:
        given = render_template(entry, "transcript_template", record.values)
    if given is None or clips == 0:
        return None
    several = clips > 1 and isinstance(given, str) and given.startswith("[")
    transcripts = [as_literal(_text(text, "text")) for text in _items(given, "text", several)]
    if len(transcripts) != clips:
        raise InputError(
            f"The row has {len(transcripts)} transcript(s) for {clips} clip(s). Give a list, one for each."
        )
    return transcripts if all(transcripts) else None


def _turns(record: Record, columns: dict[str, Any], entry: SetEntry, clips: int) -> list[Message]:
    if entry.user_template is not None:
        turns = [{"role": "user", "content": render_template(entry, "user_template", record.values)}]
    elif _present(columns.get("messages")):
        turns = [_message(message) for message in _structure(columns["messages"], "messages")]
    elif _present(columns.get("prompt")) and (prompt := _text(columns["prompt"], "prompt")):
        turns = [{"role": "user", "content": prompt}]
    elif clips:
        turns = [{"role": "user", "content": DEFAULT_PROMPT + f" {AUDIO_PLACEHOLDER}" * (clips - 1)}]
    else:
        raise InputError(f"The row has no 'audio', 'prompt' or 'messages'. Its columns are: {', '.join(columns)}.")
    if entry.system_prompt_template is not None:
        system = render_template(entry, "system_prompt_template", record.values)
        turns = [{"role": "system", "content": system}, *(turn for turn in turns if turn["role"] != "system")]
    return turns


def read_conversation(record: Record, entry: SetEntry) -> Conversation:
    """Raises InputError with the reason if the row cannot be used."""
    if record.problem:
        raise InputError(record.problem)
    columns = {column_name(name): value for name, value in record.values.items()}
    clips = read_clips(record, entry.audio_field)
    transcripts = _transcripts(record, columns, entry, len(clips))
    turns = _turns(record, columns, entry, len(clips))
    reply = turns.pop() if turns and turns[-1]["role"] == "assistant" else None
    if not turns:
        raise InputError("'messages' has no turn before the reply.")
    if entry.assistant_template is not None:
        reply = {"role": "assistant", "content": render_template(entry, "assistant_template", record.values).strip()}
    elif reply is None:
        response = _first(columns, ("response",))
        text = " ".join(transcripts or []) if response is None else as_literal(_text(response, "response"))
        reply = {"role": "assistant", "content": text}
    check_placeholders(sum(turn["content"].count(AUDIO_PLACEHOLDER) for turn in turns), len(clips))
    tools = _structure(columns["tools"], "tools") if _present(columns.get("tools")) else None
    answered = reply["content"].strip() or reply.get("tool_calls")
    return Conversation(turns, reply if answered else None, tools, clips, transcripts)
