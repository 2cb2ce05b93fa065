"""Writes the llguidance grammar of a reply: any words, or none, and then any calls that fit their tools' schemas."""

import functools
import json
import re
from dataclasses import dataclass
from typing import Any

from ultravox.model.chat.call_syntax import CALL_ID, CallSyntax, spelling, spelt_name
from ultravox.model.chat.chat_text import QUESTION
from ultravox.model.chat.messages import Tool, parameters_by_name, without_breaks
from ultravox.model.chat.reply_writing import ReplyWriter
from ultravox.model.input_errors import InputError

_MOST_PROPERTIES = 64  # the bits of a rule's parameter, which records those already written
_TYPES = ("string", "number", "boolean", "null", "array", "object")
_NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_STRING_KEYWORDS = ("minLength", "maxLength", "pattern")
_UNSUPPORTED = {
    "allOf",
    "not",
    "if",
    "contains",
    "prefixItems",
    "patternProperties",
    "propertyNames",
    "uniqueItems",
    "dependentRequired",
    "dependentSchemas",
    "minProperties",
    "maxProperties",
}
_TERMINALS = r"""
ANY: /(?s:.*)/
TEXT: /(?s:.+)/
BARE: /\p{L}[^,\s]*( [^,\s]+)*/ & ~/true|false|null/
"""


@dataclass(frozen=True)
class CallCount:
    """How many calls a reply may make. Each bound is 0 or 1, and `most` may be None for any number."""

    least: int = 0
    most: int | None = None


ANY_CALLS = CallCount()


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _text_terminal(base: str, schema: dict[str, Any]) -> str:
    """A string that is not written as JSON, within the schema's limits."""
    parts = [base]
    if "minLength" in schema or "maxLength" in schema:
        parts.append(f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/")
    if pattern := schema.get("pattern"):
        inner = re.sub(r"\\.|/", lambda match: r"\/" if match[0] == "/" else match[0], pattern)
        before, after = ("" if anchored else "(?s:.*)" for anchored in (inner[0] == "^", inner[-1] == "$"))
        parts.append(f"/{before}(?:{inner.removeprefix('^').removesuffix('$')}){after}/")
    return " & ".join(parts)


class _Grammar:
    """`special` has the tokens that llguidance matches by id, never as text. Methods return grammar expressions."""

    def __init__(self, writer: ReplyWriter, syntax: CallSyntax, special: dict[str, int]) -> None:
        self.writer, self.syntax, self.special = writer, syntax, special
        self._token = re.compile(
            "(" + "|".join(map(re.escape, [*sorted(special, key=len, reverse=True), CALL_ID])) + ")"
        )
        # SentencePiece may put a space after each special token, which decoding takes out again.
        ids = writer.chat.encode(next(iter(special), "") + "a")
        self._gap = ' " "?' if "\u2581" in "".join(writer.chat.tokenizer.convert_ids_to_tokens(ids[1:])) else ""
        self.lines: list[str] = []
        self._root: dict[str, Any] = {}
        self._shared_rules: dict[Any, str] = {}

    def _define(self, body: str, prefix: str = "rule", suffix: str = "") -> str:
        name = f"{prefix}{len(self.lines)}"
        self.lines.append(f"{name}{suffix}: {body}")
        return name

    def literal(self, text: str) -> str:
        by_id = {name: f"<[{token}]>{self._gap}" for name, token in self.special.items() if name in text}
        by_id[CALL_ID] = "/[A-Za-z0-9_-]{1,40}/"
        return " ".join(by_id.get(part) or _quoted(without_breaks(part)) for part in self._token.split(text) if part)

    def _text_until(self, terminal: str, ending: str) -> str:
        if self._token.fullmatch(ending.strip()):
            space = ending.removesuffix(ending.lstrip())
            text = self._define(f"({terminal}) {_quoted(space) if space else ''}", "TERMINAL")
            return f"{text}{'' if space or terminal != 'ANY' else '?'} {self.literal(ending.lstrip())}"
        return self._define(self._define(f"({terminal}) {_quoted(ending)}", "TERMINAL"), suffix="[lazy]")

    def _constant(self, value: Any, nested: bool) -> str:
        text = spelling(self.writer, [value])[1:-1] if nested else spelling(self.writer, value) + self.syntax.terminator
        return self.literal(text)

    def _string(self, schema: dict[str, Any], nested: bool) -> str:
        syntax = self.syntax
        if syntax.has_own_notation:
            return f"{self.literal(syntax.quote)} {self._text_until(_text_terminal('ANY', schema), syntax.quote)}"
        if syntax.terminator and not nested:
            return self._text_until(_text_terminal("ANY", schema), syntax.terminator)
        as_json = self._scalar("string", schema, _STRING_KEYWORDS)
        if syntax.bare and not nested:
            return f"({as_json} | {self._define(_text_terminal('BARE', schema), 'TERMINAL')})"
        return as_json

    def _scalar(self, kind: str, schema: dict[str, Any], keywords: tuple[str, ...]) -> str:
        own = {"type": kind, "x-guidance": {"whitespace_flexible": False}}
        return self._define("%json " + json.dumps(own | {key: schema[key] for key in keywords if key in schema}))

    def _array(self, schema: dict[str, Any]) -> str:
        item, comma = self.value(schema.get("items", {}), True), '","' if self.syntax.has_own_notation else '", "'
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        if most == 0:
            return '"[]"'
        later = "" if most == 1 else f"({comma} {item}){{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        return f'"[" ({item} {later}){"" if least else "?"} "]"'

    def members(self, schema: dict[str, Any], pieces: tuple[str, str, str, str, str], nested: bool) -> str:
        """The properties in any order, each at most once, and none of the required ones left out."""
        first_key, value_start, next_key, end, empty_end = map(self.literal, pieces)
        required = schema.get("required") or []
        properties: dict[str, Any] = {key: {} for key in required} | (schema.get("properties") or {})
        if len(properties) > _MOST_PROPERTIES:
            raise InputError(f"it has more than {_MOST_PROPERTIES} properties")
        names = [
            _quoted(_quoted(key)[1:-1] if nested and not self.syntax.has_own_notation else spelt_name(self.syntax, key))
            for key in properties
        ]
        values = [self.value(one, nested) for one in properties.values()]
        member = self._define("")  # holds a number for the two rules below, which name each other
        self.lines[-1], rest = "", f"{member}rest"
        choices = [
            f"{name} {value_start} {value} {rest}::set_bit({bit}) %if bit_clear({bit})"
            for bit, (name, value) in enumerate(zip(names, values, strict=True))
        ]
        # An invented argument is the commonest fault, so only a schema that says so takes unlisted ones.
        if (others := schema.get("additionalProperties", nested and not properties)) is not False:
            key = self._define(" & ~".join([r"/[\p{L}_][\p{L}0-9_.-]*/", *names]), "TERMINAL")
            choices.append(f"{key} {value_start} {self.value(others, nested)} {rest}::_")
        if not choices:
            return empty_end or '""'
        needed = [f"bit_set({bit})" for bit, key in enumerate(properties) if key in required]
        whole = " %if " + functools.reduce(lambda a, b: f"and({a}, {b})", needed) if needed else ""
        # A separator needs a property left to follow it.
        more = f" %if not(is_ones([0:{len(names)}]))" if others is False else ""
        self.lines.append(f"{member}::_ : " + "\n  | ".join(choices))
        self.lines.append(f"{rest}::_ : {end or _quoted('')}{whole}\n  | {next_key} {member}::_{more}")
        return f"({first_key} {member}::0x0" + (")" if needed else f" | {empty_end or _quoted('')})")

    def _of_type(self, kind: str, schema: dict[str, Any], nested: bool) -> str:
        if kind == "string":
            return self._string(schema, nested)
        if kind in ("boolean", "null"):
            return " | ".join(self._constant(value, nested) for value in ([None] if kind == "null" else [True, False]))
        if kind in ("integer", "number"):
            body = self._scalar(kind, schema, _NUMBER_KEYWORDS)
        elif kind == "array":
            body = self._array(schema)
        elif kind == "object":
            own = self.syntax.has_own_notation
            body = self.members(schema, ("{", ":", ",", "}", "{}") if own else ('{"', '": ', ', "', "}", "{}"), True)
        else:
            raise InputError(f"{kind!r} is not a JSON type")
        return body if nested else f"{body} {self.literal(self.syntax.terminator)}"

    def _referred(self, reference: str) -> Any:
        schema: Any = self._root
        try:
            for step in reference.split("/")[1:]:
                schema = schema[step]
        except (KeyError, TypeError):
            schema = None
        if schema is None or not reference.startswith("#"):
            raise InputError(f"{reference} is not in it")
        return schema

    def _choices(self, schema: dict[str, Any], nested: bool) -> list[str]:
        if unsupported := {key for key in _UNSUPPORTED if schema.get(key)}:
            raise InputError(f"{min(unsupported)} is not supported")
        if "$ref" in schema:
            return [self.value(self._referred(schema["$ref"]), nested)]
        if "enum" in schema or "const" in schema:
            return [self._constant(value, nested) for value in schema.get("enum") or [schema["const"]]]
        if choices := schema.get("anyOf") or schema.get("oneOf"):
            common = {key: value for key, value in schema.items() if key not in ("anyOf", "oneOf")}
            return [self.value(common | choice, nested) for choice in choices]
        kinds = schema.get("type", _TYPES)
        return [self._of_type(kind, schema, nested) for kind in ([kinds] if isinstance(kinds, str) else kinds)]

    def value(self, schema: Any, nested: bool) -> str:
        """`nested` is for a value inside a list or an object, which most families write as plain JSON."""
        schema = {} if schema is True else schema
        key = (id(self._root), json.dumps(schema), nested)
        if key not in self._shared_rules:
            # Named before it is written, as a schema may hold itself.
            place, self._shared_rules[key] = len(self.lines), self._define("")
            choices = self._choices(schema, nested) + ([self._constant(None, nested)] if schema.get("nullable") else [])
            self.lines[place] += " | ".join(choices)
        return self._shared_rules[key]

    def call(self, name: str, parameters: dict[str, Any]) -> str:
        syntax, self._root = self.syntax, parameters
        pieces = (syntax.first_key, syntax.value_start, syntax.next_key, syntax.end, syntax.empty_end)
        try:
            if whole := {key for key in (*_UNSUPPORTED, "anyOf", "oneOf", "$ref") if parameters.get(key)}:
                raise InputError(f"{min(whole)} is not supported for the arguments as a whole")
            return f"{_quoted(spelt_name(syntax, name))} {self.members(parameters, pieces, False)}"
        except (InputError, TypeError, AttributeError, KeyError) as error:
            reason = error if isinstance(error, InputError) else "it is not a valid JSON schema"
            raise InputError(f"constrain cannot follow the schema of the tool {name}: {reason}.") from error

    def _thinks_first(self) -> bool:
        chat = self.writer.chat
        return bool(chat.template_kwargs["enable_thinking"]) or chat.reasoning.is_open(chat.render([QUESTION]))

    def reply(self, tools: list[Tool], calls: CallCount) -> str:
        syntax, block = self.syntax, self.writer.chat.reasoning
        trigger = self._token.split(syntax.trigger)[0] or self._token.split(syntax.trigger)[1]
        around_words = self._token.findall(block.opening + block.closing + self.writer.words_opening)
        markers = " | ".join(map(self.literal, dict.fromkeys(around_words)))
        before = f'(ANY ("\\n" | {_quoted(block.closing)}))?{self._gap}' if syntax.bare else "ANY"
        if calls.most == 0:
            words = "TEXT" if trigger in self.special else f"TEXT & ~({before} {_quoted(trigger)} ANY)"
            words = self._define(words, "TERMINAL")
            return (f"({words}? ({markers}))* " if markers else "") + f"{words}?"
        call = self._define(" | ".join(self.call(*tool) for tool in parameters_by_name(tools).items()))
        later = "" if syntax.next_call is None or calls.most == 1 else f"({self.literal(syntax.next_call)} {call})*"
        rest = f"{self.literal(syntax.opening.removeprefix(trigger))} {call} {later} {self.literal(syntax.closing)}"
        if calls.least and not self._thinks_first():  # a model that would rather talk might never come to the call
            return (self._gap if syntax.bare else r"/[ \n]{1,2}/?") + f" {self.literal(trigger)} {rest}"
        if trigger in self.special:
            lead = f"TEXT? {self.literal(trigger)}"
        else:
            lead = self._define(self._define(f"{before} {_quoted(trigger)}", "TERMINAL"), suffix="[lazy]")
        return (f"(TEXT? ({markers}))* " if markers else "") + f"({'' if calls.least else 'TEXT? | '}{lead} {rest})"


def reply_grammar(
    writer: ReplyWriter, syntax: CallSyntax, tools: list[Tool], special: dict[str, int], calls: CallCount
) -> str:
    grammar = _Grammar(writer, syntax, special)
    start = grammar.reply(tools, calls)
    # Forcing would admit one tokenization of fixed text, which need not be the one that was trained.
    return "\n".join(['%llguidance {"no_forcing": true}', f"start: {start}", *grammar.lines]) + _TERMINALS
