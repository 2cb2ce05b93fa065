"""Turns a row's columns into a conversation with its clips."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ultravox.data.clips import Clip
from ultravox.data.records import AUDIO_COLUMNS, TEXT_COLUMNS, Record, column_name
from ultravox.data.settings import SetEntry
from ultravox.data.templates import render_template
from ultravox.model.hints import read_hot_words
from ultravox.model.input_errors import InputError
from ultravox.model.messages import (
    AUDIO_PLACEHOLDER,
    DEFAULT_PROMPT,
    Message,
    as_literal,
    check_placeholders,
    count_placeholders,
    is_learnt,
    read_list,
    read_message,
    read_tools,
)


@dataclass(frozen=True)
class Conversation:
    """`turns` is all that comes before `reply`. Rows without labels have no reply or no transcripts.

    Without `has_prompt`, the row gave only its audio, and its turn asks for a transcript.
    """

    turns: list[Message]
    reply: Message | None
    tools: list[Any] | None
    clips: list[Clip]
    transcripts: list[str] | None
    has_prompt: bool = True
    hot_words: list[str] | None = None

    @property
    def messages(self) -> list[Message]:
        return self.turns if self.reply is None else [*self.turns, self.reply]

    def up_to(self, index: int) -> "Conversation":
        """The conversation whose reply is `messages[index]`."""
        turns = self.messages[:index]
        heard = count_placeholders(turns)
        transcripts = self.transcripts[:heard] if self.transcripts and heard else None
        return replace(self, turns=turns, reply=self.messages[index], clips=self.clips[:heard], transcripts=transcripts)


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


def _items(value: Any, column: str, several: bool) -> list[Any]:
    return read_list(value, column) if several or isinstance(value, list) else [value]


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


def _message(given: Any) -> Message:
    message = read_message(given)
    # Only the user speaks.
    return message if message["role"] == "user" else message | {"content": as_literal(message["content"])}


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
        turns = [_message(message) for message in read_list(columns["messages"], "messages")]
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


def _reply(record: Record, columns: dict[str, Any], entry: SetEntry, transcripts: list[str] | None) -> Message | None:
    """Only `response` can ask for an empty reply. An empty transcript or template is a missing label."""
    if entry.assistant_template is not None:
        text = render_template(entry, "assistant_template", record.values).strip()
    elif columns.get("response") not in (None, []):
        return {"role": "assistant", "content": as_literal(_text(columns["response"], "response"))}
    else:
        text = " ".join(transcripts or [])
    return {"role": "assistant", "content": text} if text else None


def read_whole_conversation(record: Record, entry: SetEntry) -> Conversation:
    """Every turn of a row. Raises InputError with the reason if the row cannot be used."""
    if record.problem:
        raise InputError(record.problem)
    columns = {column_name(name): value for name, value in record.values.items()}
    clips = read_clips(record, entry.audio_field)
    transcripts = _transcripts(record, columns, entry, len(clips))
    turns = _turns(record, columns, entry, len(clips))
    reply = turns.pop() if turns and turns[-1]["role"] == "assistant" else None
    if not turns:
        raise InputError("'messages' has no turn before the reply.")
    if reply is None or entry.assistant_template is not None:
        # What follows a tool's result is an answer, never the transcript.
        reply = _reply(record, columns, entry, None if turns[-1]["role"] == "tool" else transcripts)
    check_placeholders(count_placeholders(turns), len(clips))
    tools = None if columns.get("tools") in (None, "") else read_tools(columns["tools"])
    has_prompt = entry.user_template is not None or _first(columns, ("messages", "prompt")) is not None
    return Conversation(turns, reply, tools, clips, transcripts, has_prompt, read_hot_words(columns.get("hot_words")))


def read_conversation(record: Record, entry: SetEntry) -> Conversation:
    """A row up to the last turn that is to be learnt or scored."""
    conversation = read_whole_conversation(record, entry)
    turns, reply = conversation.turns, conversation.reply
    if (reply and is_learnt(reply)) or (reply is None and turns[-1]["role"] != "tool"):
        return conversation
    learnt = [index for index, turn in enumerate(turns) if index and is_learnt(turn)]
    return conversation.up_to(learnt[-1]) if learnt else replace(conversation, reply=None)
