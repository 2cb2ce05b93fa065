"""Rewrites a typed conversation for the clip that voices its sentence."""

import json
import re
from typing import Any

from ultravox.model.chat.chat_text import AUDIO_PLACEHOLDER, Message, as_literal
from ultravox.model.chat.messages import is_audio_part
from ultravox.model.input_errors import InputError
from ultravox.preparing.jobs import Values


def _marks_clip(turn: Message) -> bool:
    parts = content if isinstance(content := turn.get("content"), list) else []
    has_part = any(map(is_audio_part, parts))
    return has_part or AUDIO_PLACEHOLDER in str(content)


def _with_clip(turn: Message, text: str) -> Message:
    """The user's turn, with the clip where the sentence stood."""
    content = turn.get("content")
    parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
    words = r"\s+".join(map(re.escape, text.split()))
    sentence = re.compile(rf"(?<!\w){words}(?!\w)", re.IGNORECASE)
    for place, part in reversed(list(enumerate(parts))):
        if isinstance(part, dict) and (found := list(sentence.finditer(written := str(part.get("text") or "")))):
            heard = written[: found[-1].start()] + AUDIO_PLACEHOLDER + written[found[-1].end() :]
            changed = [*parts[:place], part | {"text": heard}, *parts[place + 1 :]]
            return turn | {"content": changed if isinstance(content, list) else heard}
    return turn


def spoken_messages(given: Any, text: str) -> list[Message]:
    """Messages that already mark a clip's place stay as they are."""
    try:
        messages = json.loads(given) if isinstance(given, str) else given
        users = [place for place, turn in enumerate(messages) if turn["role"].strip().lower() == "user"]
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError("'messages' must be a list of {role, content}.") from error
    if any(_marks_clip(messages[place]) for place in users):
        return messages
    for place in reversed(users):
        if (turn := _with_clip(messages[place], as_literal(text))) != messages[place]:
            return [*messages[:place], turn, *messages[place + 1 :]]
    raise InputError(f"No user turn of 'messages' holds the row's 'text', or {AUDIO_PLACEHOLDER} to mark its place.")


def unanswered(values: Values) -> Values:
    """The row's conversation up to its clip, and then an empty reply."""
    kept = {name: values[name] for name in ("system", "prompt", "tools") if name in values}
    if not (messages := values.get("messages")):
        return kept | {"response": ""}
    heard = max(place for place, turn in enumerate(messages) if _marks_clip(turn))
    return {"messages": [*messages[: heard + 1], {"role": "assistant", "content": ""}]} | kept
