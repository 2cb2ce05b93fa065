"""Lists the values that tools take, as a context from which Whisper learns to expect and to spell them."""

from collections.abc import Iterator
from typing import Any

from ultravox.model.chat.messages import Tool


def _enum_texts(schema: Any) -> Iterator[str]:
    if isinstance(schema, dict):
        values = schema.get("enum")
        yield from (value for value in values if isinstance(value, str)) if isinstance(values, list) else []
    for part in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else []:
        yield from _enum_texts(part)


def tool_terms(tools: list[Tool], most: int) -> list[str]:
    """Up to `most` of the values, in which each word of them all occurs. Those that add most for their size lead."""
    values = [value.replace("_", " ").split() for value in dict.fromkeys(_enum_texts(tools))]
    unseen, chosen = {word for value in values for word in value}, list[str]()
    while unseen and len(chosen) < most:
        best = max(values, key=lambda value: len(unseen.intersection(value)) / (len(value) + 1))
        chosen.append(" ".join(best))
        unseen.difference_update(best)
    return chosen
