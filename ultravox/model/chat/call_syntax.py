"""How a chat template writes tool calls. It is learnt from calls that the template renders, so no family is named."""

import json
import os
import re
from dataclasses import dataclass
from typing import Any

from ultravox.model.chat.chat_text import PROBE_TOOL
from ultravox.model.chat.reply_writing import ReplyWriter
from ultravox.model.input_errors import InputError

# Stands in the pieces of a syntax where a template writes the call's id.
CALL_ID = "\ufdd2"
_NAME, _KEY, _OTHER_KEY = "probe7name", "probe7a", "probe7b"


@dataclass(frozen=True)
class CallSyntax:
    """Calls read: opening NAME first_key KEY value_start VALUE next_key KEY ... end, then next_call NAME ..., closing.

    A call with no arguments is NAME empty_end. A string stands between two `quote`s, or else runs up to `terminator`,
    or else is `bare`, as in our own template. `constants` spells true, false and null.
    """

    opening: str
    first_key: str
    value_start: str
    next_key: str
    end: str
    empty_end: str
    next_call: str | None
    closing: str
    quote: str
    terminator: str
    bare: bool
    constants: dict[str, Any]

    @property
    def has_own_notation(self) -> bool:
        """Whether lists and objects are written with the family's quote and bare keys, not as JSON."""
        return self.quote not in ("", '"')

    @property
    def trigger(self) -> str:
        """The start of `opening`, after which a reply is no longer words."""
        return re.split(r"\s|(?<=[>\]])", self.opening)[0]


def _written(writer: ReplyWriter, *arguments: dict[str, Any]) -> str:
    calls = [{"type": "function", "function": {"name": _NAME, "arguments": one}} for one in arguments]
    text = writer.alone({"role": "assistant", "content": "", "tool_calls": calls}, [PROBE_TOOL])
    return re.sub(r"call0000\d", CALL_ID, text)


def spelling(writer: ReplyWriter, value: Any) -> str:
    """An argument's value, exactly as the template writes it."""
    before, _, after = _written(writer, {_KEY: 7171}).partition("7171")
    return _written(writer, {_KEY: value}).removeprefix(before).removesuffix(after)


def learn_syntax(writer: ReplyWriter, bare: bool) -> CallSyntax | None:
    """None if the template's calls follow no such pattern."""
    pattern = rf"\s*(\S.*){_NAME}(.+){_KEY}(.+)7171(.+){_OTHER_KEY}\3(?:7272)(.*)"
    if not (match := re.fullmatch(pattern, _written(writer, {_KEY: 7171, _OTHER_KEY: 7272}), re.DOTALL)):
        return None
    opening, first_key, value_start, next_key, end = match.groups()
    next_call, closing = None, ""
    try:
        joint = _written(writer, {_KEY: 7171}, {}).partition("7171")[2].partition(_NAME)[0]
        shared = len(os.path.commonprefix([end, joint]))
        end, closing, next_call = end[:shared], end[shared:], joint[shared:]
    except InputError:
        pass  # the template takes one call a turn
    quote, _, closing_quote = spelling(writer, "probe7text").partition("probe7text")
    tag = None if quote or bare else re.match(r"\s*<[^>]+>", os.path.commonprefix([next_key, end]))
    if quote != closing_quote or not (quote or bare or tag):
        return None
    terminator = tag[0] if tag else ""
    return CallSyntax(
        opening=opening,
        first_key=first_key,
        value_start=value_start,
        next_key=next_key.removeprefix(terminator),
        end=end.removeprefix(terminator),
        empty_end=_written(writer, {}).partition(_NAME)[2].removesuffix(closing),
        next_call=next_call,
        closing=closing,
        quote=quote,
        terminator=terminator,
        bare=bare,
        constants={spelling(writer, value): value for value in (True, False, None)},
    )


def spelt_name(syntax: CallSyntax, name: str) -> str:
    """A tool's or an argument's name as it is written."""
    quoted = json.dumps(name, ensure_ascii=False)
    if syntax.bare:
        return name if name.replace("-", "_").replace(".", "_").isidentifier() else quoted
    return quoted[1:-1] if syntax.quote == '"' else name
