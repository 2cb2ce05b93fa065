"""Turns the tokens that a model wrote back into a message."""

import functools
import logging
import math
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ultravox.model.chat.call_parsing import split_calls, unescaped, words_before_calls
from ultravox.model.chat.call_syntax import CallSyntax, learn_syntax
from ultravox.model.chat.chat_text import ChatText
from ultravox.model.chat.messages import (
    Message,
    Tool,
    in_openai_form,
    parameters_by_name,
    read_call,
    read_message,
    uses_tools,
    without_breaks,
)
from ultravox.model.chat.reply_writing import ReplyWriter
from ultravox.model.input_errors import InputError
from ultravox.model.steering.loop_guard import settled, without_loop

# Named outright, as this code also runs from a saved folder.
log = logging.getLogger("ultravox.model")


def _spaced(texts: Iterable[str]) -> str:
    """Joined by spaces, except in Chinese and Japanese, which are written with none."""
    return re.sub("(?<=[\u3000-\u9fff\uff00-\uffef])\0(?=[\u3000-\u9fff])", "", "\0".join(filter(None, texts))).replace(
        "\0", " "
    )


@dataclass(frozen=True)
class Prompt:
    """A conversation that awaits its reply, and its text."""

    turns: list[Message]
    tools: list[Tool] | None
    text: str


@dataclass(frozen=True)
class Reply:
    """`text` is the answer as it was written, calls included. `words` is the answer without them.

    `prompt` is the text that it answers, and `hint` is Whisper's transcript of the last turn's clips. `confidence` is
    the model's own chance of writing just this. `notice` tells a person what a limit of the model's did to the reply.
    """

    text: str
    words: str
    reasoning: str | None = None
    calls: list[dict[str, Any]] = field(default_factory=list)
    was_cut: bool = False
    prompt: str = ""
    confidence: float | None = None
    withheld: list[dict[str, Any]] = field(default_factory=list)
    notice: str = ""
    hint: str | None = None

    @classmethod
    def in_words(cls, text: str) -> "Reply":
        return cls(text, text)

    @classmethod
    def joined(cls, pieces: Sequence["Reply"]) -> "Reply":
        """The replies to the pieces of one long clip."""
        if len(pieces) == 1:
            return pieces[0]
        text, words = (_spaced(getattr(piece, name).strip() for piece in pieces) for name in ("text", "words"))
        calls, was_cut = [call for piece in pieces for call in piece.calls], any(piece.was_cut for piece in pieces)
        chances = [piece.confidence for piece in pieces if piece.confidence is not None]
        withheld = [call for piece in pieces for call in piece.withheld]
        notice = " ".join(dict.fromkeys(piece.notice for piece in pieces if piece.notice))
        confidence = math.prod(chances) if chances else None
        return cls(text, words, None, calls, was_cut, pieces[0].prompt, confidence, withheld, notice)

    @property
    def finish_reason(self) -> str:
        return "length" if self.was_cut else "tool_calls" if self.calls else "stop"

    @property
    def turn(self) -> Message:
        """The reply as a turn of a conversation that goes on."""
        return read_message(self.message | dict.fromkeys(["finish_reason", "confidence", "withheld_calls", "notice"]))

    @property
    def message(self) -> Message:
        parts = {"content": self.words, "reasoning_content": self.reasoning, "tool_calls": self.calls}
        ours: Message = {} if self.confidence is None else {"confidence": self.confidence}
        ours |= {"withheld_calls": in_openai_form({"tool_calls": self.withheld})["tool_calls"]} if self.withheld else {}
        ours |= {"notice": self.notice} if self.notice else {}
        return in_openai_form({"role": "assistant", **parts, "finish_reason": self.finish_reason}) | ours


def _last_call_number(turns: list[Message]) -> int:
    """A caller may have dropped early turns, so the calls that are left can have higher numbers than their count."""
    ids = [str(call.get("id")) for turn in turns for call in turn.get("tool_calls", [])]
    return max([len(ids), *(int(one[4:]) for one in ids if re.fullmatch(r"call[0-9]{5,9}", one))])


class ReplyReader:
    def __init__(self, chat: ChatText) -> None:
        self.chat, self.writer = chat, ReplyWriter(chat)

    def prompt(self, turns: list[Message], tools: list[Tool] | None = None) -> Prompt:
        self.chat.check(turns)
        return Prompt(turns, tools, self.chat.render(turns, tools))

    @functools.cached_property
    def syntax(self) -> CallSyntax | None:
        return learn_syntax(self.writer, bare=self.chat.has_our_template or not self.chat.carries_tools)

    def _syntax_for(self, prompt: Prompt) -> CallSyntax | None:
        return self.syntax if self.chat.carries_tools or uses_tools(prompt.turns, prompt.tools) else None

    def _plain(self, text: str, syntax: CallSyntax | None) -> str:
        """Control tokens are dropped, but for those without which a call could not be read."""
        pieces = [] if syntax is None else [piece for piece in vars(syntax).values() if isinstance(piece, str)]
        return without_breaks(self.chat.without_control_tokens(text, keep_those_in=" ".join(pieces)))

    def _split(self, ids: list[int], prompt: Prompt, is_whole: bool = True) -> tuple[str | None, str]:
        block = self.chat.reasoning
        reasoning, answer = block.split(self.chat.decode(ids), block.is_open(prompt.text))
        answer = self.chat.markup.without_lead(answer, is_whole) if self.chat.markup else answer
        return reasoning, answer.removeprefix(self.writer.words_opening)

    @functools.cached_property
    def _response_template(self) -> Any:
        template = getattr(self.chat.tokenizer, "response_template", None)
        if template is None and self.syntax is None:
            log.warning("This chat template's calls cannot be read, so they stay in each reply's content.")
        return template

    def _as_its_publisher_reads(self, ids: list[int], prompt: Prompt) -> tuple[str, list[dict[str, Any]]] | None:
        """A tokenizer may describe spellings of a call that its chat template never writes."""
        if not prompt.tools or self._response_template is None or not ids:
            return None
        try:
            parsed = self.chat.tokenizer.parse_response(ids, prefix=prompt.text, tools=prompt.tools)
            functions = [read_call(call)["function"] for call in parsed.get("tool_calls") or []]
        except (ValueError, InputError):
            return None
        return (parsed.get("content") or "", functions) if functions else None

    def read(self, ids: list[int], prompt: Prompt, stop_ids: Collection[int], loop_guard_tokens: int = 0) -> Reply:
        """`ids` is all that was generated, with its stop token if it reached one, and any padding."""
        length = next((place for place, token in enumerate(ids) if token in stop_ids), len(ids))
        kept = without_loop(ids[:length], loop_guard_tokens, has_ended=length < len(ids))
        was_cut, syntax = not len(kept) == length < len(ids), self._syntax_for(prompt)
        reasoning, answer = self._split(kept, prompt)
        words = answer
        functions: list[dict[str, Any]] = []
        if syntax:
            words, functions = split_calls(syntax, answer, parameters_by_name(prompt.tools), is_whole=not was_cut)
            words, answer = unescaped(syntax, words), answer if functions else unescaped(syntax, answer)
        if not functions:
            words, functions = self._as_its_publisher_reads(kept, prompt) or (words, [])
        calls = [
            {"id": f"call{number:05d}", "type": "function", "function": function}
            for number, function in enumerate(functions, _last_call_number(prompt.turns) + 1)
        ]
        reasoning = self._plain(reasoning, None) if reasoning else None
        return Reply(self._plain(answer, syntax), self._plain(words, syntax), reasoning, calls, was_cut, prompt.text)

    def read_so_far(self, ids: list[int], prompt: Prompt, loop_guard_tokens: int = 0) -> str:
        """What an unfinished reply is sure to begin with: its `words` if it may call tools, or else its `text`."""
        answer, syntax = self._split(settled(ids, loop_guard_tokens), prompt, False)[1], self._syntax_for(prompt)
        if self.chat.reasoning.opening.startswith(answer.lstrip()) or self.writer.words_opening.startswith(answer):
            return ""
        if syntax and (prompt.tools or syntax.bare):
            answer = unescaped(syntax, words_before_calls(syntax, answer).rstrip("\\"))
        return self._plain(answer, syntax).rstrip("\ufffd")  # the first bytes of a character
