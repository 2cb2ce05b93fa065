"""Renders conversations and tokenizes them, the same way for training, evaluation and the pipeline."""

import re
from typing import Any

import jinja2

from .input_errors import InputError

AUDIO_PLACEHOLDER = "<|audio|>"
DEFAULT_PROMPT = f"Write down exactly what is said, and nothing else: {AUDIO_PLACEHOLDER}"
# A Unicode noncharacter. Text is tokenized apart on each side of it, so no control token can form across it.
TOKEN_BREAK = "\ufdd0"

Message = dict[str, Any]


def as_literal(text: str) -> str:
    """Keep a placeholder inside a transcript or other data from being taken for a clip."""
    return text.replace(AUDIO_PLACEHOLDER, AUDIO_PLACEHOLDER[0] + TOKEN_BREAK + AUDIO_PLACEHOLDER[1:])


def with_transcripts(turns: list[Message], transcripts: list[str]) -> list[Message]:
    """Each clip's transcript in its place, tokenized on its own, as distillation's teacher reads it."""
    pending, placeholder = iter(transcripts), re.compile(re.escape(AUDIO_PLACEHOLDER))
    return [
        turn | {"content": placeholder.sub(lambda _: TOKEN_BREAK + next(pending) + TOKEN_BREAK, turn["content"])}
        for turn in turns
    ]


def check_placeholders(placeholders: int, clips: int) -> None:
    if placeholders != clips:
        raise InputError(
            f"The prompt has {placeholders} {AUDIO_PLACEHOLDER} placeholder(s) for {clips} audio clip(s). "
            f"Write {AUDIO_PLACEHOLDER} once where each clip goes."
        )


class ChatText:
    def __init__(self, tokenizer: Any, template_kwargs: dict[str, Any] | None = None) -> None:
        self.tokenizer = tokenizer
        self.template_kwargs = {"enable_thinking": False, **(template_kwargs or {})}
        added = {index: token for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        self.control_ids = set(added) - {tokenizer.unk_token_id}
        names = sorted({token.content for token in added.values()} - {AUDIO_PLACEHOLDER}, key=len, reverse=True)
        self._control_token = re.compile("|".join(map(re.escape, names)) or "(?!)")

    def defuse(self, text: str) -> str:
        """Make control tokens that a user wrote, such as an end of turn, tokenize as ordinary text."""
        return self._control_token.sub(lambda match: match[0][0] + TOKEN_BREAK + match[0][1:], text)

    def render(self, messages: list[Message], tools: list[Any] | None = None, for_reply: bool = True) -> str:
        if not self.tokenizer.chat_template:
            raise InputError("The LLM's tokenizer has no chat template. Use an instruct model, or set chat_template.")
        safe = [
            {**message, "content": self.defuse(message["content"])}
            if isinstance(message.get("content"), str)
            else message
            for message in messages
        ]
        try:
            return self.tokenizer.apply_chat_template(
                safe, tools=tools, tokenize=False, add_generation_prompt=for_reply, **self.template_kwargs
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise InputError(f"The chat template refuses this conversation: {error}") from error

    def encode(self, text: str) -> list[int]:
        parts = text.split(TOKEN_BREAK)
        return [token for part in parts if part for token in self.tokenizer.encode(part, add_special_tokens=False)]

    def encode_around_audio(self, text: str) -> list[list[int]]:
        """The ids before, between and after the placeholders, each stretch tokenized on its own."""
        return [self.encode(piece) for piece in text.split(AUDIO_PLACEHOLDER)]
