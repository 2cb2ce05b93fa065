"""Finds the tool calls in a reply's text."""

import json
import math
import re
from typing import Any

from ultravox.model.chat.call_syntax import CALL_ID, CallSyntax
from ultravox.model.chat.json_schema import SCHEMA_FAULTS, SchemaReader
from ultravox.model.chat.messages import without_breaks

_JSON_TEXT = r'(?:[^"\\]|\\.)*'
_NUMBER = r"-?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?"


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a number that JSON can carry")
    return number


_DECODER = json.JSONDecoder(parse_constant=_finite, parse_float=_finite, strict=False)


def _typed(syntax: CallSyntax, schema: SchemaReader, text: str, schemas: list[Any]) -> Any:
    """The value that an unquoted text stands for. Only the schema tells the number 7 from the text 7."""
    try:
        value = syntax.constants[text] if text in syntax.constants else _DECODER.decode(text)
    except ValueError:
        return text
    # The template would not have spelt a string so, nor null as `null` if it writes `None`.
    is_unusual = isinstance(value, str | bool | None) and text not in syntax.constants
    for reading in (text, value) if is_unusual else (schema.without_repeats(value, schemas), text):
        if schema.fits(reading, schemas):
            return reading
    kinds = {choice.kind for choice in schema.choices(schemas) if choice.values is None or schema.listed(choice)}
    return text if kinds - {"null"} == {"string"} else value


def _by_schema(syntax: CallSyntax, arguments: dict[str, Any], parameters: dict[str, Any]) -> dict[str, Any]:
    """The reading of the arguments that fits the schema, or else the first."""
    schema, whole = SchemaReader(parameters, strict=False), [parameters | {"type": "object"}]
    if not syntax.terminator:
        return schema.without_repeats(arguments, whole)
    readings = [
        {key: _typed(syntax, schema, text, choice.member(key)) for key, text in arguments.items()}
        for choice in schema.choices(whole)
        if choice.kind == "object"
    ]
    return next((one for one in readings if schema.fits(one, whole)), readings[0])


class _Scanner:
    """Reads calls from `at` on. Each method raises ValueError if the text is not what it reads."""

    def __init__(self, syntax: CallSyntax, parameters: dict[str, dict[str, Any]], text: str, at: int) -> None:
        self.syntax, self.parameters, self.text, self.at = syntax, parameters, text, at

    def _piece(self, piece: str) -> str:
        """Where strings are quoted, an LLM may space the rest as it likes."""
        parts = [re.escape(part) for part in (re.split(r"\s+", piece) if self.syntax.quote else [piece])]
        return r"\s*".join(parts).replace(CALL_ID, r"[\w-]+")

    def _take(self, pattern: str) -> re.Match[str] | None:
        if match := re.compile(pattern, re.DOTALL).match(self.text, self.at):
            self.at = match.end()
        return match

    def _need(self, pattern: str) -> re.Match[str]:
        if not (match := self._take(pattern)):
            raise ValueError(pattern)
        return match

    def takes(self, piece: str) -> bool:
        return bool(self._take(self._piece(piece)))

    def _ends(self, piece: str) -> bool:
        return bool(self._take(r"(?=\n|\Z)")) if self.syntax.bare else self.takes(piece)

    def _name(self, pattern: str) -> str:
        if self.syntax.bare and (quoted := self._take(f'"{_JSON_TEXT}"')):
            return json.loads(quoted[0])
        name = self._need(pattern)[0]
        return json.loads(f'"{name}"') if self.syntax.quote == '"' else name

    def _json(self) -> Any:
        value, self.at = _DECODER.raw_decode(self.text, self.at)
        return value

    def _in_own_notation(self) -> Any:
        quote = re.escape(self.syntax.quote)
        if string := self._take(f"{quote}(.*?){quote}"):
            return string[1]
        if self._take(r"\["):
            items: list[Any] = []
            while not self._take(r"\]"):
                self._need(r",\s*" if items else "")
                items.append(self._in_own_notation())
            return items
        if self._take(r"\{"):
            members: dict[str, Any] = {}
            while not self._take(r"\}"):
                key = self._need(r",\s*([^:]+):" if members else "([^:]+):")[1]
                members[key] = self._in_own_notation()
            return members
        word = self._need("|".join([_NUMBER, *map(re.escape, self.syntax.constants)]))[0]
        return self.syntax.constants[word] if word in self.syntax.constants else _DECODER.decode(word)

    def _value(self) -> Any:
        if self.syntax.terminator:
            return self._need(f"(.*?){re.escape(self.syntax.terminator)}")[1]
        if self.syntax.has_own_notation:
            return self._in_own_notation()
        if self.syntax.bare and self.text[self.at : self.at + 1].isalpha():
            word = self._need(r"[^,\n]+")[0].rstrip()
            return self.syntax.constants.get(word, word)
        return self._json()

    def call(self) -> dict[str, Any]:
        syntax, name = self.syntax, self._name(r"[\w.:/-]+")
        arguments: dict[str, Any] = {}
        unquoted_key = r"[^\s:,]+" if syntax.bare else rf"[^\n]+?(?={self._piece(syntax.value_start)})"
        while not self._ends(syntax.end if arguments else syntax.empty_end):
            self._need(self._piece(syntax.next_key if arguments else syntax.first_key))
            key = self._name(_JSON_TEXT if syntax.quote == '"' else unquoted_key)
            self._need(self._piece(syntax.value_start))
            arguments[key] = self._value()
        name, arguments = without_breaks([name, arguments])
        try:
            return {"name": name, "arguments": _by_schema(syntax, arguments, self.parameters.get(name, {}))}
        except SCHEMA_FAULTS:  # only `constrain` asks that a schema be sound
            return {"name": name, "arguments": _by_schema(syntax, arguments, {})}


def words_before_calls(syntax: CallSyntax, text: str) -> str:
    """As much of an unfinished reply as is sure to be words."""
    trigger, text = ("\n@", "\n" + text) if syntax.bare else (syntax.trigger, text)
    words = text.partition(trigger)[0]
    begun = next((size for size in range(len(trigger), 0, -1) if words.endswith(trigger[:size])), 0)
    return words[int(syntax.bare) : len(words) - begun].rstrip()


def split_calls(
    syntax: CallSyntax, text: str, parameters: dict[str, dict[str, Any]], is_whole: bool
) -> tuple[str, list[dict[str, Any]]]:
    """The words, and each call as {name, arguments}. A call that is malformed or cut off stays among the words."""
    words, calls, done = "", [], 0
    for found in re.finditer("(?m)^@" if syntax.bare else re.escape(syntax.trigger), text):
        scanner = _Scanner(syntax, parameters, text, found.start())
        goes_on, start = found.start() >= done and scanner.takes(syntax.opening), found.start()
        while goes_on:
            try:
                call = scanner.call()
            except (ValueError, RecursionError):
                break
            if syntax.bare and not is_whole and scanner.at == len(text):
                break  # its last value may have had more to it
            calls.append(call)
            words, done = words + text[done:start], scanner.at
            goes_on = syntax.next_call is not None and scanner.takes(syntax.next_call)
            if not goes_on and scanner.takes(syntax.closing):
                done = scanner.at
            start = done
    words += text[done:]
    return words.strip() if calls else words, calls


def unescaped(syntax: CallSyntax, words: str) -> str:
    """Our template puts a backslash before a line of words that would read as a call."""
    return re.sub(r"(?m)^\\(?=\\*@)", "", words) if syntax.bare else words
