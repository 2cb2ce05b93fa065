"""Checks a request and reads its audio, away from the engine's thread, so that a refusal waits for no other request."""

import json
from dataclasses import dataclass, fields, replace

from ultravox.model.chat.messages import AUDIO_PLACEHOLDER, Message, Tool, parameters_by_name, read_tools
from ultravox.model.listening.notes import read_hot_words
from ultravox.model.request import CheckedRequest, Options, Preparer, Request, TooLong, transcription_prompt
from ultravox.model.steering.call_grammar import CallCount
from ultravox.serving.audio_parts import Upload, decode, split_messages
from ultravox.serving.opening import seed_of
from ultravox.serving.refusals import Refusal
from ultravox.serving.request_forms import ChatRequest, TranscriptionRequest
from ultravox.serving.settings import ServerSettings

# More than any text averages, so a longer one need not be tokenized to be refused.
_MOST_CHARACTERS_A_TOKEN = 24
# Below this, dividing the scores overflows, and the choice is greedy anyway.
_LEAST_TEMPERATURE = 1e-5


@dataclass(frozen=True)
class Ask:
    """A request that has passed every check."""

    request: CheckedRequest
    stops: list[str]
    streams: bool


def _allowed_calls(form: ChatRequest, tools: list[Tool] | None) -> tuple[list[Tool] | None, CallCount]:
    choice, most = form.tool_choice, None if form.parallel_tool_calls else 1
    if choice in ("auto", "none"):
        return tools, CallCount(0, most if choice == "auto" else 0)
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
    """`opening` is what the server's flags say, for a request that does not."""

    def __init__(self, preparer: Preparer, opening: Request, settings: ServerSettings) -> None:
        self._preparer, self._opening, self._settings, self._config = preparer, opening, settings, preparer.config

    def _options(self, form: ChatRequest, tools: list[Tool] | None) -> Options:
        """A top_p of 1 and a top_k of 0 or -1 cut nothing, so they do not turn sampling on."""
        given = form.model_dump(include={field.name for field in fields(Options)} - {"seed"}, exclude_none=True)
        if longest := form.max_completion_tokens or form.max_tokens:
            given |= {"max_new_tokens": longest, "needs_all_tokens": True}
        given["callable_tools"], given["calls"] = _allowed_calls(form, tools)
        own = replace(self._opening.options, **given, seed=seed_of(form.seed, self._settings.seed))
        is_greedy = own.top_p == 0 or (own.temperature or 1) < _LEAST_TEMPERATURE
        return replace(
            own,
            temperature=0 if is_greedy else own.temperature,
            top_p=None if own.top_p == 1 else own.top_p,
            top_k=None if (own.top_k or 0) < 1 else own.top_k,
            context_tokens=self._settings.max_context_tokens,
        )

    def _ask(self, form: ChatRequest, turns: list[Message], tools: list[Tool] | None, uploads: list[Upload]) -> Ask:
        limit = self._settings.max_context_tokens
        if len(json.dumps([turns, tools], ensure_ascii=False)) > _MOST_CHARACTERS_A_TOKEN * limit:
            raise TooLong(f"The conversation is too long: it has far more than the limit of {limit} tokens.")
        request = replace(
            self._opening,
            turns=turns,
            tools=tools,
            options=self._options(form, self._config.default_tools if tools is None else tools),
            hot_words=self._opening.hot_words if form.hot_words is None else read_hot_words(form.hot_words),
            waveforms=decode(uploads, self._settings.max_audio_duration_secs),
        )
        return Ask(self._preparer.check(request), form.stop, form.stream)

    def chat(self, form: ChatRequest) -> Ask:
        turns, uploads = split_messages(form.messages, self._config)
        return self._ask(form, turns, self._opening.tools if form.tools is None else read_tools(form.tools), uploads)

    def transcription(self, form: TranscriptionRequest, file: bytes) -> Ask:
        if (places := form.prompt.count(AUDIO_PLACEHOLDER)) > 1:
            raise Refusal(f"prompt may hold {AUDIO_PLACEHOLDER} once, as there is one file.", param="prompt")
        turns = [{"role": "user", "content": form.prompt if places else transcription_prompt(self._config)}]
        shared = form.model_dump(include=set(ChatRequest.model_fields) - {"model"})
        return self._ask(ChatRequest(messages=turns, **shared), turns, [], [Upload("file", file)])
