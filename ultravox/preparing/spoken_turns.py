"""Rewrites a typed conversation for the clip that voices its sentence."""

import re
from typing import Any

from ultravox.model.chat.messages import AUDIO_PLACEHOLDER, Message, as_literal, read_list, read_message
from ultravox.model.input_errors import InputError
from ultravox.preparing.jobs import Values


def _user_texts(messages: list[Message]) -> dict[int, str]:
    """Each user turn's content by its place, with a placeholder for each clip."""
    return {place: turn["content"] for place, turn in enumerate(map(read_message, messages)) if turn["role"] == "user"}


def spoken_messages(given: Any, text: str) -> list[Message]:
    """The clip takes the sentence's place in the last user turn that has it, unless a turn already marks a clip."""
    users = _user_texts(messages := read_list(given, "messages"))
    if any(AUDIO_PLACEHOLDER in typed for typed in users.values()):
        return messages
    words = r"\s+".join(map(re.escape, as_literal(text).split()))
    for place, typed in reversed(users.items()):
        if found := list(re.finditer(rf"(?<!\w){words}(?!\w)", typed, re.IGNORECASE)):
            heard = typed[: found[-1].start()] + AUDIO_PLACEHOLDER + typed[found[-1].end() :]
            return [*messages[:place], messages[place] | {"content": heard}, *messages[place + 1 :]]
    raise InputError(f"No user turn of 'messages' holds the row's 'text', or {AUDIO_PLACEHOLDER} to mark its place.")


def unanswered(values: Values) -> Values:
    """The row's conversation up to its clip, and then an empty reply."""
    kept = {name: values[name] for name in ("system", "prompt", "tools") if name in values}
    if not (messages := values.get("messages")):
        return kept | {"response": ""}
    heard = max(place for place, typed in _user_texts(messages).items() if AUDIO_PLACEHOLDER in typed)
    return {"messages": [*messages[: heard + 1], {"role": "assistant", "content": ""}]} | kept
