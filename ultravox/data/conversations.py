"""Turns a row's columns into a conversation with its clips."""

from dataclasses import dataclass, replace
from typing import Any

from ultravox.data.clips import Clip
from ultravox.data.layouts.clip_columns import read_clips
from ultravox.data.layouts.columns import Columns, standard_columns
from ultravox.data.layouts.foreign_turns import MARKER, MarkerWithoutClip
from ultravox.data.layouts.templates import render_template
from ultravox.data.settings import SetEntry
from ultravox.data.sources.records import Record, column_name, is_true
from ultravox.model.chat.messages import (
    AUDIO_PLACEHOLDER,
    DEFAULT_PROMPT,
    Message,
    as_literal,
    check_placeholders,
    count_placeholders,
    is_learnt,
    map_text,
    read_list,
    read_message,
    read_tools,
)
from ultravox.model.input_errors import InputError
from ultravox.model.listening.notes import read_hot_words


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
    # The reply stopped at a limit, so where it stops is no end of turn.
    reply_was_cut: bool = False

    @property
    def messages(self) -> list[Message]:
        return self.turns if self.reply is None else [*self.turns, self.reply]

    def up_to(self, index: int) -> "Conversation":
        """The conversation whose reply is `messages[index]`."""
        turns = self.messages[:index]
        heard = count_placeholders(turns)
        transcripts = self.transcripts[:heard] if self.transcripts and heard else None
        part = replace(self, turns=turns, reply=self.messages[index], clips=self.clips[:heard], transcripts=transcripts)
        return replace(part, reply_was_cut=self.reply_was_cut and index == len(self.turns))


def _text(value: Any, column: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float) or value != value:
        raise InputError(f"'{column}' must be text, not {value!r:.60}.")
    # Spreadsheets and web pages leave no-break spaces, which tokenize as other words.
    return str(value).replace("\xa0", " ").strip()


def _message(given: Any) -> Message:
    message = read_message(given)
    # Only the user speaks.
    return message if message["role"] == "user" else message | {"content": as_literal(message["content"])}


def _transcripts(record: Record, columns: dict[str, Any], entry: SetEntry, clips: int) -> list[str] | None:
    """An empty transcript says that nothing is said. One of only spaces, or an empty template, is a missing label."""
    given = columns.get("text")
    if entry.transcript_template is not None:
        given = render_template(entry, "transcript_template", record.values) or None
    if given is None or clips == 0:
        return None
    several = isinstance(given, list) or (clips > 1 and isinstance(given, str) and given.startswith("["))
    written = read_list(given, "text") if several else [given] * (clips if given == "" else 1)
    transcripts = [as_literal(_text(text, "text")) for text in written]
    if len(transcripts) != clips:
        raise InputError(
            f"The row has {len(transcripts)} transcript(s) for {clips} clip(s). Give a list, one for each."
        )
    return transcripts if all(text or raw == "" for text, raw in zip(transcripts, written, strict=True)) else None


def _turns(record: Record, columns: dict[str, Any], entry: SetEntry, clips: int) -> list[Message]:
    if entry.user_template is not None:
        turns = [{"role": "user", "content": render_template(entry, "user_template", record.values)}]
    elif "messages" in columns:
        turns = [_message(message) for message in columns["messages"]]
    elif "prompt" in columns and (prompt := _text(columns["prompt"], "prompt")):
        turns = [{"role": "user", "content": prompt}]
    elif clips:
        turns = [{"role": "user", "content": DEFAULT_PROMPT + f" {AUDIO_PLACEHOLDER}" * (clips - 1)}]
    else:
        names = ", ".join(map(column_name, record.values))
        raise InputError(f"The row has no 'audio', 'prompt' or 'messages'. Its columns are: {names}.")
    others = [turn for turn in turns if turn["role"] != "system"]
    if entry.system_prompt_template == "":  # as ignore_system_prompt sets it
        return others
    if entry.system_prompt_template is not None:
        return [{"role": "system", "content": render_template(entry, "system_prompt_template", record.values)}, *others]
    if "system" in columns and others == turns and (system := _text(columns["system"], "system")):
        return [{"role": "system", "content": as_literal(system)}, *turns]
    return turns


def _reply(record: Record, columns: dict[str, Any], entry: SetEntry, transcripts: list[str] | None) -> Message | None:
    """An empty `response` or transcript asks for an empty reply. An empty template is a missing label."""
    if entry.assistant_template is not None:
        text = render_template(entry, "assistant_template", record.values).strip() or None
    elif "response" in columns:
        text = as_literal(_text(columns["response"], "response"))
    else:
        text = None if transcripts is None else " ".join(filter(None, transcripts))
    return None if text is None else {"role": "assistant", "content": text}


def columns_of(record: Record, entry: SetEntry) -> Columns:
    return standard_columns(record, entry.audio_field, with_turns=entry.user_template is None)


def read_whole_conversation(record: Record, entry: SetEntry) -> Conversation:
    """Every turn of a row. Raises InputError with the reason if the row cannot be used."""
    mapped = columns_of(record, entry)
    columns, clips = mapped.values, read_clips(mapped, record.folder)
    transcripts = _transcripts(record, columns, entry, len(clips))
    turns = _turns(record, columns, entry, len(clips))
    reply = turns.pop() if turns and turns[-1]["role"] == "assistant" else None
    if not turns:
        raise InputError("'messages' has no turn before the reply.")
    if reply is None or entry.assistant_template is not None:
        # What follows a tool's result is an answer, never the transcript.
        reply = _reply(record, columns, entry, None if turns[-1]["role"] == "tool" else transcripts)
    if not (clips or entry.text_only) and any(turn["role"] == "user" and MARKER in turn["content"] for turn in turns):
        raise MarkerWithoutClip(f"The row marks a clip with {MARKER}, and has none. Give its path in 'audios'.")
    check_placeholders(count_placeholders(turns), len(clips))
    tools = read_tools(columns["tools"]) if "tools" in columns else None
    has_prompt = entry.user_template is not None or "messages" in columns or "prompt" in columns
    hot_words = read_hot_words(columns.get("hot_words"))
    try:  # JSON can spell one, and no tokenizer takes it
        map_text(lambda text: text.encode().decode(), [turns, reply, tools, transcripts, hot_words])
    except UnicodeEncodeError as error:
        raise InputError(f"The row holds half of a Unicode character, in {error.object!a:.60}.") from error
    was_cut = is_true(columns.get("response_was_cut")) and reply is not None and [reply["content"]] != transcripts
    return Conversation(turns, reply, tools, clips, transcripts, has_prompt, hot_words, was_cut)


def read_conversation(record: Record, entry: SetEntry) -> Conversation:
    """A row up to the last turn that is to be learnt or scored."""
    conversation = read_whole_conversation(record, entry)
    turns, reply = conversation.turns, conversation.reply
    if (reply and is_learnt(reply)) or (reply is None and turns[-1]["role"] != "tool"):
        return conversation
    learnt = [index for index, turn in enumerate(turns) if index and is_learnt(turn)]
    return conversation.up_to(learnt[-1]) if learnt else replace(conversation, reply=None)
