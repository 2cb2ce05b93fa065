"""Arranges a conversation's turns so that a chat template loses none of them, and mixes up none."""

from typing import Any

from ultravox.model.chat.messages import Message


def with_call_ids(messages: list[Message], keep_given: bool) -> list[Message]:
    """Gives each call an id, and each result that of its call. Mistral takes only nine letters and digits.

    Most templates write no ids, so results are also put in the order of their calls.
    """
    numbered: list[Message] = []
    unanswered: list[tuple[int, Any, str]] = []  # each call's number, its given id, and its new one
    answered: list[int] = []  # the numbers of the results that `numbered` ends in
    count = 0
    for message in messages:
        if message["role"] == "tool" and unanswered:
            call = next((call for call in unanswered if call[1] == message.get("tool_call_id")), unanswered[0])
            unanswered.remove(call)
            later = sum(number > call[0] for number in answered)
            numbered.insert(len(numbered) - later, message | {"tool_call_id": call[2]})
            answered.append(call[0])
            continue
        if message.get("tool_calls"):
            calls, unanswered = [], []
            for given in message["tool_calls"]:
                count += 1
                calls.append(given | {"id": (keep_given and given.get("id")) or f"call{count:05d}"})
                unanswered.append((count, given.get("id"), calls[-1]["id"]))
            message = message | {"tool_calls": calls}
        numbered.append(message)
        answered = []
    return numbered


def with_one_system_turn(messages: list[Message]) -> list[Message]:
    """All system messages joined, as the first turn."""
    texts = [message["content"] for message in messages if message["role"] == "system"]
    others = [message for message in messages if message["role"] != "system"]
    return [{"role": "system", "content": "\n\n".join(texts)}, *others] if texts else others
