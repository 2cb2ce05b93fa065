"""Draws rows from Home Assistant's templates: sentences with the calls that they mean, and others that need none."""

import collections
import json
import logging
from typing import Any

from ultravox.cli.typed_values import convert
from ultravox.cli.value_checks import one_of
from ultravox.data.skip_log import SKIPPED_FILE
from ultravox.model.chat.messages import Message, as_literal
from ultravox.model.input_errors import InputError
from ultravox.preparing.jobs import Values, free_name, manifest_path, write_jsonl
from ultravox.preparing.settings import KINDS, ExpandSettings
from ultravox.preparing.templates.grammar import Intent, Slot
from ultravox.preparing.templates.intents import Household
from ultravox.preparing.templates.orders import Order
from ultravox.preparing.templates.scenes import Scene, SceneMaker
from ultravox.runtime.outputs import refuse_taken

log = logging.getLogger(__name__)

MAX_COUNT = 1_000_000
_FEWEST_USES, _RARE_VALUES_SHOWN = 5, 8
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


def _tools_with_names(tools: list[Values], orders: list[Order]) -> list[Values]:
    """A made-up name joins its argument's enum, as a new device would."""
    for order in (order for order in orders if order.made_up):
        tools = [json.loads(json.dumps(one)) if one["function"]["name"] == order.intent.name else one for one in tools]
        function = next(one["function"] for one in tools if one["function"]["name"] == order.intent.name)
        schema = function["parameters"]["properties"][order.made_up]
        for option in schema.get("anyOf", [schema]):
            if option["type"] == "string" and order.arguments[str(order.made_up)] not in option.get("enum", []):
                option.get("enum", []).append(order.arguments[str(order.made_up)])
    return tools


def _orders_in(scene: Scene) -> list[Order]:
    return [order for turn in scene.turns for order in turn.orders]


def _call(order: Order) -> Values:
    function = {"name": order.intent.name, "arguments": json.dumps(order.arguments, ensure_ascii=False)}
    return {"type": "function", "function": function}


def _row(scene: Scene, tools: list[Values]) -> Values:
    messages: list[Message] = []
    silence, last = {"role": "assistant", "content": ""}, scene.turns[-1]
    for turn in scene.turns:
        reply = {"role": "assistant", "tool_calls": list(map(_call, turn.orders))} if turn.orders else silence
        messages += [{"role": "user", "content": as_literal(turn.text)}, reply]
        if turn.orders and turn.result:
            messages += [{"role": "tool", "content": turn.result} for _ in turn.orders] + [
                silence
            ] * scene.answers_result
    intent = " ".join(order.intent.name for order in last.orders) or None
    tools = _tools_with_names(tools, _orders_in(scene))
    return {"text": last.text, "kind": scene.kind, "intent": intent, "messages": messages, "tools": tools}


def _counts(settings: ExpandSettings, maker: SceneMaker) -> dict[str, int]:
    """Rows of each kind, which add up to --count."""
    given = settings.kinds.items()
    weights = {one_of("kinds", kind, KINDS): convert(weight, float, f"kinds.{kind}") for kind, weight in given} or KINDS
    if not all(0 <= weight < float("inf") for weight in weights.values()):
        raise InputError("Each weight of --kinds must be 0 or more.")
    if not (kinds := maker.possible([kind for kind in KINDS if weights.get(kind)])):
        raise InputError("These templates give none of the kinds in --kinds. Add `order: 1`.")
    total = sum(weights[kind] for kind in kinds)
    exact = {kind: settings.count * weights[kind] / total for kind in kinds}
    counts = {kind: int(share) for kind, share in exact.items()}
    for kind in sorted(kinds, key=lambda kind: counts[kind] - exact[kind])[: settings.count - sum(counts.values())]:
        counts[kind] += 1
    return counts


def _ambiguous(scenes: list[Scene]) -> dict[str, str]:
    """The sentences that mean two different calls, which no label could be right for, each with its reason."""
    meanings: dict[str, tuple[str, dict[str, Any]]] = {}
    reasons = {}
    for order in (order for scene in scenes for order in _orders_in(scene)):
        name, arguments = order.intent.name, order.arguments
        if (first := meanings.setdefault(order.text.casefold(), (name, arguments))) != (name, arguments):
            reasons[order.text.casefold()] = f"'{order.text}' means both {first[0]} {first[1]} and {name} {arguments}."
    if reasons and len(reasons) == len(meanings):
        raise InputError(f"No sentence can be used. For example, {next(iter(reasons.values()))}")
    return reasons


def _warn_of_rare_values(intents: list[Intent], scenes: list[Scene]) -> None:
    orders = [order for scene in scenes for order in _orders_in(scene)]
    if unused := [intent.name for intent in intents if all(order.intent is not intent for order in orders)]:
        log.warning("No row calls %s. Raise --count.", ", ".join(unused))
    uses = collections.Counter(f"{name} {value!r}" for order in orders for name, value in order.arguments.items())
    slots = (slot for intent in intents for one in intent.templates for slot in one.sentence.slots if not slot.is_range)
    listed = dict.fromkeys(f"{slot.name} {value!r}" for slot in slots for value in slot.meanings if value is not None)
    if rare := sorted((value for value in listed if uses[value] < _FEWEST_USES), key=uses.__getitem__):
        log.warning(
            "%d value(s) are in fewer than %d calls, too few to learn from these rows alone: %s. Raise --count.",
            len(rare),
            _FEWEST_USES,
            ", ".join(f"{value} ({uses[value]})" for value in rare[:_RARE_VALUES_SHOWN]),
        )


def run(settings: ExpandSettings) -> None:
    if not (settings.input and settings.output):
        raise InputError("Give --input and --output.")
    if not 1 <= settings.count <= MAX_COUNT:
        raise InputError(f"--count must be from 1 to {MAX_COUNT}, not {settings.count}.")
    if not 0 <= settings.optional_share <= 1:
        raise InputError(f"--optional_share must be from 0 to 1, not {settings.optional_share:g}.")
    refuse_taken(output := manifest_path(settings.output))
    home = Household(settings.input, settings.language, settings.intents)
    maker = SceneMaker(home, settings.seed, settings.optional_share)
    scenes = [maker.scene(kind) for kind, count in _counts(settings, maker).items() for _ in range(count)]
    maker.rng.shuffle(scenes)
    ambiguous, tools = _ambiguous(scenes), [tool_of(intent) for intent in home.chosen]
    scenes = [scene for scene in scenes if not any(order.text.casefold() in ambiguous for order in _orders_in(scene))]
    write_jsonl(output, (_row(scene, tools) for scene in scenes))
    kinds = collections.Counter(scene.kind for scene in scenes).most_common()
    log.info("Wrote %d rows to %s: %s.", len(scenes), output, ", ".join(f"{count} {kind}" for kind, count in kinds))
    _warn_of_rare_values(home.chosen, scenes)
    if ambiguous:
        listed = output.with_name(free_name(output.parent, output.stem, f".{SKIPPED_FILE}"))
        write_jsonl(listed, ({"text": text, "reason": reason} for text, reason in ambiguous.items()))
        log.warning("%d sentence(s) mean two different calls, and were left out. See %s.", len(ambiguous), listed)
