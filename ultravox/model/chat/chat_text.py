"""Renders conversations and tokenizes them, the same way for training, evaluation and the pipeline."""

import functools
import itertools
import logging
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jinja2

from ultravox.model.chat.clip_markup import ClipMarkup
from ultravox.model.chat.messages import (
    AUDIO_PLACEHOLDER,
    TOKEN_BREAK,
    WORD_BREAK,
    Message,
    Tool,
    as_literal,
    map_text,
    uses_tools,
)
from ultravox.model.chat.reasoning_blocks import THINK, block_in
from ultravox.model.chat.tool_template import HEADING, TOOL_LISTINGS, with_tools
from ultravox.model.chat.turn_order import with_call_ids, with_one_system_turn
from ultravox.model.input_errors import InputError

# Named outright, as this code also runs from a saved folder.
log = logging.getLogger("ultravox.model")

AUDIO_ID = -1
_SHAPES_KEPT = 1024
QUESTION: Message = {"role": "user", "content": "?"}
_PROBE_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
PROBE_TOOL = {
    "type": "function",
    "function": {"name": "probe7tool", "description": "A tool.", "parameters": _PROBE_SCHEMA},
}
_PROBE_CALL = {"type": "function", "function": {"name": "f", "arguments": {"key": "probe7call"}}}
PROBE_TURNS: list[Message] = [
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
    place = 2 if match[0].startswith("</") else 1  # SmolLM3's template takes /think anywhere for a switch
    return match[0][:place] + WORD_BREAK + match[0][place:]


class ChatText:
    """Takes messages and tools as `read_messages` and `read_tools` give them."""

    def __init__(
        self, tokenizer: Any, template_kwargs: dict[str, Any] | None = None, markup: "ClipMarkup | None" = None
    ) -> None:
        self.tokenizer, self.markup = tokenizer, markup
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
        self._own_reasoning = block_in(template)
        self.reasoning = self._own_reasoning or THINK
        self._dropped_roles: dict[Any, str | None] = {}

    @functools.cached_property
    def thinks(self) -> bool:
        """Whether a reply begins with reasoning."""
        return bool(self.template_kwargs["enable_thinking"]) or self.reasoning.is_open(self.render([QUESTION]))

    def check(self, turns: list[Message]) -> None:
        if self.markup:
            self.markup.check(turns)

    @functools.cached_property
    def clip_markers(self) -> list[int]:
        """The control tokens that an audio LLM's prompt has only around a clip."""
        if not self.markup:
            return []
        heard, typed = (
            set(self.encode_with_audio(self.render([QUESTION | {"content": one}]))) for one in (AUDIO_PLACEHOLDER, "?")
        )
        return sorted((heard - typed) & self.control_ids)

    def defuse(self, text: str) -> str:
        """Make control tokens that a user wrote, such as an end of turn, tokenize as ordinary text."""
        return self._control_token.sub(_broken, text)

    def defuse_data(self, value: Any) -> Any:
        """The same for tools, calls and results, in which no marker or placeholder is meant as one."""
        return map_text(lambda text: self._marker.sub(_broken, text), value)

    def without_control_tokens(self, text: str, keep_those_in: str = "") -> str:
        return self._control_token.sub(lambda match: match[0] if match[0] in keep_those_in else "", text)

    def with_reasoning_apart(self, message: Message) -> Message:
        """Data may hold a reply's reasoning in its content, where a template that knows of reasoning would add more."""
        if not self._own_reasoning or message["role"] != "assistant" or THINK.closing not in message["content"]:
            return message
        reasoning, answer = THINK.split(message["content"])
        return message | {"content": answer, "reasoning_content": message.get("reasoning_content") or reasoning or ""}

    def _defused(self, message: Message) -> Message:
        message = self.with_reasoning_apart(message)
        safe = self.defuse_data(message)
        if reasoning := safe.pop("reasoning_content", None):
            safe |= {"reasoning_content": reasoning, "thinking": reasoning}  # the second is gpt-oss's name
        if message["role"] != "tool" and isinstance(message.get("content"), str):
            safe["content"] = self.defuse(message["content"])
        return safe

    def _apply(self, template: str | None, messages: list[Message], tools: list[Tool] | None, **options: Any) -> str:
        if not self.tokenizer.chat_template:
            raise InputError("The LLM's tokenizer has no chat template. Use an instruct model, or set chat_template.")
        options = {**self.template_kwargs, **options, "tools": tools or None, "chat_template": template}
        options["as_given"] = True  # a template that was exported for vLLM would add the model's defaults again
        given, for_reply = (
            self.markup.for_template(messages) if self.markup else messages,
            options.get("add_generation_prompt", False),
        )
        for keep_ids in (True, False):
            try:
                text = self.tokenizer.apply_chat_template(with_call_ids(given, keep_ids), tokenize=False, **options)
                return self.markup.from_template(text, messages, for_reply) if self.markup else text
            except (jinja2.TemplateError, TypeError) as error:
                refusal = error
        raise InputError(f"The chat template refuses this conversation: {refusal}") from refusal

    def _carries_tools(self, template: str | None) -> bool:
        try:
            text = self._apply(template, PROBE_TURNS, [PROBE_TOOL], add_generation_prompt=True, tool_listing="names")
        except InputError:
            return False
        return all(f"probe7{part}" in text for part in ("tool", "call", "result"))

    @functools.cached_property
    def carries_tools(self) -> bool:
        """Whether the tokenizer's template writes tools, calls and results."""
        return self._carries_tools(None)

    @functools.cached_property
    def _writes_every_call(self) -> bool:
        turn = PROBE_TURNS[1] | {"tool_calls": [_PROBE_CALL] * 2}
        return self._apply(self.tool_template, [QUESTION, turn], [PROBE_TOOL]).count("probe7call") > 1

    @functools.cached_property
    def tool_template(self) -> str | None:
        """Our template for conversations with tools, or None if the tokenizer's serves."""
        if not self.tokenizer.chat_template or self.carries_tools:
            return None
        if self.markup:
            raise InputError(f"The chat template of this {self.markup.family} model takes no tools or calls.")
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
            self.tokenizer.chat_template, self.tool_template, self.carries_tools = self.tool_template, None, True

    @property
    def has_our_template(self) -> bool:
        return HEADING in str(self.tokenizer.chat_template)

    def _dropped_role(self, template: str | None, messages: list[Message], has_tools: bool) -> str | None:
        """The role of a turn whose words the template leaves out, but for words beside a call, which many do."""
        if self.markup and self.markup.only_transcribes:
            return None  # `check` refuses those, and the probes of this package may pass
        shape = tuple((message["role"], len(message.get("tool_calls") or [])) for message in messages)
        if (key := (template or str(self.tokenizer.chat_template), shape, has_tools)) not in self._dropped_roles:
            probes: list[Message] = [
                {"role": role, "content": f"probe7turn{place}."}
                | ({"tool_calls": [_PROBE_CALL] * calls} if calls else {})
                for place, (role, calls) in enumerate(shape)
            ]
            wanted = [probe for probe in probes if "tool_calls" not in probe]
            try:
                text = self._apply(template, probes, [PROBE_TOOL] if has_tools else None)
                dropped = next((probe["role"] for probe in wanted if probe["content"] not in text), None)
            except InputError:  # the conversation itself gets the template's own message
                dropped = "system" if any(role == "system" for role, _ in shape[1:]) else None
            if len(self._dropped_roles) >= _SHAPES_KEPT:
                self._dropped_roles = {}
            self._dropped_roles[key] = dropped
            return dropped
        return self._dropped_roles.get(key)

    def render(
        self, messages: list[Message], tools: list[Tool] | None = None, for_reply: bool = True, **options: Any
    ) -> str:
        """`options` override the template's arguments."""
        template = self.tool_template if uses_tools(messages, tools) else None
        if any(len(message.get("tool_calls") or []) > 1 for message in messages) and not self._writes_every_call:
            raise InputError("The chat template writes only one call a turn. Give each call a turn of its own.")
        if self._dropped_role(template, messages, bool(tools)) == "system":
            messages = with_one_system_turn(messages)
        if role := self._dropped_role(template, messages, bool(tools)):
            raise InputError(f"The chat template would drop a turn of the role '{role}'. Change it, or chat_template.")
        safe = [self._defused(message) for message in messages]
        text = self._apply(template, safe, self.defuse_data(tools), add_generation_prompt=for_reply, **options)
        if re.search("[\ud800-\udfff]", text):  # JSON can spell one, and no tokenizer takes it
            raise InputError("The conversation holds half of a Unicode character.")
        return text

    def _encode_whole(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False) if text else []

    def _encode_following(self, text: str) -> list[int]:
        """SentencePiece puts a space before a text, so this one is tokenized behind a character that it can't join."""
        for anchor in ("\n", "0"):
            before, ids = self._encode_whole(anchor), self._encode_whole(anchor + text)
            if ids[: len(before)] == before:
                return ids[len(before) :]
        return self._encode_whole(text)

    def encode(self, text: str) -> list[int]:
        ids = []
        literal = as_literal(AUDIO_PLACEHOLDER)
        for stretch in text.replace(literal, literal.replace(TOKEN_BREAK, WORD_BREAK)).split(TOKEN_BREAK):
            first, *others = stretch.split(WORD_BREAK)
            ids += self._encode_whole(first) + [token for part in others for token in self._encode_following(part)]
        return ids

    def encode_continuation(self, text: str) -> list[int]:
        """The ids of text that follows other text, whose own ids are settled."""
        return self.encode(WORD_BREAK + text)

    def decode(self, ids: list[int]) -> str:
        """The reverse of `encode`: a marker that was only spelt out, in ordinary tokens, comes back defused."""
        pieces = []
        for is_marker, run in itertools.groupby(ids, self.markers.__contains__):
            if is_marker:
                pieces += [self.markers[token] for token in run]
            else:
                pieces.append(self.defuse_data(self.tokenizer.decode(list(run), clean_up_tokenization_spaces=False)))
        return "".join(pieces)

    def encode_with_audio(self, text: str) -> list[int]:
        """With one AUDIO_ID for each placeholder."""
        ids, *pieces = self.encode_around_audio(text)
        return ids + [token for piece in pieces for token in (AUDIO_ID, *piece)]

    def encode_around_audio(self, text: str) -> list[list[int]]:
        """The ids before, between and after the placeholders, each stretch tokenized on its own."""
        return [self.encode(piece) for piece in text.split(AUDIO_PLACEHOLDER)]
