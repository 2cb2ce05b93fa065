"""Writes the llguidance grammar of a reply: any words, or none, and then any calls that fit their tools' schemas."""

import json
from dataclasses import dataclass
from typing import Any

from ultravox.model.chat.call_syntax import CallSyntax, spelt_name
from ultravox.model.chat.chat_text import QUESTION
from ultravox.model.chat.json_schema import SCHEMA_FAULTS
from ultravox.model.chat.messages import Tool, parameters_by_name
from ultravox.model.chat.reply_writing import ReplyWriter
from ultravox.model.input_errors import InputError, require
from ultravox.model.steering.value_grammar import TERMINALS, ValueGrammar, quoted

# Forcing would admit one tokenization of fixed text, which need not be the one that was trained.
_NO_FORCING = '%llguidance {"no_forcing": true}'


@dataclass(frozen=True)
class CallCount:
    """How many calls a reply may make. Each bound is 0 or 1, and `most` may be None for any number."""

    least: int = 0
    most: int | None = None


ANY_CALLS = CallCount()


class _Grammar(ValueGrammar):
    def call(self, name: str, parameters: dict[str, Any]) -> str:
        try:
            return f"{quoted(spelt_name(self.syntax, name))} {self.arguments(parameters)}"
        except SCHEMA_FAULTS as error:
            reason = error if isinstance(error, InputError) else "it is not a valid JSON schema"
            raise InputError(f"constrain cannot follow the schema of the tool {name}: {reason}.") from error

    def _thinks_first(self) -> bool:
        chat = self.writer.chat
        return bool(chat.template_kwargs["enable_thinking"]) or chat.reasoning.is_open(chat.render([QUESTION]))

    def reply(self, tools: list[Tool], calls: CallCount) -> str:
        syntax, block = self.syntax, self.writer.chat.reasoning
        trigger = self.token.split(syntax.trigger)[0] or self.token.split(syntax.trigger)[1]
        around_words = self.token.findall(block.opening + block.closing + self.writer.words_opening)
        markers = " | ".join(map(self.literal, dict.fromkeys(around_words)))
        before = f'(ANY ("\\n" | {quoted(block.closing)}))?{self.gap}' if syntax.bare else "ANY"
        if calls.most == 0:
            words = "TEXT" if trigger in self.special else f"TEXT & ~({before} {quoted(trigger)} ANY)"
            words = self.define(words, "TERMINAL")
            return (f"({words}? ({markers}))* " if markers else "") + f"{words}?"
        call = self.define(" | ".join(self.call(*tool) for tool in parameters_by_name(tools).items()))
        later = "" if syntax.next_call is None or calls.most == 1 else f"({self.literal(syntax.next_call)} {call})*"
        rest = f"{self.literal(syntax.opening.removeprefix(trigger))} {call} {later} {self.literal(syntax.closing)}"
        if calls.least and not self._thinks_first():  # a model that would rather talk might never come to the call
            return (self.gap if syntax.bare else r"/[ \n]{1,2}/?") + f" {self.literal(trigger)} {rest}"
        if trigger in self.special:
            lead = f"TEXT? {self.literal(trigger)}"
        else:
            lead = self.define(self.define(f"{before} {quoted(trigger)}", "TERMINAL"), suffix="[lazy]")
        return (f"(TEXT? ({markers}))* " if markers else "") + f"({'' if calls.least else 'TEXT? | '}{lead} {rest})"


def reply_grammar(
    writer: ReplyWriter, syntax: CallSyntax, tools: list[Tool], special: dict[str, int], calls: CallCount
) -> str:
    grammar = _Grammar(writer, syntax, special)
    start = grammar.reply(tools, calls)
    return "\n".join([_NO_FORCING, f"start: {start}", *grammar.lines]) + TERMINALS


def json_grammar(schema: dict[str, Any] | None) -> str:
    """The grammar of a reply that is wholly JSON: any object, or a value that fits `schema`, with its keys in order.

    It has no room for reasoning, so the prompt must not leave a block of it open.
    """
    # Without a limit on spaces, a model that is lost writes nothing else.
    options = {"whitespace_pattern": r"[ \t\n]{1,40}"}
    whole = ({"type": "object"} if schema is None else schema) | {"x-guidance": options}
    grammar = f"{_NO_FORCING}\nstart: /[ \\n]{{1,2}}/? value\nvalue: %json {json.dumps(whole)}"
    if error := require("llguidance", "response_format").LLMatcher.validate_grammar(grammar):
        reason = error.splitlines()[0].rpartition("JSON schema: ")[2]
        raise InputError(f"The schema of response_format cannot be followed: {reason}")
    return grammar
