"""Reads Home Assistant's sentence files. hassil parses each template, and this resolves what they refer to."""

import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ultravox.cli.typed_values import suggestion
from ultravox.cli.yaml_files import SettingsLoader, read_yaml
from ultravox.model.input_errors import InputError, require
from ultravox.preparing.grammar import Intent, Part, Slot, Template, argument, choice, series, words

MAX_RANGE_NUMBERS = 100_000
MAX_TEMPLATE_CHARACTERS = 5000
_FRACTIONS = {None: 1, "halves": 2, "tenths": 10}

hassil = require("hassil", "Expanding sentence templates")
# What is said, and what it means.
Value = tuple[Part, Any]


class _AsTyped(SettingsLoader):
    """YAML reads 6:45 as 405, 007 as 7 and off as false. Here a value is text, unless JSON writes it the same."""


_AsTyped.yaml_implicit_resolvers = {}
for _tag, _pattern in {
    "int": r"0|-?[1-9]\d*",
    "float": r"-?(0|[1-9]\d*)\.(0|\d*[1-9])",
    "bool": "true|True|false|False",
    "null": "null|~|",
    "merge": "<<",
}.items():
    _AsTyped.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"({_pattern})$", re.ASCII), None)


def _is_on(switch: Any) -> bool:
    return str(switch).lower() in ("true", "yes", "on", "1")


def _mapping(value: Any, place: str) -> dict[str, Any]:
    if value is not None and not isinstance(value, dict):
        raise InputError(f"{place} must hold `key: value` lines, not {value!r:.60}.")
    if any(isinstance(key, bool) for key in value or {}):
        raise InputError(f"{place} has a key that YAML reads as true or false. Put it in quotes.")
    return {str(key): item for key, item in (value or {}).items()}


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _text(value: Any, place: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float) or not str(value).strip():
        raise InputError(
            f"{place} must be text, but YAML reads it as {value!r:.60}. "
            "Put quotes around true, false and null, and around a template that begins with { or [."
        )
    return str(value).strip()


def _json_value(value: Any, place: str) -> Any:
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise InputError(f"{place} is {value!r:.60}, which JSON cannot hold. Put it in quotes.") from error


def _merged(old: Any, new: Any, place: str) -> Any:
    """As Home Assistant merges files: mappings key by key, lists end to end, and otherwise the later value."""
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: _merged(old.get(key), value, place) for key, value in new.items()}
    if isinstance(old, list) and isinstance(new, list):
        return old + new
    if new is not None and isinstance(old, dict | list):
        raise InputError(f"{place} gives {new!r:.60} where an earlier file has {old!r:.60}.")
    return old if new is None else new


def _read_files(paths: Sequence[str]) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for given in paths:
        path = Path(given).expanduser()
        files = sorted(path.rglob("[!.]*.y*ml")) if path.is_dir() else [path]
        if not files or not path.exists():
            raise InputError(f"{given} is neither a YAML file of sentence templates nor a folder with some.")
        for file in files:
            layer = read_yaml(file, _AsTyped)
            if len(languages := {str(part["language"]) for part in (content, layer) if part.get("language")}) > 1:
                raise InputError(f"The files mix the languages {' and '.join(sorted(languages))}. Give those of one.")
            content = _merged(content, layer, str(file))
    return content


class _Block:
    """One entry of an intent's `data`. Its own rules and lists come before those of the files."""

    def __init__(self, content: dict[str, Any], block: dict[str, Any], place: str) -> None:
        self.language = _text(content.get("language", "en"), "language")
        self.rules, self.lists = (
            _mapping(content.get(key), key) | _mapping(block.get(key), f"{key} of {place}")
            for key in ("expansion_rules", "lists")
        )
        self.required, self.excluded = (
            _mapping(block.get(key), f"{key} of {place}") for key in ("requires_context", "excludes_context")
        )
        if block.get("name_domains"):
            self.required["domain"] = block["name_domains"]
        self._resolved: dict[str, Part | None] = {}

    def template(self, given: Any, place: str) -> Part:
        if len(text := _text(given, place)) > MAX_TEMPLATE_CHARACTERS:
            raise InputError(f"{place} is over {MAX_TEMPLATE_CHARACTERS} characters. Make a list of its choices.")
        try:
            expression = hassil.parse_sentence(text).expression
        except (hassil.parse_expression.ParseError, AssertionError) as error:
            raise InputError(f"{place} cannot be parsed. Check the brackets of: {text:.200}") from error
        return self._part(expression, place)

    def _part(self, expression: Any, place: str) -> Part:
        if isinstance(expression, hassil.TextChunk):
            if stray := set(expression.original_text) & set("[]{}<>()"):
                raise InputError(f"{place} has a '{min(stray)}' with no partner, in '{expression.original_text}'.")
            return words(expression.original_text)
        if isinstance(expression, hassil.Alternative):
            # hassil ends an optional's items with an empty one.
            items = expression.items[:-1] if expression.is_optional else expression.items
            return choice([self._part(item, place) for item in items], expression.is_optional)
        if isinstance(expression, hassil.Group):
            parts = [self._part(item, place) for item in expression.items]
            return series(parts, any_order=isinstance(expression, hassil.Permutation))
        is_rule = isinstance(expression, hassil.RuleReference)
        mark = "@" if not is_rule and expression.is_capture else ""
        name = f"<{expression.rule_name}>" if is_rule else f"{{{expression.list_name}:{mark}{expression.slot_name}}}"
        if name not in self._resolved:
            self._resolved[name] = None
            self._resolved[name] = self._rule(expression.rule_name, place) if is_rule else self._slot(expression, place)
        if (part := self._resolved[name]) is None:
            raise InputError(f"{name} refers to itself, so its sentences would never end.")
        return part

    def _rule(self, name: str, place: str) -> Part:
        if name not in self.rules:
            raise InputError(f"{place} uses <{name}>, which is not in expansion_rules. {suggestion(name, self.rules)}")
        return self.template(self.rules[name], f"The rule <{name}>")

    def _slot(self, reference: Any, user: str) -> Part:
        values, is_range = self._values(reference, user)
        sayings, slot = (
            [said for said, _ in values],
            Slot(reference.slot_name, [meant for _, meant in values], is_range),
        )
        # A capture is for Home Assistant's spoken response, and is no argument.
        return choice(sayings) if reference.is_capture else argument(slot, sayings)

    def _values(self, reference: Any, user: str) -> tuple[list[Value], bool]:
        """A list's values, and whether they are a range."""
        name, place = reference.list_name, f"The list '{reference.list_name}'"
        if reference.is_inline_range:
            bounds = dict(zip(("from", "to", "step"), reference.get_inline_range(), strict=True))
            return self._numbers(bounds, place), True
        if name not in self.lists:
            raise InputError(
                f"{user} uses the list '{name}', which has no values. Add `lists: {{{name}: {{values: [...]}}}}` to a "
                "file of --input. Home Assistant fills name, area and floor itself, so write yours out."
            )
        given = self.lists[name]
        given = {"values": given} if isinstance(given, list) else _mapping(given, place)
        if "values" not in given and "range" in given:
            return self._numbers(_mapping(given["range"], place), place), True
        if "values" not in given and _is_on(given.get("wildcard")):
            if not (examples := _items(given.get("examples"))):
                raise InputError(f"The wildcard '{name}' has no examples. Add `examples: [...]` beside `wildcard`.")
            return [(self.template(text, f"An example of '{name}'"), None) for text in examples], False
        if not (values := _items(given.get("values"))):
            raise InputError(f"{place} has no values. Give it `values`, a `range`, or `wildcard` with `examples`.")
        fitting = [self._value(value, f"A value of the list '{name}'") for value in values if self._fits(value, place)]
        if not fitting:
            raise InputError(f"{place} has no values whose context suits {user[0].lower()}{user[1:]}.")
        return fitting, False

    def _fits(self, value: Any, place: str) -> bool:
        """Context that no value gives, such as the speaker's room, comes from the device and rules nothing out."""
        context = _mapping(value.get("context"), place) if isinstance(value, dict) else {}
        allowed = hassil.check_required_context(self.required, context, allow_missing_keys=True)
        return allowed and hassil.check_excluded_context(self.excluded, context)

    def _value(self, value: Any, place: str) -> Value:
        said, meant = (value.get("in", value), value.get("out")) if isinstance(value, dict) else (value, None)
        text = _text(said, place)
        if hassil.is_template(text):
            return self.template(text, place), _json_value(meant, place)
        return words(text), _json_value(said if meant is None else meant, place)

    def _numbers(self, given: dict[str, Any], place: str) -> list[Value]:
        try:
            low, high, step = (int(str(value)) for value in (given["from"], given["to"], given.get("step", 1)))
            wholes, parts = range(low, high + 1, step), _FRACTIONS[given.get("fractions")]
            multiplier = float(given.get("multiplier", 1))
            if not (wholes and step > 0 and abs(multiplier) < float("inf")):
                raise ValueError
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"{place} needs a range of whole numbers such as {{from: 1, to: 10, step: 1}}. It may add a "
                f"`multiplier`, and `fractions` as halves or tenths. It has {given!r:.100}."
            ) from error
        if wholes[MAX_RANGE_NUMBERS // parts :]:
            raise InputError(f"{place} has over {MAX_RANGE_NUMBERS} numbers. Narrow it, or give it a step.")
        language = str(given.get("words_language", self.language))
        say = _speller(language) if _is_on(given.get("words", True)) else lambda number: words(str(number))
        numbers = [_plain(whole + part / parts) for whole in wholes for part in range(parts)]
        return [(say(number), _plain(number * multiplier)) for number in numbers]


def _speller(language: str) -> Callable[[float], Part]:
    """The warm start must hear a number in words. A range may be long, so one is spelled only when it is drawn."""
    try:
        engine = hassil.numbers.get_rbnf_engine(language[:2].lower() + language[2:])
    except ValueError as error:
        raise InputError(
            f"Numbers cannot be spelled in the language '{language}'. Give a code such as en, or `words: false` in "
            "the range."
        ) from error
    return lambda number: Part(lambda _: engine.format_number(number).text.replace("-", " ").replace("\xad", ""))


def _plain(number: float) -> float:
    return int(number) if number == int(number) else round(number, 9)


def _templates(content: dict[str, Any], given: Any, intent: str) -> list[Template]:
    place = f"the intent '{intent}'"
    entry = _mapping(given, f"Each entry of `data` in {place}")
    block = _Block(content, entry, place)
    slots = _mapping(entry.get("slots"), f"`slots` of {place}")
    fixed = {name: _json_value(value, f"The slot '{name}'") for name, value in slots.items() if value is not None}
    if entry.get("inferred_domain"):
        fixed.setdefault("domain", _text(entry["inferred_domain"], f"inferred_domain of {place}"))
    if not (sentences := _items(entry.get("sentences"))):
        raise InputError(f"An entry of `data` in {place} has no `sentences`.")
    places = [f"The sentence {sentence!r:.80} of {place}" for sentence in sentences]
    fillers = [words(f" {_text(word, 'Each of skip_words')} ") for word in _items(content.get("skip_words"))]
    return [Template(at, block.template(text, at), fixed, fillers) for text, at in zip(sentences, places, strict=True)]


def read_intents(paths: Sequence[str]) -> list[Intent]:
    intents = []
    try:
        content = _read_files(paths)
        for name, given in _mapping(content.get("intents"), "`intents`").items():
            entry = _mapping(given, f"The intent '{name}'")
            templates = [
                template for block in _items(entry.get("data")) for template in _templates(content, block, name)
            ]
            if not templates:
                raise InputError(f"The intent '{name}' needs `data`: a list whose entries have `sentences`.")
            described = entry.get("description")
            intents.append(Intent(name, described and _text(described, f"The description of '{name}'"), templates))
    except RecursionError as error:
        raise InputError("The templates are nested too deeply to read.") from error
    if not intents:
        raise InputError(f"There are no `intents` in {', '.join(paths)}.")
    return intents
