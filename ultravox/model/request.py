"""From a request to a prepared one, for the pipeline, the commands and the server alike.

This is the only place that applies a model's defaults, lays out a prompt, checks its length, and picks its stops and
steering. Training lays out its prompts with `spliced`, `clip_ids` and `check_tokens`.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from ultravox.model.audio.processor import UltravoxProcessor
from ultravox.model.audio.waveforms import SAMPLE_RATE
from ultravox.model.chat.chat_text import AUDIO_ID, ChatText
from ultravox.model.chat.messages import (
    AUDIO_PLACEHOLDER,
    DEFAULT_PROMPT,
    Message,
    Tool,
    check_placeholders,
    count_placeholders,
    listed_values,
    parameters_by_name,
    read_message,
)
from ultravox.model.chat.reply_reading import Prompt, Reply
from ultravox.model.input_errors import InputError
from ultravox.model.limits import Audio, ClipLimits
from ultravox.model.listening.heard_clips import AskedClip, HeardClip
from ultravox.model.listening.hint_config import Cue
from ultravox.model.listening.notes import check_hot_words, with_notes, with_typed_as_hints
from ultravox.model.network.config import UltravoxConfig
from ultravox.model.steering.call_constraint import CallConstraint, GrammarConstraint, JsonConstraint
from ultravox.model.steering.call_grammar import ANY_CALLS, CallCount
from ultravox.model.steering.ctc_guide import CtcGuide, CtcReader, check_guide
from ultravox.model.steering.loop_guard import LoopGuard
from ultravox.model.steering.penalties import RepetitionPenalty, TokenBiases
from ultravox.model.steering.protocol import Steering
from ultravox.model.steering.trust import HintTrust
from ultravox.model.tool_limits import ToolLimits


class TooLong(InputError):
    """A prompt that leaves its reply no room."""


@dataclass(frozen=True)
class Options:
    """How a reply is chosen. From `hints` to `max_turns`, None is the model's own way.

    Without `needs_all_tokens`, a reply takes what room its prompt leaves. `callable_tools` is those that a reply is
    held to, if they are fewer than its prompt lists.
    """

    hints: bool | None = None
    trust: float | None = None
    ctc_guide: float | None = None
    loop_guard_tokens: int | None = None
    constrain: bool | None = None
    min_confidence: float | None = None
    max_clip_secs: float | None = None
    max_turns: int | None = None
    max_new_tokens: int = 256
    needs_all_tokens: bool = False
    context_tokens: int | None = None
    stop_ids: Sequence[int] = ()
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    top_logprobs: int | None = None  # with None, no token's odds are kept
    json_schema: dict[str, Any] | None = None
    seed: tuple[int, ...] = (0,)
    calls: CallCount = ANY_CALLS
    callable_tools: list[Tool] | None = None

    def with_defaults(self, config: UltravoxConfig) -> "Options":
        if (self.hints or self.trust) and not config.hint_config:
            name = "hints" if self.hints else "trust"
            raise InputError(f"{name} is set, but this model was trained without hints. See hint_config.enabled.")
        check_guide(config, self.ctc_guide)
        if not 0 <= (self.min_confidence or 0) <= 1:
            raise InputError(f"min_confidence must be from 0 to 1, not {self.min_confidence:g}.")
        if self.max_turns is not None and self.max_turns < 1:
            raise InputError(f"max_turns must be at least 1, not {self.max_turns}.")
        own = {
            "hints": bool(config.hint_config),
            "trust": config.hint_config.trust if config.hint_config else 0.0,
            "ctc_guide": config.ctc_guide,
            "loop_guard_tokens": config.loop_guard_tokens,
            "constrain": config.constrain,
            "min_confidence": config.min_confidence,
            "temperature": 1.0 if self.top_p or self.top_k else 0.0,
        }
        unset: dict[str, Any] = {name: value for name, value in own.items() if getattr(self, name) is None}
        limit = min(filter(None, [self.context_tokens, config.context_length]), default=None)
        return replace(self, **unset, context_tokens=limit)


@dataclass(frozen=True)
class Request:
    """What a caller asks. `turns` and `tools` are as `read_messages` and `read_tools` give them.

    `prompt` is one more turn, which gets the clips that `turns` do not place. `system_prompt` is for turns that have
    none. For those two and `tools`, None is the way that the model was asked in training. `languages` and `context` are
    for Whisper, where the model has hints.
    """

    turns: list[Message] = field(default_factory=list)
    waveforms: Sequence[Audio] = ()
    prompt: str | None = None
    system_prompt: str | None = None
    tools: list[Tool] | None = None
    hot_words: Sequence[str] = ()
    languages: Sequence[str] = ()
    context: str = ""
    options: Options = field(default_factory=Options)


@dataclass(frozen=True)
class CheckedRequest:
    """A request with its defaults. It waits for its clips to be heard, as their notes are part of its prompt.

    If it `is_piece`, it asks for the transcript of the stretch of a long clip that begins `start` seconds in. Unless
    it `may_call`, its reply's calls are dropped. `notice` says which of the model's limits bore on it.
    """

    prompt: Prompt
    clips: list[AskedClip]
    options: Options
    constraint: GrammarConstraint | None
    is_piece: bool = False
    start: float = 0.0
    may_call: bool = True
    notice: str = ""

    @property
    def seconds(self) -> float:
        return sum(clip.seconds for clip in self.clips)


@dataclass(frozen=True)
class PreparedRequest:
    """All that generating needs. `marks` is the prompt's ids, with a clip's mark where each of `vectors` goes."""

    marks: list[int]
    vectors: torch.Tensor
    options: Options
    steering: Sequence[Steering] = ()
    prompt: Prompt = field(default_factory=lambda: Prompt([], None, ""))
    may_call: bool = True
    notice: str = ""
    hint: str | None = None

    @functools.cached_property
    def ids(self) -> np.ndarray:
        return np.array([max(mark, AUDIO_ID) for mark in self.marks])


def _for_clips(prompt: str, clips: int) -> str:
    return prompt.replace(AUDIO_PLACEHOLDER, " ".join([AUDIO_PLACEHOLDER] * clips))


def default_prompt(config: UltravoxConfig, clips: int = 1) -> str:
    return _for_clips(config.default_prompt or DEFAULT_PROMPT, clips)


def transcription_prompt(config: UltravoxConfig) -> str:
    """The model's own, unless it was trained to do something else with a clip."""
    return default_prompt(config) if config.transcribes else DEFAULT_PROMPT


def clips_to_transcribe(config: UltravoxConfig, turns: Sequence[Message]) -> int:
    """How many clips the last turn holds, if it asks for their transcript."""
    clips = (content := turns[-1]["content"]).count(AUDIO_PLACEHOLDER)
    return clips if content in (_for_clips(one, clips) for one in (DEFAULT_PROMPT, transcription_prompt(config))) else 0


def with_defaults(config: UltravoxConfig, request: Request) -> tuple[list[Message], list[Tool] | None]:
    """The turns and the tools. An empty system message, or an empty list of tools, turns that default off."""
    turns, prompt = list(request.turns), request.prompt
    if (unplaced := len(request.waveforms) - count_placeholders(turns)) > 0 and prompt is None:
        prompt = default_prompt(config, unplaced)
    if prompt is not None:
        turn = read_message({"role": "user", "content": prompt})
        ending = "" if count_placeholders([turn]) else f" {AUDIO_PLACEHOLDER}" * unplaced
        turns.append(turn | {"content": turn["content"] + ending})
    check_placeholders(count_placeholders(turns), len(request.waveforms))
    if not any(turn["role"] != "system" or turn["content"] for turn in turns):
        raise InputError("There is nothing to answer. Give audio, a prompt or turns.")
    system_prompt = config.default_system_prompt if request.system_prompt is None else request.system_prompt
    if system_prompt and not any(turn["role"] == "system" for turn in turns):
        turns.insert(0, {"role": "system", "content": system_prompt})
    if config.default_system_prompt != "":  # unless the model was trained with an empty one
        turns = [turn for turn in turns if turn["role"] != "system" or turn["content"]]
    return turns, (config.default_tools if request.tools is None else request.tools) or None


def clip_ids(chat: ChatText, mark: int, tokens: int, note: str) -> list[int]:
    """What stands for a clip: a place for each of its vectors, and then its note, which is tokenized on its own."""
    return [mark] * tokens + chat.encode(chat.defuse_data(note))


def spliced(ids: Sequence[int], clips: Sequence[list[int]]) -> list[int]:
    """`ids` with each AUDIO_ID replaced by the next of `clips`."""
    pending = iter(clips)
    return [one for token in ids for one in (next(pending) if token == AUDIO_ID else [token])]


def check_tokens(prompt_tokens: int, reply_tokens: int, limit: int | None) -> None:
    if limit and prompt_tokens + reply_tokens > limit:
        reply = f", max_tokens is {reply_tokens}" if reply_tokens > 1 else ""
        raise TooLong(f"The conversation is too long: it has {prompt_tokens} tokens{reply}, and the limit is {limit}.")


def _longest_reply(prompt_tokens: int, options: Options) -> int:
    wanted, limit = options.max_new_tokens, options.context_tokens
    check_tokens(prompt_tokens, wanted if options.needs_all_tokens else 1, limit)
    return min(wanted, limit - prompt_tokens) if limit else wanted


class Preparer:
    """Takes one model's requests: `check` each, hear its clips, `prepare` it, generate, and `read` the tokens."""

    def __init__(self, model: Any, processor: UltravoxProcessor) -> None:
        self.model, self.config, self.processor, self.chat = model, model.config, processor, processor.chat
        self._ctc = CtcReader(model, self.chat)
        # A published model's config does not name its template's end of turn.
        self._stop_ids = list(dict.fromkeys([*processor.replies.writer.stop_ids, *model.stop_ids]))

    def check(self, request: Request) -> Iterator[CheckedRequest]:
        """The request or, for a transcript of more than the model can follow, its pieces, as its audio is read.

        This refuses what can be refused without running the model, so that a fault costs no other request.
        """
        (turns, tools), options = with_defaults(self.config, request), request.options.with_defaults(self.config)
        request = replace(request, options=replace(options, stop_ids=options.stop_ids or self._stop_ids))
        limits = ClipLimits.of(self.config, options.max_clip_secs)
        if not (count := clips_to_transcribe(self.config, turns)):
            yield self._to_answer(request, turns, tools, limits)
            return
        # Earlier turns would only lead a transcript astray.
        system, asking = (
            [turn for turn in turns if turn["role"] == "system" and not count_placeholders([turn])],
            turns[-1],
        )
        clips = [limits.in_pieces(audio) for audio in request.waveforms[-count:]]
        firsts = [list(itertools.islice(pieces, 2)) for pieces in clips]
        if all(len(own) == 1 for own in firsts):
            yield self._checked(request, [*system, asking], tools, [own[0] for own in firsts])
            return
        alone = asking | {"content": asking["content"].replace(_for_clips(AUDIO_PLACEHOLDER, count), AUDIO_PLACEHOLDER)}
        samples = 0
        for piece in (piece for own, rest in zip(firsts, clips, strict=True) for piece in itertools.chain(own, rest)):
            checked = self._checked(request, [*system, alone], tools, [piece])
            yield replace(checked, is_piece=True, start=samples / SAMPLE_RATE)
            samples += len(piece)

    def _to_answer(
        self, request: Request, turns: list[Message], tools: list[Tool] | None, clip_limits: ClipLimits
    ) -> CheckedRequest:
        options, waveforms = request.options, list[np.ndarray]()
        limits = ToolLimits.of(self.config, options.max_turns)
        limits.check(tools)
        recent, clips = limits.recent(turns), iter(request.waveforms)
        for turn in turns:
            for audio in itertools.islice(clips, count_placeholders([turn])):
                if any(turn is kept for kept in recent):  # and no more is decoded once they cannot fit
                    waveforms.append(clip_limits.at_once(audio))
                    check_tokens(self.processor.estimated_tokens(waveforms), 1, options.context_tokens)
        may_call = turns[-1]["role"] != "tool" or limits.calls_after_results or bool(options.calls.least)
        notices = [limits.on_turns] * (len(recent) < len(turns)) + [limits.on_results] * (not may_call)
        return replace(self._checked(request, recent, tools, waveforms), may_call=may_call, notice=" ".join(notices))

    def _cue(self, request: Request, values: tuple[str, ...]) -> Cue:
        """A Whisper that is told of the model's own values is also told of the request's new ones."""
        hints, known = self.config.hint_config, set(listed_values(self.config.default_tools))
        new = [value.replace("_", " ") for value in values if value not in known] if hints and hints.context else []
        context = " ".join(filter(None, [", ".join(new) + "." if new and known else "", request.context]))
        return Cue(tuple(request.hot_words), tuple(request.languages), context, values)

    def _constraint(self, options: Options, tools: list[Tool] | None) -> GrammarConstraint | None:
        reader, tools = self.processor.replies, options.callable_tools or tools
        if options.json_schema is not None:
            if tools and options.calls.most != 0:
                raise InputError(
                    "A reply cannot be both JSON and a call. With response_format, set tool_choice to none."
                )
            return JsonConstraint(reader, options.json_schema, options.stop_ids)
        is_narrowed = options.calls != ANY_CALLS or options.callable_tools is not None
        if tools and (
            options.constrain or is_narrowed or any(tool.get("function", tool).get("strict") for tool in tools)
        ):
            return CallConstraint(reader, tools, options.stop_ids, options.calls)
        return None

    def _checked(
        self, request: Request, turns: list[Message], tools: list[Tool] | None, waveforms: list[np.ndarray]
    ) -> CheckedRequest:
        options = request.options
        if max(options.logit_bias, default=0) >= (self.config.vocab_size or 0):
            raise InputError(f"logit_bias names a token past the last, which is {(self.config.vocab_size or 0) - 1}.")
        values, listed = listed_values(tools), (tools and ToolLimits.of(self.config).by_heart) or tools
        # A model that knows its tools by heart gets the prompt that it learnt, and is held to those that are offered.
        if parameters_by_name(listed).keys() != parameters_by_name(tools).keys():
            options = replace(options, callable_tools=options.callable_tools or tools)
        prompt = self.processor.replies.prompt(with_typed_as_hints(self.config, turns, values), listed)
        prompt = replace(prompt, tools=tools)
        text_tokens = sum(map(len, self.chat.encode_around_audio(prompt.text)))
        _longest_reply(text_tokens + self.processor.estimated_tokens(waveforms), options)
        check_hot_words(self.config, request.hot_words)
        cue = self._cue(request, values)
        if options.hints and cue.languages:
            self.model.hint_decoder.check(cue)
        clips = [AskedClip.of(waveform, cue, bool(options.hints)) for waveform in waveforms]
        return CheckedRequest(prompt, clips, options, self._constraint(options, tools))

    def _steering(self, request: CheckedRequest, heard: Sequence[HeardClip], marks: list[int]) -> list[Steering]:
        options, stop_ids = request.options, list(request.options.stop_ids)
        steering: list[Steering] = []
        if options.repetition_penalty:
            steering.append(RepetitionPenalty(options.repetition_penalty, marks))
        if options.logit_bias or options.frequency_penalty or options.presence_penalty:
            steering.append(TokenBiases(options.logit_bias, options.frequency_penalty, options.presence_penalty))
        transcribed = heard[len(heard) - clips_to_transcribe(self.config, request.prompt.turns) :]
        if hint := " ".join(clip.transcript for clip in transcribed if clip.transcript):
            steering.append(HintTrust(self.chat.encode(self.chat.defuse_data(hint)), options.trust or 0, stop_ids))
        elif options.ctc_guide and [clip.transcript for clip in transcribed] == [None]:
            steering.append(CtcGuide(self._ctc, transcribed[0].vectors, options.ctc_guide, stop_ids))
        if request.constraint:
            steering.append(request.constraint)
        if options.loop_guard_tokens:
            steering.append(LoopGuard(options.loop_guard_tokens, stop_ids[0]))
        return steering

    def prepare(self, request: CheckedRequest, heard: Sequence[HeardClip]) -> PreparedRequest:
        clips = [
            clip_ids(self.chat, asked.mark, len(clip.vectors), clip.note)
            for asked, clip in zip(request.clips, heard, strict=True)
        ]
        marks = spliced(self.chat.encode_with_audio(request.prompt.text), clips)
        options = replace(request.options, max_new_tokens=_longest_reply(len(marks), request.options))
        none = torch.zeros(0, self.model.multi_modal_projector.text_width, dtype=self.model.dtype)
        vectors = torch.cat([clip.vectors for clip in heard]) if heard else none.to(self.model.device)
        text = with_notes(self.chat, request.prompt.text, [(clip.note, not len(clip.vectors)) for clip in heard])
        prompt = replace(request.prompt, text=text)
        steering, last = self._steering(request, heard, marks), count_placeholders(request.prompt.turns[-1:])
        hints = [clip.whispers_text for clip in heard[len(heard) - last :] if clip.whispers_text is not None]
        hint = " ".join(hints) if hints else None
        return PreparedRequest(marks, vectors, options, steering, prompt, request.may_call, request.notice, hint)

    def read(self, request: PreparedRequest, ids: list[int], logprob: float | None) -> Reply:
        """`ids` is all that was generated, and `logprob` the model's own log chance of them, before any steering.

        So a call that only the grammar made valid has a low confidence. With None, the reply must not need one.
        """
        options, limit = request.options, request.options.min_confidence or 0
        reply = self.processor.replies.read(ids, request.prompt, options.stop_ids, options.loop_guard_tokens or 0)
        # Further digits would depend on the rows beside it.
        confidence = None if logprob is None else round(math.exp(logprob), 4)
        reply = replace(reply, confidence=confidence, notice=request.notice, hint=request.hint)
        if not reply.calls or (request.may_call and (confidence or 0) >= limit):
            return reply
        kept = replace(reply, text=reply.words, calls=[])
        if not request.may_call:
            return kept
        notice = f"The call was withheld, as its confidence of {confidence:g} is under min_confidence, {limit:g}."
        return replace(kept, withheld=reply.calls, notice=f"{notice} {request.notice}".strip())

    def read_so_far(self, request: PreparedRequest, ids: list[int]) -> str:
        """What a reply that may go on is sure to begin with."""
        options = request.options
        ids = ids[: len(ids) - (ids[-1] in options.stop_ids)]
        return self.processor.replies.read_so_far(ids, request.prompt, options.loop_guard_tokens or 0)


def padded_inputs(model: Any, requests: Sequence[PreparedRequest]) -> dict[str, torch.Tensor]:
    """What the model's `generate_from` takes for a batch, padded on the left."""
    lengths = np.array([len(request.marks) for request in requests])
    ids = torch.from_numpy(np.stack([np.pad(one.ids, (lengths.max() - len(one.ids), 0)) for one in requests]))
    embeddings = model.embed_heard(ids, torch.cat([request.vectors for request in requests]))
    real = torch.from_numpy(np.arange(lengths.max(), 0, -1) <= lengths[:, None]).long()
    ids, real = (tensor.to(embeddings.device) for tensor in (ids.clamp(min=0), real))
    return {"input_ids": ids, "embeddings": embeddings, "attention_mask": real}
