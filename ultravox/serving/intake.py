"""Checks a request and reads its audio, away from the engine's thread, so that a refusal waits for no other request."""

import json
import secrets
from dataclasses import dataclass
from typing import Any

from ultravox.engine.generate.decoding import Decoding
from ultravox.model.chat.messages import (
    AUDIO_PLACEHOLDER,
    DEFAULT_PROMPT,
    Message,
    Tool,
    parameters_by_name,
    read_tools,
)
from ultravox.model.listening.notes import read_hot_words, uses_hints
from ultravox.model.request import default_prompt
from ultravox.model.steering.call_grammar import ANY_CALLS, CallCount
from ultravox.serving.audio_parts import Upload, decode, split_messages
from ultravox.serving.chat_session import ChatSession, decoding_of
from ultravox.serving.hearing import Clip
from ultravox.serving.refusals import Refusal
from ultravox.serving.request_forms import ChatRequest, TranscriptionRequest
from ultravox.serving.settings import ServerSettings

# More than any text averages, so a longer one need not be tokenized to be refused.
_MOST_CHARACTERS_A_TOKEN = 24
# Below this, dividing the scores overflows, and the choice is greedy anyway.
_LEAST_TEMPERATURE = 1e-5


@dataclass(frozen=True)
class TokenLimit:
    """`reply_tokens` is what a request itself asked for. The server's default only takes what room is left."""

    context_tokens: int
    reply_tokens: int | None = None

    def refusal(self, prompt_tokens: int | str) -> Refusal:
        reply = f" and max_tokens is {self.reply_tokens}" if self.reply_tokens else ""
        limit = f"a prompt and its reply may have {self.context_tokens} (max_context_tokens, or all that the LLM takes)"
        return Refusal(
            f"The prompt has {prompt_tokens} tokens{reply}, but {limit}.", "context_length_exceeded", "messages"
        )

    def room_after(self, prompt_tokens: int) -> int:
        if (room := self.context_tokens - prompt_tokens) < (self.reply_tokens or 1):
            raise self.refusal(prompt_tokens)
        return room


@dataclass(frozen=True)
class Ask:
    """A request that has passed every check."""

    turns: list[Message]
    tools: list[Tool] | None
    clips: list[Clip]
    decoding: Decoding
    limit: TokenLimit
    stops: list[str]
    streams: bool


def _allowed_calls(request: ChatRequest, tools: list[Tool] | None) -> tuple[list[Tool] | None, CallCount]:
    choice, most = request.tool_choice, None if request.parallel_tool_calls else 1
    if choice in ("auto", "none"):
        return tools, CallCount(0, most if choice == "auto" else 0) if tools else ANY_CALLS
    if not tools:
        raise Refusal("tool_choice asks for a call, but there are no tools.", param="tool_choice")
    if choice == "required":
        return tools, CallCount(1, most)
    function = choice.get("function") if isinstance(choice, dict) else None
    name = function.get("name") if isinstance(function, dict) else None
    if named := [tool for tool in tools if name == tool.get("function", tool)["name"]]:
        return named, CallCount(1, 1)
    forms = "auto, none, required or {type: function, function: {name}}"
    raise Refusal(
        f"tool_choice must be {forms}, naming one of: {', '.join(parameters_by_name(tools))}.", param="tool_choice"
    )


class Intake:
    """`session` has the model, and the system prompt and tools of a request that gives none."""

    def __init__(self, session: ChatSession, settings: ServerSettings) -> None:
        self._session, self._settings, self._processor = session, settings, session.processor
        self._config = session.processor.config
        self.context_tokens = min(
            settings.max_context_tokens, self._config.context_length or settings.max_context_tokens
        )

    def _options(self, request: ChatRequest) -> dict[str, Any]:
        """A top_p of 1 and a top_k of 0 or -1 cut nothing, so they do not turn sampling on."""
        own = request.model_dump(include={"temperature", "top_p", "top_k", "repetition_penalty", "constrain"})
        own["max_new_tokens"] = request.max_completion_tokens or request.max_tokens
        options = self._settings.generation_options | {name: value for name, value in own.items() if value is not None}
        if options["top_p"] == 0 or (options["temperature"] or 1) < _LEAST_TEMPERATURE:
            options["temperature"] = 0
        idle = {"top_p": options["top_p"] == 1, "top_k": (options["top_k"] or 0) < 1}
        return {name: None if idle.get(name) else value for name, value in options.items()}

    def _ask(self, request: ChatRequest, turns: list[Message], tools: list[Tool] | None, uploads: list[Upload]) -> Ask:
        if not any(turn["role"] == "system" for turn in turns):
            turns = [{"role": "system", "content": self._session.system_prompt}, *turns]
        if not (turns := [turn for turn in turns if turn["role"] != "system" or turn["content"]]):
            raise Refusal("messages has nothing to answer.", param="messages")
        limit = TokenLimit(self.context_tokens, request.max_completion_tokens or request.max_tokens)
        if len(json.dumps([turns, tools], ensure_ascii=False)) > _MOST_CHARACTERS_A_TOKEN * self.context_tokens:
            raise limit.refusal("too many")
        chat = self._processor.chat
        text_tokens = sum(map(len, chat.encode_around_audio(chat.render(turns, tools))))
        hot_words = self._session.hot_words if request.hot_words is None else read_hot_words(request.hot_words)
        hints = self._session.hints if request.hints is None else uses_hints(self._config, request.hints)
        waveforms = decode(uploads, self._settings.max_audio_duration_secs)
        limit.room_after(text_tokens + self._processor.estimated_tokens(waveforms))
        allowed, calls = _allowed_calls(request, tools)
        seed = next(one for one in (request.seed, self._settings.seed, secrets.randbits(62)) if one is not None)
        stop_ids = self._session.model.stop_ids
        decoding = decoding_of(self._processor, stop_ids, allowed, self._options(request), seed % 2**64, calls)
        clips = [Clip.of(waveform, hot_words, hints) for waveform in waveforms]
        return Ask(turns, tools, clips, decoding, limit, request.stop, request.stream)

    def chat(self, request: ChatRequest) -> Ask:
        turns, uploads = split_messages(request.messages, self._config)
        tools = self._session.tools if request.tools is None else read_tools(request.tools) or None
        return self._ask(request, turns, tools, uploads)

    def transcription(self, request: TranscriptionRequest, file: bytes) -> Ask:
        """A model that was trained to call tools, or to answer a bare clip, gets the usual prompt for a transcript."""
        prompt = default_prompt(self._config, 1)
        if self._config.default_tools or prompt.strip() == AUDIO_PLACEHOLDER:
            prompt = DEFAULT_PROMPT
        if (places := request.prompt.count(AUDIO_PLACEHOLDER)) > 1:
            raise Refusal(f"prompt may hold {AUDIO_PLACEHOLDER} once, as there is one file.", param="prompt")
        turns = [{"role": "user", "content": request.prompt if places else prompt}]
        shared = request.model_dump(include={"stream", "temperature", "hot_words", "hints"})
        return self._ask(ChatRequest(messages=turns, **shared), turns, None, [Upload("file", file)])
