"""Writes llguidance's rules for the values that fit a schema, as one chat template spells them.

llguidance's own compiler writes only JSON, and only with an object's properties in the schema's order, so it is left
the JSON strings and the numbers.
"""

import functools
import json
import re
from decimal import Decimal
from typing import Any

from ultravox.model.chat.call_syntax import CALL_ID, CallSyntax, spelling, spelt_name
from ultravox.model.chat.json_schema import SchemaChoice, SchemaReader
from ultravox.model.chat.messages import without_breaks
from ultravox.model.chat.reply_writing import ReplyWriter
from ultravox.model.input_errors import InputError
from ultravox.model.steering.text_patterns import whole_text_pattern

_MOST_PROPERTIES = 64  # the bits of a rule's parameter, which records those already written
_STRING_KEYWORDS = ("minLength", "maxLength", "pattern")
# Python writes a number with an exponent if it is in one of these powers of ten, or beyond.
_EXPONENTS = (*range(-30, -4), *range(16, 31))
TERMINALS = r"""
ANY: /(?s:.*)/
TEXT: /(?s:.+)/
NOTHING: /a/ & /b/
NUMBER: /-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE](-[0-9]+|\+?[0-9]{1,2}))?/
BARE: /\p{L}[^,\s\x1c-\x1f]*( [^,\s\x1c-\x1f]+)*/ & ~/true|false|null/
BARE_KEY: /[\p{XID_Start}_.-][\p{XID_Continue}.-]*/
JSON_KEY: /([^"\\\x00-\x1f]|\\["\\bfnrt]|\\u00(0[0-7bef]|1[0-9a-f]))*/
"""


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _only(value: Any) -> dict[str, Any]:
    """The schema of just this value. An object's members may still come in any order."""
    if isinstance(value, list):
        return {"prefixItems": [{"const": item} for item in value], "items": False, "minItems": len(value)}
    if isinstance(value, dict):
        members = {key: {"const": item} for key, item in value.items()}
        return {"properties": members, "required": list(value), "additionalProperties": False}
    return {"const": value}


def _inclusive(keyword: str, limit: float) -> tuple[str, float]:
    """An exclusive limit is moved inward, as 0.99999999999999999 is below 1 only until it is read."""
    step = max(abs(limit), 1e-3) * 1e-13
    moved = {"exclusiveMinimum": ("minimum", limit + step), "exclusiveMaximum": ("maximum", limit - step)}
    return moved.get(keyword, (keyword, limit))


def _provided(conditions: list[str]) -> str:
    if not conditions:
        return ""
    return " %if " + functools.reduce(lambda first, second: f"and({first}, {second})", conditions)


class ValueGrammar:
    """`special` has the tokens that llguidance matches by id, never as text.

    Methods return grammar expressions, or "" where no value fits. `nested` is for a value inside a list or an object,
    which most families write as plain JSON.
    """

    def __init__(self, writer: ReplyWriter, syntax: CallSyntax, special: dict[str, int]) -> None:
        self.writer, self.syntax, self.special = writer, syntax, special
        self.token = re.compile(f"({'|'.join(map(re.escape, [*sorted(special, key=len, reverse=True), CALL_ID]))})")
        # SentencePiece may put a space after each special token, which decoding takes out again.
        ids = writer.chat.encode(next(iter(special), "") + "a")
        self.gap = ' " "?' if "\u2581" in "".join(writer.chat.tokenizer.convert_ids_to_tokens(ids[1:])) else ""
        self.lines: list[str] = []
        self._schema = SchemaReader({}, strict=True)
        self._shared_rules: dict[Any, str] = {}

    def define(self, body: str, prefix: str = "rule", suffix: str = "") -> str:
        name = f"{prefix}{len(self.lines)}"
        self.lines.append(f"{name}{suffix}: {body}")
        return name

    def literal(self, text: str) -> str:
        by_id = {name: f"<[{token}]>{self.gap}" for name, token in self.special.items() if name in text}
        by_id[CALL_ID] = "/[A-Za-z0-9_-]{1,40}/"
        return " ".join(by_id.get(part) or quoted(without_breaks(part)) for part in self.token.split(text) if part)

    def _constant(self, value: Any, nested: bool) -> str:
        if nested:
            return self.literal(spelling(self.writer, [value])[1:-1])
        # A number is read apart from its terminator, and any other text with it, as they are where they are free.
        text, end = spelling(self.writer, value), self.syntax.terminator
        return f"{self.literal(text)} {self.literal(end)}" if type(value) in (int, float) else self.literal(text + end)

    def _text_until(self, limits: list[str], ending: str) -> str:
        if self.token.fullmatch(ending.strip()):
            space = ending.removesuffix(ending.lstrip())
            text = self.define(f"({' & '.join(['ANY', *limits])}) {quoted(space) if space else ''}", "TERMINAL")
            return f"{text} {self.literal(ending.lstrip())}"
        return self.define(
            f"({' & '.join(['ANY', *limits])} & ~(ANY {quoted(ending)} ANY)) {quoted(ending)}", "TERMINAL"
        )

    def _json(self, kind: str, keywords: list[tuple[str, Any]]) -> str:
        parts = [{"type": kind}, *({key: value} for key, value in keywords)]
        return self.define("%json " + json.dumps({"allOf": parts, "x-guidance": {"whitespace_flexible": False}}))

    def _string(self, choice: SchemaChoice, nested: bool, others: frozenset[str]) -> str:
        """`others` are the types that may stand here too, and that this string must leave room for."""
        syntax, (least, most), patterns = self.syntax, choice.sizes, choice.given("pattern")
        if most is not None and least > most:
            return ""
        lengths = [f"/(?s:.{{{least},{'' if most is None else most}}})/"] if least or most is not None else []
        keywords = [(key, value) for key in _STRING_KEYWORDS for value in choice.given(key)]
        if syntax.quote == '"' or (nested and not syntax.has_own_notation):
            return self._json("string", keywords)
        limits = lengths + list(map(whole_text_pattern, patterns))
        if syntax.has_own_notation:
            return f"{self.literal(syntax.quote)} {self._text_until(limits, syntax.quote)}"
        if syntax.bare:
            return f"({self._json('string', keywords)} | {self.define(' & '.join(['BARE', *limits]), 'TERMINAL')})"
        # llguidance reads as much as it can as one text, and never goes back to read it as something else.
        starts = [start for kind, start in (("array", '"["'), ("object", '"{"')) if kind in others]
        limits += [f"~({start} ANY)" for start in starts]
        if not others & {"integer", "number"}:
            return self._text_until(limits, syntax.terminator)
        words = self._text_until([*limits, f"~(NUMBER ({quoted(syntax.terminator[0])} ANY)?)"], syntax.terminator)
        return f"{words} | {self.define(' & '.join(['NUMBER', *limits]), 'TERMINAL')} {self.literal(syntax.terminator)}"

    def _number(self, choice: SchemaChoice) -> str:
        if choice.kind == "integer":
            return self._json("integer", choice.limits)
        if not choice.limits:
            return "NUMBER"  # llguidance's own would take 1e999
        limits = [_inclusive(*limit) for limit in choice.limits]
        # Within limits, llguidance takes no exponent, and no number that is the start of a limit, as 2.2 is of 2.25.
        digits = [f"{Decimal(str(float(at))):f}" for _, at in limits]
        starts = {text[:end] for text in digits if "." in text for end in range(text.index(".") + 2, len(text) + 1)}
        missed = [re.escape(start) for start in sorted(starts) if self._schema.meets(float(start), choice)]
        missed += [
            rf"{sign}[1-9](\.[0-9]+)?e\{power:+03d}"
            for sign in ([] if choice.given("multipleOf") else ["", "-"])
            for power in _EXPONENTS
            if all(self._schema.meets(float(f"{sign}{end}e{power}"), choice) for end in (1, 10))
        ]
        plain = self._json("number", limits)
        return f"({plain} | /{'|'.join(missed)}/)" if missed else plain

    def _any_order(self, once: list[str], often: str, joint: str, end: str, whole: list[str], more: list[str]) -> str:
        """One or more items. `whole` and `more` are the conditions for `end`, and for another item."""
        if len(once) > _MOST_PROPERTIES:
            raise InputError(f"it has more than {_MOST_PROPERTIES} properties")
        item, rest = f"item{len(self.lines)}", f"rest{len(self.lines)}"
        choices = [f"{one} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, one in enumerate(once)]
        if often:
            choices.append(f"{often} {rest}::_")
        else:
            more = [*more, f"not(is_ones([0:{len(once)}]))"]
        self.lines.append(f"{item}::_ : " + "\n  | ".join(choices))
        self.lines.append(f"{rest}::_ : {end or quoted('')}{_provided(whole)}\n  | {joint} {item}::_{_provided(more)}")
        return f"{item}::0x0"

    def _set(self, choice: SchemaChoice, comma: str) -> str | None:
        """None for a set of free values, which is written as a list. Its repeats are dropped as the call is read."""
        (least, most), items = choice.sizes, self._schema.choices(choice.item(0))
        if not choice.tuple_length and all(one.values is not None for one in items):
            values = {key: value for one in items for key, value in self._schema.listed(one).items()}
            if not values or len(values) < least:
                return "" if least else '"[" "]"'
            if len(values) <= _MOST_PROPERTIES:
                once = [self._value([{"const": value}], True) for value in values.values()]
                more = [] if most is None else [f"bit_count_lt(_, {min(most, len(once))})"]
                filled = self._any_order(once, "", comma, '"]"', [f"bit_count_ge(_, {least})"], more)
                return f'"[" ({filled}{"" if least else " | " + quoted("]")})'
        if least > 1 or choice.tuple_length:
            raise InputError(
                f"uniqueItems is not supported in a tuple, or with minItems over 1 unless the items are an enum of up "
                f"to {_MOST_PROPERTIES}"
            )
        return None

    def _array(self, choice: SchemaChoice) -> str:
        (least, most), comma = choice.sizes, '","' if self.syntax.has_own_notation else '", "'
        fixed = max(choice.tuple_length, 1)
        items = [self._value(choice.item(index), True) for index in range(fixed + 1)]
        if "" in items:
            most = items.index("") if most is None else min(most, items.index(""))
        if most is not None and least > most:
            return ""
        if any(choice.given("uniqueItems")) and most not in (0, 1) and (as_set := self._set(choice, comma)) is not None:
            return as_set
        rest = ""
        if most is None or most > fixed:
            rest = f"({comma} {items[fixed]}){{{max(least - fixed, 0)},{'' if most is None else most - fixed}}}"
        for index, item in reversed(list(enumerate(items[:fixed][:most]))):
            rest = self.define(f"{comma if index else ''} {item} {rest}") + ("" if index < least else "?")
        return f'"[" {rest} "]"'

    def _keys(self, keys: list[str], nested: bool) -> tuple[list[str], str]:
        """How each listed key is written, and the terminal for any other."""
        syntax = self.syntax
        if syntax.quote == '"' or (nested and not syntax.has_own_notation):
            names = [quoted(quoted(key)[1:-1]) for key in keys]
            return names, " & ~".join(["JSON_KEY", *names])
        if syntax.bare:
            names = [quoted(spelt_name(syntax, key)) for key in keys]
            in_quotes = [quoted(quoted(key)) for key in keys]
            return names, " & ~".join([r'(BARE_KEY | "\"" JSON_KEY "\"")', *names, *in_quotes])
        end = re.escape(syntax.value_start[0])
        pattern = rf"[^{end}\x00-\x1f\s}}][^{end}\x00-\x1f]*"
        if unfit := [key for key in keys if not re.fullmatch(pattern, key)]:
            raise InputError(f"this chat template cannot write the name {unfit[0]!r} so that it is read back")
        return list(map(quoted, keys)), " & ~".join([f"/{pattern}/", *map(quoted, keys)])

    def _kinds_in(self, objects: list[SchemaChoice], key: str | None) -> frozenset[str]:
        """The types that the objects take under a key. None stands for any key."""
        return frozenset(
            value.kind
            for one in objects
            for name in ([*one.keys, None] if key is None else [key])
            if name in one.keys or one.takes_unlisted(False)
            for value in self._schema.choices(one.member(name))
        )

    def _members(self, choice: SchemaChoice, pieces: tuple[str, ...], nested: bool, beside: list[SchemaChoice]) -> str:
        """The properties in any order, each at most once, and none of the required ones left out."""
        first_key, value_start, next_key, end, empty_end = map(self.literal, pieces)
        required = choice.names("required")
        values = {key: self._value(choice.member(key), nested, self._kinds_in(beside, key)) for key in choice.keys}
        if not all(values[key] for key in required):
            return ""
        names, other_name = self._keys(list(values), nested)
        once = [f"{name} {value_start} {value}" for name, value in zip(names, values.values(), strict=True) if value]
        other = (
            self._value(choice.member(None), nested, self._kinds_in(beside, None))
            if choice.takes_unlisted(nested)
            else ""
        )
        often = other and f"{self.define(other_name, 'TERMINAL')} {value_start} {other}"
        if not once and not often:
            return empty_end or '""'
        filled = self._any_order(once, often, next_key, end, [f"is_ones([0:{len(required)}])"] if required else [], [])
        return f"({first_key} {filled}" + (")" if required else f" | {empty_end or quoted('')})")

    def _choices(self, schemas: list[Any], kind: str | None, nested: bool) -> list[SchemaChoice]:
        """Each listed value is a choice of its own. No choice has a value in common with another of its oneOf."""
        found = []
        for choice in (choice for choice in self._schema.choices(schemas) if kind in (None, choice.kind)):
            if choice.values is not None:
                found += [SchemaChoice(choice.kind, [_only(value)]) for value in self._schema.listed(choice).values()]
                continue
            written = choice.as_written(nested)
            rivals = [one for rival in choice.rivals for one in self._schema.choices([rival])]
            if any(self._schema.may_overlap(written, rival) for rival in rivals):
                raise InputError("oneOf is not supported where a value might fit two of its choices. Use anyOf")
            found.append(choice)
        return found

    def _of_choice(self, choice: SchemaChoice, nested: bool, others: frozenset[str]) -> str:
        if choice.values:
            value = choice.parts[0]["const"]
            if (key := (json.dumps(value), nested)) not in self._shared_rules:
                self._shared_rules[key] = self._constant(value, nested)
            return self._shared_rules[key]
        if choice.kind == "string":
            return self._string(choice, nested, others)
        if choice.kind == "array":
            body = self._array(choice)
        elif choice.kind == "object":
            own = self.syntax.has_own_notation
            pieces = ("{", ":", ",", "}", "{}") if own else ('{"', '": ', ', "', "}", "{}")
            body = self._members(choice, pieces, True, [])
        else:
            body = self._number(choice)
        return body if nested or not body else f"{body} {self.literal(self.syntax.terminator)}"

    def _value(self, schemas: list[Any], nested: bool, elsewhere: frozenset[str] = frozenset()) -> str:
        """`elsewhere` has the types that this argument takes in the other choices for the arguments as a whole."""
        distinct = {json.dumps(schema): schema for schema in schemas if schema not in (True, {})}
        key = (frozenset(distinct), nested, elsewhere)
        if key not in self._shared_rules:
            # Named before it is written, as a schema may hold itself.
            place, self._shared_rules[key] = len(self.lines), self.define("")
            choices = self._choices(list(distinct.values()), None, nested)
            is_limited = any(one.given(keyword) for one in choices for keyword in _STRING_KEYWORDS)
            others = elsewhere | {one.kind for one in choices if is_limited}
            body = " | ".join(filter(None, (self._of_choice(choice, nested, others) for choice in choices)))
            self.lines[place] += body or "NOTHING"
            if not body:
                self._shared_rules[key] = ""
        return self._shared_rules[key]

    def arguments(self, parameters: dict[str, Any]) -> str:
        """All of a call that follows the tool's name."""
        syntax, self._schema, self._shared_rules = self.syntax, SchemaReader(parameters, strict=True), {}
        pieces = (syntax.first_key, syntax.value_start, syntax.next_key, syntax.end, syntax.empty_end)
        choices = self._choices([parameters | {"type": "object"}], "object", False)
        # Only between tags can one argument's text be taken for a value of another type.
        beside = choices if syntax.terminator else []
        bodies = [self._members(one, pieces, False, [other for other in beside if other is not one]) for one in choices]
        if not (body := " | ".join(filter(None, bodies))):
            raise InputError("no arguments fit it")
        return f"({body})"
