"""Checks a request and reads its audio, away from the engine's thread, so that a refusal waits for no other request."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from typing import Any

from ultravox.evaluation.references.transcriber import whisper_language
from ultravox.model.chat.messages import AUDIO_PLACEHOLDER, Message, Tool, parameters_by_name, read_tools
from ultravox.model.listening.notes import read_hot_words
from ultravox.model.network.encoders import WHISPER
from ultravox.model.request import CheckedRequest, Options, Preparer, Request, TooLong, transcription_prompt
from ultravox.model.steering.call_grammar import CallCount
from ultravox.serving.audio_parts import Upload, as_audio, split_messages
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
    """A request whose first piece has passed every check. `ignored` names fields that cannot bear on this model.

    With `from_whisper`, the reply is the transcript that the clip is heard with, and the LLM does not run.
    """

    pieces: Iterator[CheckedRequest]
    streams: bool
    stops: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    from_whisper: bool = False


def _allowed_calls(form: ChatRequest, tools: list[Tool] | None) -> tuple[list[Tool] | None, CallCount]:
    choice, most = form.tool_choice, None if form.parallel_tool_calls else 1
    if choice in ("auto", "none"):
        return None, CallCount(0, most if choice == "auto" else 0)
    if not tools:
        raise Refusal("tool_choice asks for a call, but there are no tools.", param="tool_choice")
    if isinstance(choice, str):
        return None, CallCount(1, most)
    names, calls = {choice.function.name} if choice.function else set(), CallCount(1, 1)
    if allowed := choice.allowed_tools:
        names, calls = {tool.function.name for tool in allowed.tools}, CallCount(int(allowed.mode == "required"), most)
    if not names or not names <= parameters_by_name(tools).keys():
        raise Refusal(
            f"tool_choice must name tools among: {', '.join(parameters_by_name(tools))}.", param="tool_choice"
        )
    return [tool for tool in tools if tool.get("function", tool)["name"] in names], calls


class Intake:
    """`opening` is what the server's flags say, for a request that does not."""

    def __init__(self, preparer: Preparer, opening: Request, settings: ServerSettings) -> None:
        self._preparer, self._opening, self._settings, self._config = preparer, opening, settings, preparer.config

    def _options(self, form: ChatRequest | TranscriptionRequest, **more: Any) -> Options:
        """A top_p of 1 and a top_k of 0 or -1 cut nothing, so they do not turn sampling on."""
        given = form.model_dump(include={one.name for one in fields(Options)}, exclude_none=True) | more
        given["seed"] = seed_of(given.get("seed"), self._settings.seed)
        own = replace(self._opening.options, **given)
        is_greedy = own.top_p == 0 or (own.temperature or 1) < _LEAST_TEMPERATURE
        return replace(
            own,
            temperature=0 if is_greedy else own.temperature,
            top_p=None if own.top_p == 1 else own.top_p,
            top_k=None if (own.top_k or 0) < 1 else own.top_k,
            context_tokens=self._settings.max_context_tokens,
        )

    def _pieces(
        self, turns: list[Message], uploads: list[Upload], hot_words: Any, **more: Any
    ) -> Iterator[CheckedRequest]:
        limit = self._settings.max_context_tokens
        if len(json.dumps([turns, more["tools"]], ensure_ascii=False)) > _MOST_CHARACTERS_A_TOKEN * limit:
            raise TooLong(f"The conversation is too long: it has far more than the limit of {limit} tokens.")
        terms = self._opening.hot_words if hot_words is None else read_hot_words(hot_words)
        waveforms = as_audio(uploads, self._settings.max_audio_duration_secs)
        pieces = self._preparer.check(replace(self._opening, turns=turns, waveforms=waveforms, hot_words=terms, **more))
        return itertools.chain([next(pieces)], pieces)

    def chat(self, form: ChatRequest) -> Ask:
        turns, uploads = split_messages(form.messages, self._config)
        tools, own = self._opening.tools if form.tools is None else read_tools(form.tools), dict[str, Any]()
        own["callable_tools"], own["calls"] = _allowed_calls(
            form, self._config.default_tools if tools is None else tools
        )
        if longest := form.max_completion_tokens or form.max_tokens:
            own |= {"max_new_tokens": longest, "needs_all_tokens": True}
        if form.top_logprobs and not form.logprobs:
            raise Refusal("top_logprobs needs logprobs to be true.", param="top_logprobs")
        own["top_logprobs"] = form.top_logprobs if form.logprobs else None
        if (wanted := form.response_format).type != "text":
            own["json_schema"] = wanted.json_schema.schema_ if wanted.json_schema else {"type": "object"}
        thinks = self._preparer.chat.thinks
        if form.reasoning_effort and (form.reasoning_effort not in ("none", "minimal")) != thinks:
            message = f"reasoning_effort: This model {'always' if thinks else 'never'} reasons before it answers."
            raise Refusal(f"{message} Its chat_template_kwargs.enable_thinking decides that.", param="reasoning_effort")
        unused = {"reasoning_effort": thinks and form.reasoning_effort, "verbosity": form.verbosity != "medium"}
        pieces = self._pieces(turns, uploads, form.hot_words, tools=tools, options=self._options(form, **own))
        return Ask(pieces, form.stream, form.stop, [name for name in unused if unused[name]])

    def transcription(self, form: TranscriptionRequest, file: bytes) -> Ask:
        config = self._config
        if (places := form.prompt.count(AUDIO_PLACEHOLDER)) > 1:
            raise Refusal(f"prompt may hold {AUDIO_PLACEHOLDER} once, as there is one file.", param="prompt")
        if form.stream and form.response_format not in ("json", "text"):
            raise Refusal(f"A stream cannot be {form.response_format}. Ask for json or text.", param="response_format")
        options = self._options(
            form, top_logprobs=0 if form.include or form.response_format == "verbose_json" else None
        )
        has_hints = options.with_defaults(config).hints
        has_whisper = has_hints and config.audio_config.model_type == WHISPER
        from_whisper = bool(has_hints and not places and not config.transcribes)
        # An LLM that is as it was published can still be asked for a transcript. A tuned one has unlearnt that.
        is_tuned = any(name.startswith("language_model") for name in self._preparer.model.brought_names)
        if (config.default_tools or is_tuned) and not (config.transcribes or from_whisper or places):
            message = "This model was trained to call tools or to answer, and has no hints to transcribe by."
            raise Refusal(
                f"{message} To ask it all the same, give a prompt with {AUDIO_PLACEHOLDER}.", "not_a_transcriber"
            )
        if from_whisper and form.include:
            raise Refusal("This model's transcripts are Whisper's own, which have no logprobs.", param="include")
        codes = [
            whisper_language(one.replace("_", "-").partition("-")[0]) for one in (form.language, *form.languages) if one
        ]
        cues = {"languages": codes, "context": "" if places else form.prompt}
        terms = [*read_hot_words(form.hot_words), *form.keywords] or None
        turns = [{"role": "user", "content": form.prompt if places else transcription_prompt(config)}]
        if from_whisper:  # the limits are then Whisper's
            options = replace(options, max_clip_secs=options.max_clip_secs or config.longest_chunk_secs)
        pieces = self._pieces(turns, [Upload("file", file)], terms, tools=[], options=options, **cues)
        # Applications send these as a matter of course, so refusing them would shut those out.
        unused = {"language": form.language, "languages": form.languages, "prompt": cues["context"]}
        return Ask(pieces, form.stream, [], [name for name in unused if unused[name] and not has_whisper], from_whisper)
