"""Draws sentences from Home Assistant's templates, each with the tool call that it means."""

import collections
import json
import logging
import random
from collections.abc import Iterable, Iterator
from typing import Any

from ultravox.data.skip_log import SKIPPED_FILE
from ultravox.model.chat.chat_text import as_literal
from ultravox.model.input_errors import InputError
from ultravox.preparing.grammar import Draw, Intent, Slot, Template
from ultravox.preparing.intent_files import read_intents
from ultravox.preparing.jobs import Values, free_name, manifest_path, write_jsonl
from ultravox.preparing.settings import ExpandSettings
from ultravox.runtime.outputs import refuse_taken

log = logging.getLogger(__name__)

MAX_COUNT = 1_000_000
_TRIES = 200
_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}


def _schema(slots: list[Slot]) -> Values:
    """The narrowest plain schema for all the values that an argument takes in different templates."""
    by_type, options = collections.defaultdict(list), []
    for meant in {repr(meant): meant for slot in slots for meant in slot.meanings}.values():
        by_type[type(meant)].append(meant)
    if any(slot.is_range for slot in slots):
        kind, numbers = "number" if float in by_type else "integer", by_type.pop(int, []) + by_type.pop(float, [])
        options.append({"type": kind, "minimum": min(numbers), "maximum": max(numbers)})
    if by_type.pop(type(None), None):
        by_type.pop(str, None)
        options.append({"type": "string"})
    options += [{"type": _JSON_TYPES[kind], "enum": values} for kind, values in by_type.items()]
    return options[0] if len(options) == 1 else {"anyOf": options}


def tool_of(intent: Intent) -> Values:
    slots = collections.defaultdict(list)
    for template in intent.templates:
        for slot in (*template.sentence.slots, *(Slot(name, [value]) for name, value in template.fixed.items())):
            slots[slot.name].append(slot)
    always = [template.sentence.always.union(template.fixed) for template in intent.templates]
    parameters = {
        "type": "object",
        "properties": {name: _schema(named) for name, named in slots.items()},
        "required": [name for name in slots if all(name in names for names in always)],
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


def _drawn(intents: list[Intent], settings: ExpandSettings) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Each sentence, with its intent and arguments. Every call gives the same."""
    rng = random.Random(settings.seed)
    for index in range(settings.count):
        if index % len(intents) == 0:
            # A new order each round, or `speak`, whose voices take turns too, would give each intent one voice.
            turns = rng.sample(intents, len(intents))
        intent = turns[index % len(intents)]
        text, arguments = draw_sentence(rng.choice(intent.templates), rng, settings.optional_share)
        yield text, intent.name, arguments


def _ambiguous(drawn: Iterable[tuple[str, str, dict[str, Any]]]) -> dict[str, str]:
    """The sentences that mean two different calls, which no label could be right for, each with its reason."""
    meanings: dict[str, tuple[str, dict[str, Any]]] = {}
    reasons = {}
    for text, name, arguments in drawn:
        if (first := meanings.setdefault(text.casefold(), (name, arguments))) != (name, arguments):
            reasons[text.casefold()] = f"'{text}' means both {first[0]} {first[1]} and {name} {arguments}."
    if len(reasons) == len(meanings):
        raise InputError(f"No sentence can be used. For example, {next(iter(reasons.values()))}")
    log.info("Drew %d different sentences.", len(meanings))
    return reasons


def _row(text: str, name: str, arguments: dict[str, Any], tools: list[Values]) -> Values:
    function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
    reply = {"role": "assistant", "tool_calls": [{"type": "function", "function": function}]}
    messages = [{"role": "user", "content": as_literal(text)}, reply]
    return {"text": text, "intent": name, "messages": messages, "tools": tools}


def run(settings: ExpandSettings) -> None:
    if not (settings.input and settings.output):
        raise InputError("Give --input and --output.")
    if not 1 <= settings.count <= MAX_COUNT:
        raise InputError(f"--count must be from 1 to {MAX_COUNT}, not {settings.count}.")
    if not 0 <= settings.optional_share <= 1:
        raise InputError(f"--optional_share must be from 0 to 1, not {settings.optional_share:g}.")
    output, intents = manifest_path(settings.output), read_intents(settings.input)
    refuse_taken(output)
    if settings.count < len(intents):
        log.warning("--count is below the number of intents, so %d get no row.", len(intents) - settings.count)
    tools, ambiguous = [tool_of(intent) for intent in intents], _ambiguous(_drawn(intents, settings))
    write_jsonl(output, (_row(*one, tools) for one in _drawn(intents, settings) if one[0].casefold() not in ambiguous))
    if ambiguous:
        listed = output.with_name(free_name(output.parent, output.stem, f".{SKIPPED_FILE}"))
        write_jsonl(listed, ({"text": text, "reason": reason} for text, reason in ambiguous.items()))
        log.warning("%d sentence(s) mean two different calls, and were left out. See %s.", len(ambiguous), listed)
