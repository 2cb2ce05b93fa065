"""Reads one entry of an intent's `data`. hassil parses each template, and this resolves what they refer to."""

import functools
from collections.abc import Mapping
from typing import Any

from ultravox.cli.typed_values import suggestion
from ultravox.model.input_errors import InputError, require
from ultravox.preparing.templates.files import Content, as_items, as_json, as_mapping, as_text
from ultravox.preparing.templates.grammar import Part, Slot, argument, choice, lacking, series, words
from ultravox.preparing.templates.numbers import NumberRange, is_on

MAX_TEMPLATE_CHARACTERS = 5000
# Home Assistant fills these itself, and a home may have nothing in one.
HOME_LISTS = ("name", "area", "floor")

hassil = require("hassil", "Expanding sentence templates")
# What is said, and what it means.
Value = tuple[Part, Any]


@functools.lru_cache(maxsize=4096)
def _parsed(text: str) -> Any:
    return hassil.parse_sentence(text).expression


class Block:
    """Its own rules and lists come before those of the files, and `gaps` before both.

    `any_words` stands in for a wildcard with no examples. `used` is what its templates refer to, in hassil's form.
    """

    def __init__(
        self,
        content: Content,
        block: Content,
        place: str,
        gaps: Mapping[str, Part] | None = None,
        any_words: Part | None = None,
    ) -> None:
        self.language, self.gaps, self.any_words = as_text(content["language"], "language"), gaps or {}, any_words
        self.rules, self.lists = (
            as_mapping(content.get(key), key) | as_mapping(block.get(key), f"{key} of {place}")
            for key in ("expansion_rules", "lists")
        )
        self.required, self.excluded = (
            as_mapping(block.get(key), f"{key} of {place}") for key in ("requires_context", "excludes_context")
        )
        if block.get("name_domains"):
            self.required["domain"] = block["name_domains"]
        self.used: dict[str, Content] = {"expansion_rules": {}, "lists": {}}
        self._resolved: dict[str, Part] = {}
        self._resolving: set[str] = set()

    def template(self, given: Any, place: str) -> Part:
        if len(text := as_text(given, place)) > MAX_TEMPLATE_CHARACTERS:
            raise InputError(f"{place} is over {MAX_TEMPLATE_CHARACTERS} characters. Make a list of its choices.")
        try:
            expression = _parsed(text)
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
        if name in self._resolving:
            raise InputError(f"{name} refers to itself, so its sentences would never end.")
        if name not in self._resolved:
            self._resolving.add(name)
            try:
                self._resolved[name] = self._rule(expression, place) if is_rule else self._slot(expression, place)
            finally:
                self._resolving.remove(name)
        return self._resolved[name]

    def _rule(self, reference: Any, place: str) -> Part:
        if (name := reference.rule_name) not in self.rules:
            raise InputError(f"{place} uses <{name}>, which is not in expansion_rules. {suggestion(name, self.rules)}")
        self.used["expansion_rules"][name] = str(self.rules[name])
        return self.template(self.rules[name], f"The rule <{name}>")

    def _slot(self, reference: Any, user: str) -> Part:
        name, place = reference.list_name, f"The list '{reference.list_name}'"
        if name in self.gaps:
            return self.gaps[name]
        given, numbers = self._list(reference, user), None
        if "values" not in given and "range" in given:
            numbers = NumberRange.read(as_mapping(given["range"], place), self.language, place)
            values, self.used["lists"][name] = numbers.values(), numbers.for_hassil()
        elif isinstance(listed := self._values(name, given), Part):
            return listed
        else:
            values = listed
        sayings, meanings = [said for said, _ in values], [meant for _, meant in values]
        if reference.is_capture:  # which is for Home Assistant's spoken response, and is no argument
            return choice(sayings)
        are_names = name in HOME_LISTS or all(isinstance(one, str) and one != one.lower() for one in meanings)
        slot = Slot(reference.slot_name, meanings, bool(numbers), are_names)
        return argument(slot, sayings, numbers.summed_weights() if numbers else None)

    def _list(self, reference: Any, user: str) -> Content:
        if reference.is_inline_range:
            return {"range": dict(zip(("from", "to", "step"), reference.get_inline_range(), strict=True))}
        if (name := reference.list_name) not in self.lists and name not in HOME_LISTS:
            known = [*self.lists, *self.gaps]
            raise InputError(f"{user} uses the list '{name}', which is not in `lists`. {suggestion(name, known)}")
        given = self.lists.get(name)
        return {"values": given} if isinstance(given, list) else as_mapping(given, f"The list '{name}'")

    def _values(self, name: str, given: Content) -> list[Value] | Part:
        """If the list has none here, the part that takes its place."""
        place, is_wildcard = f"A value of the list '{name}'", "values" not in given and is_on(given.get("wildcard"))
        listed = as_items(given.get("examples" if is_wildcard else "values"))
        if not (listed or is_wildcard or name in HOME_LISTS):
            raise InputError(
                f"The list '{name}' has no values. Give it `values`, a `range`, or `wildcard` with `examples`."
            )
        fitting = [value for value in listed if self._fits(value, place)]
        values = [self._value(value, place) for value in fitting]
        self.used["lists"][name] = {"values": [str(one["in"] if isinstance(one, dict) else one) for one in fitting]}
        if values:
            return [(said, None) for said, _ in values] if is_wildcard else values
        if is_wildcard:
            return self.any_words or lacking(f"the wildcard '{name}' has no `examples` beside it")
        if not listed:
            return lacking(f"the list '{name}' has no values, which Home Assistant fills itself, so write yours out")
        wanted = ", ".join(f"{key} {' or '.join(map(str, as_items(one)))}" for key, one in self.required.items())
        return lacking(f"no value of the list '{name}' has the context {wanted or 'that they allow'}")

    def _fits(self, value: Any, place: str) -> bool:
        """Context that no value gives, such as the speaker's room, comes from the device and rules nothing out."""
        context = as_mapping(value.get("context"), place) if isinstance(value, dict) else {}
        allowed = hassil.check_required_context(self.required, context, allow_missing_keys=True)
        return allowed and hassil.check_excluded_context(self.excluded, context)

    def _value(self, value: Any, place: str) -> Value:
        said, meant = (value.get("in", value), value.get("out")) if isinstance(value, dict) else (value, None)
        text = as_text(said, place)
        if hassil.is_template(text):
            return self.template(text, place), as_json(meant, place)
        return words(text), as_json(said if meant is None else meant, place)
