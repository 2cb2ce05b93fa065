"""Draws sentences from Home Assistant's templates, each with the tool call that it means."""

import json
import logging
import random
from collections.abc import Iterator
from typing import Any

from ultravox.model.chat.chat_text import as_literal
from ultravox.model.input_errors import InputError
from ultravox.preparing.grammar import Draw, Intent, Schema, Slots, Template, enum_schemas
from ultravox.preparing.intent_files import read_intents
from ultravox.preparing.jobs import Values, new_manifest, write_jsonl
from ultravox.preparing.settings import ExpandSettings

log = logging.getLogger(__name__)

MAX_COUNT = 1_000_000
_TRIES = 200


def _one_schema(options: list[Schema]) -> Schema:
    """The narrowest plain schema for all the values that a slot takes in different templates."""
    listed = [value for option in options for value in option.get("enum", [])]
    ranges = [option for option in options if "minimum" in option]
    merged = []
    if ranges:
        numbers = [value for value in listed if type(value) in (int, float)]
        listed = [value for value in listed if type(value) not in (int, float)]
        whole = all(option["type"] == "integer" for option in ranges) and float not in map(type, numbers)
        ends = numbers + [option[end] for option in ranges for end in ("minimum", "maximum")]
        merged.append({"type": "integer" if whole else "number", "minimum": min(ends), "maximum": max(ends)})
    if {"type": "string"} in options:
        listed = [value for value in listed if not isinstance(value, str)]
        merged.append({"type": "string"})
    merged += enum_schemas(listed)
    return merged[0] if len(merged) == 1 else {"anyOf": merged}


def tool_of(intent: Intent) -> Values:
    slots = Slots.of([template.slots for template in intent.templates], all_spoken=False)
    parameters = {
        "type": "object",
        "properties": {name: _one_schema(options) for name, options in slots.schemas.items()},
        "required": [name for name in slots.schemas if name in slots.always],
        "additionalProperties": False,
    }
    described = {"description": intent.description} if intent.description else {}
    return {"type": "function", "function": {"name": intent.name, **described, "parameters": parameters}}


def draw_sentence(template: Template, rng: random.Random, optional_share: float) -> tuple[str, dict[str, Any]]:
    """A template may offer one slot in two places, as in "[{area}] lights [in {area}]". A sentence uses one."""
    for _ in range(_TRIES):
        draw = Draw(rng, optional_share)
        text, arguments = template.draw(draw), dict(draw.arguments)
        if text and len(arguments) == len(draw.arguments):
            return text, arguments | {name: value for name, value in template.fixed.items() if name not in arguments}
    raise InputError(
        f"{template.place} keeps coming out empty, or filling a slot twice. To use one list for two arguments, name "
        "them, as in {city:origin} and {city:destination}."
    )


def _rows(intents: list[Intent], settings: ExpandSettings) -> Iterator[Values]:
    rng, tools = random.Random(settings.seed), [tool_of(intent) for intent in intents]
    meanings: dict[str, tuple[str, dict[str, Any]]] = {}
    ambiguous: dict[str, str] = {}
    for index in range(settings.count):
        if index % len(intents) == 0:
            # A new order each round, or `speak`, whose voices take turns too, would give each intent one voice.
            turns = rng.sample(intents, len(intents))
        intent = turns[index % len(intents)]
        text, arguments = draw_sentence(rng.choice(intent.templates), rng, settings.optional_share)
        if (first := meanings.setdefault(text.casefold(), (intent.name, arguments))) != (intent.name, arguments):
            ambiguous[text] = f"'{text}' is both {first[0]} {first[1]} and {intent.name} {arguments}"
        function = {"name": intent.name, "arguments": json.dumps(arguments, ensure_ascii=False)}
        reply = {"role": "assistant", "tool_calls": [{"type": "function", "function": function}]}
        messages = [{"role": "user", "content": as_literal(text)}, reply]
        yield {"text": text, "intent": intent.name, "messages": messages, "tools": tools}
    if ambiguous:
        log.warning("%d sentence(s) mean two different calls: %s.", len(ambiguous), next(iter(ambiguous.values())))
    log.info("Drew %d rows for %d tool(s), with %d different sentences.", settings.count, len(tools), len(meanings))


def run(settings: ExpandSettings) -> None:
    if not (settings.input and settings.output):
        raise InputError("Give --input and --output.")
    if not 1 <= settings.count <= MAX_COUNT:
        raise InputError(f"--count must be from 1 to {MAX_COUNT}, not {settings.count}.")
    if not 0 <= settings.optional_share <= 1:
        raise InputError(f"--optional_share must be from 0 to 1, not {settings.optional_share:g}.")
    output, intents = new_manifest(settings.output), read_intents(settings.input)
    if settings.count < len(intents):
        log.warning("--count is below the number of intents, so %d get no row.", len(intents) - settings.count)
    output.parent.mkdir(parents=True, exist_ok=True)
    write_jsonl(output, _rows(intents, settings))
