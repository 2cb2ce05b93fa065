"""Renders conversations and tokenizes them, the same way for training, evaluation and the pipeline."""

import functools
import logging
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jinja2

from .input_errors import InputError
from .messages import AUDIO_PLACEHOLDER, TOKEN_BREAK, Message, Tool, map_text, uses_tools
from .tool_template import HEADING, TOOL_LISTINGS, with_tools

# Named outright, as this file is also imported from transformers' module cache.
log = logging.getLogger("ultravox.model")

QUESTION: Message = {"role": "user", "content": "?"}
_PROBE_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_PROBE_TOOL = {
    "type": "function",
    "function": {"name": "probe7tool", "description": "A tool.", "parameters": _PROBE_SCHEMA},
}
_PROBE_CALL = {"type": "function", "function": {"name": "f", "arguments": {"key": "probe7call"}}}
_PROBE_TURNS: list[Message] = [
    QUESTION,
    {"role": "assistant", "content": "", "tool_calls": [_PROBE_CALL]},
    {"role": "tool", "content": "probe7result"},
]


def read_template(given: str) -> str:
    """Jinja text as it is, or else the text of the file that `given` names."""
    if "{{" in given or "{%" in given:
        return given
    try:
        return Path(given).expanduser().read_text(encoding="utf-8")
    except (OSError, ValueError) as error:
        raise InputError(f"chat_template is neither Jinja text nor a file that can be read: {error}") from error


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def _broken(match: re.Match[str]) -> str:
    return match[0][0] + TOKEN_BREAK + match[0][1:]


def _with_call_ids(messages: list[Message], keep_given: bool) -> list[Message]:
    """Gives each call an id, and each result that of its call. Mistral takes only nine letters and digits."""
    numbered: list[Message] = []
    unanswered: list[tuple[Any, str]] = []  # each call's given id, and its new one
    count = 0
    for message in messages:
        if message.get("tool_calls"):
            calls, unanswered = [], []
            for call in message["tool_calls"]:
                count += 1
                calls.append(call | {"id": (keep_given and call.get("id")) or f"call{count:05d}"})
                unanswered.append((call.get("id"), calls[-1]["id"]))
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool" and unanswered:
            pair = next((pair for pair in unanswered if pair[0] == message.get("tool_call_id")), unanswered[0])
            unanswered.remove(pair)
            message = message | {"tool_call_id": pair[1]}
        numbered.append(message)
    return numbered


class ChatText:
    """Takes messages and tools as `read_messages` and `read_tools` give them."""

    def __init__(self, tokenizer: Any, template_kwargs: dict[str, Any] | None = None) -> None:
        self.tokenizer = tokenizer
        self.template_kwargs = {"enable_thinking": False, **(template_kwargs or {})}
        if (listing := self.template_kwargs.get("tool_listing", "schemas")) not in TOOL_LISTINGS:
            raise InputError(
                f"chat_template_kwargs.tool_listing is {listing!r}. Choose from: {', '.join(TOOL_LISTINGS)}."
            )
        added = tokenizer.added_tokens_decoder
        special = {index: token.content for index, token in added.items() if token.special}
        self.control_ids = set(special) - {tokenizer.unk_token_id}
        self._control_token = _any_of(set(special.values()) - {AUDIO_PLACEHOLDER})
        # Such as Qwen's <tool_call>: one token that the template writes, though the tokenizer doesn't call it special.
        template = str(tokenizer.chat_template)
        self.markers = special | {
            index: token.content
            for index, token in added.items()
            if token.content[:1] in "<[" and len(token.content) > 2 and token.content in template
        }
        self._marker = _any_of({*self.markers.values(), AUDIO_PLACEHOLDER})

    def defuse(self, text: str) -> str:
        """Make control tokens that a user wrote, such as an end of turn, tokenize as ordinary text."""
        return self._control_token.sub(_broken, text)

    def defuse_data(self, value: Any) -> Any:
        """The same for tools, calls and results, in which no marker or placeholder is meant as one."""
        return map_text(lambda text: self._marker.sub(_broken, text), value)

    def _defused(self, message: Message) -> Message:
        safe = self.defuse_data(message)
        if message["role"] != "tool" and isinstance(message.get("content"), str):
            safe["content"] = self.defuse(message["content"])
        return safe

    def _apply(self, template: str | None, messages: list[Message], tools: list[Tool] | None, **options: Any) -> str:
        if not self.tokenizer.chat_template:
            raise InputError("The LLM's tokenizer has no chat template. Use an instruct model, or set chat_template.")
        options = {**self.template_kwargs, **options, "tools": tools or None, "chat_template": template}
        for keep_ids in (True, False):
            try:
                return self.tokenizer.apply_chat_template(_with_call_ids(messages, keep_ids), tokenize=False, **options)
            except (jinja2.TemplateError, TypeError) as error:
                refusal = error
        raise InputError(f"The chat template refuses this conversation: {refusal}") from refusal

    def _carries_tools(self, template: str | None) -> bool:
        try:
            text = self._apply(template, _PROBE_TURNS, [_PROBE_TOOL], add_generation_prompt=True)
        except InputError:
            return False
        return all(f"probe7{part}" in text for part in ("tool", "call", "result"))

    @functools.cached_property
    def tool_template(self) -> str | None:
        """Our template for conversations with tools, or None if the tokenizer's serves."""
        if not self.tokenizer.chat_template or self._carries_tools(None):
            return None
        for role in ("system", "user"):
            if self._carries_tools(template := with_tools(self.tokenizer.get_chat_template(), role)):
                log.warning(
                    "The LLM's chat template drops tools, calls or their results, so ultravox's tool template writes "
                    "them. A model must be trained to follow it."
                )
                return template
        raise InputError("The chat template does not write tool calls, or every turn. Set a chat_template that does.")

    def adopt_tool_template(self) -> None:
        """Where ours is needed, make it the tokenizer's, so that it is saved with the model."""
        if self.tool_template:
            self.tokenizer.chat_template, self.tool_template = self.tool_template, None

    @property
    def has_our_template(self) -> bool:
        return HEADING in str(self.tokenizer.chat_template)

    def render(
        self, messages: list[Message], tools: list[Tool] | None = None, for_reply: bool = True, **options: Any
    ) -> str:
        """`options` override the template's arguments."""
        template = self.tool_template if uses_tools(messages, tools) else None
        safe = [self._defused(message) for message in messages]
        return self._apply(template, safe, self.defuse_data(tools), add_generation_prompt=for_reply, **options)

    def encode(self, text: str) -> list[int]:
        parts = text.split(TOKEN_BREAK)
        return [token for part in parts if part for token in self.tokenizer.encode(part, add_special_tokens=False)]

    def encode_around_audio(self, text: str) -> list[list[int]]:
        """The ids before, between and after the placeholders, each stretch tokenized on its own."""
        return [self.encode(piece) for piece in text.split(AUDIO_PLACEHOLDER)]
