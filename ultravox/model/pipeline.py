"""The `transformers.pipeline` that answers audio with text."""

import dataclasses
import functools
import inspect
import itertools
import logging
import os
from typing import Any

import torch
import transformers

from ultravox.model.audio.processor import UltravoxProcessor
from ultravox.model.audio.waveforms import BLOCK_SECONDS, as_clips, stream_audio, to_waveform
from ultravox.model.chat.messages import carried_audio, is_audio_part, read_list, read_messages, read_tools
from ultravox.model.chat.reply_reading import Reply
from ultravox.model.input_errors import InputError
from ultravox.model.limits import Audio
from ultravox.model.listening.heard_clips import by_clip, listen_plainly
from ultravox.model.listening.notes import read_hot_words
from ultravox.model.network.composite import UltravoxModel
from ultravox.model.request import CheckedRequest, Options, PreparedRequest, Preparer, Request, padded_inputs
from ultravox.model.steering.protocol import steer_rows

# Named outright, as this code also runs from a saved folder.
log = logging.getLogger("ultravox.model")

_INPUT_KEYS = ("audio", "audios", "sampling_rate", "prompt", "turns", "tools", "hot_words")
# The pipeline samples with torch's own generator, and only the server sets the rest.
_NOT_PIPELINE_OPTIONS = (
    "seed",
    "stop_ids",
    "needs_all_tokens",
    "context_tokens",
    "calls",
    "callable_tools",
    "top_logprobs",
)


def clips_of(given: dict[str, Any]) -> list[Any]:
    if (audio := given.get("audios", given.get("audio"))) is not None:
        return as_clips(audio)
    contents = (turn.get("content") for turn in read_list(given.get("turns") or [], "turns") if isinstance(turn, dict))
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return [clip for part in parts if is_audio_part(part) and (clip := carried_audio(part))]


def _as_audio(clip: Any, sampling_rate: int | None) -> Audio:
    if isinstance(clip, str | os.PathLike | bytes):
        return functools.partial(stream_audio, clip, piece_seconds=BLOCK_SECONDS)
    return to_waveform(clip, sampling_rate)


def read_request(given: Any, **for_all: Any) -> Request:
    """One of the pipeline's inputs. A bare clip stands for a request with only that."""
    given = given if isinstance(given, dict) and not given.keys() & {"array", "bytes", "path"} else {"audio": given}
    if unknown := given.keys() - set(_INPUT_KEYS):
        raise InputError(f"Unknown input key '{min(unknown)}'. The keys are: {', '.join(_INPUT_KEYS)}.")
    given = for_all | {name: value for name, value in given.items() if value is not None}
    return Request(
        turns=read_messages(given.get("turns") or []),
        waveforms=[_as_audio(clip, given.get("sampling_rate")) for clip in clips_of(given)],
        prompt=given.get("prompt"),
        tools=None if given.get("tools") is None else read_tools(given["tools"]),
        hot_words=read_hot_words(given.get("hot_words")),
    )


def _take_options(arguments: dict[str, Any]) -> Options:
    """Leaves in `arguments` those that only transformers' `generate` knows."""
    names = arguments.keys() & {field.name for field in dataclasses.fields(Options)} - set(_NOT_PIPELINE_OPTIONS)
    if "generation_config" in arguments and (longest := arguments["generation_config"].max_new_tokens):
        arguments.setdefault("max_new_tokens", longest)
        names.add("max_new_tokens")
    if arguments.get("do_sample"):
        arguments.setdefault("temperature", 1.0)
        names.add("temperature")
    stops = arguments.pop("eos_token_id", ())
    own = {name: arguments.pop(name) for name in names}
    return Options(**own, stop_ids=[stops] if isinstance(stops, int) else stops)


def _generate_arguments(requests: list[PreparedRequest], given: dict[str, Any]) -> dict[str, Any]:
    options = requests[0].options
    own: dict[str, Any] = {"eos_token_id": list(options.stop_ids), "loop_guard_tokens": 0}
    if "max_length" not in given:
        own["max_new_tokens"] = max(request.options.max_new_tokens for request in requests)
    if not options.temperature:
        return own | given | ({"do_sample": False} if "do_sample" in given else {})
    # transformers would otherwise add its own top_k of 50.
    shaping = {"temperature": float(options.temperature), "top_k": options.top_k or 0, "top_p": options.top_p or 1.0}
    return own | {"do_sample": True} | shaping | given


class UltravoxPipeline(transformers.Pipeline):
    """Takes `{audio, sampling_rate, prompt, turns, tools, hot_words}` or a bare clip, or a list, and gives the reply.

    The reply is its text or, with `return_message=True`, a message in OpenAI's form with a `finish_reason` and a
    `confidence`.
    """

    _load_processor = True
    _load_tokenizer = False
    _load_feature_extractor = False
    _load_image_processor = False
    _load_video_processor = False
    model: UltravoxModel
    processor: UltravoxProcessor

    def __call__(self, inputs: Any, *args: Any, batch_size: int | None = None, **kwargs: Any) -> Any:
        given = {name: value for name, value in {**self._forward_params, **kwargs}.items() if value is not None}
        as_message, options = given.pop("return_message", False), _take_options(given)
        for_all = {name: given.pop(name, None) for name in ("tools", "hot_words")}
        listed, size = inputs if isinstance(inputs, list) else [inputs], batch_size or self._batch_size or 1
        requests = (dataclasses.replace(read_request(one, **for_all), options=options) for one in listed)
        pieces = ((place, piece) for place, one in enumerate(requests) for piece in self.preparer.check(one))
        # Each piece's replies, by request. There are several with num_return_sequences.
        written: list[list[list[Reply]]] = [[] for _ in listed]
        # Batches are made here because the stock collator cannot pad a varying number of audio chunks.
        while batch := list(itertools.islice(pieces, size)):
            generated = self._forward(self.preprocess([piece for _, piece in batch]), **given)
            read = self.postprocess(generated, with_confidence=as_message)
            for (place, _), own in zip(batch, by_clip(read, [len(read) // len(batch)] * len(batch)), strict=True):
                written[place].append(own)
        replies = [Reply.joined(sequence) for own in written for sequence in zip(*own, strict=True)]
        if not as_message and (cut := [place for place, reply in enumerate(replies) if reply.was_cut]):
            # Not a warning of Python's, which would be shown only once.
            log.warning(
                "The replies at %s were cut off, by max_new_tokens or as a loop. return_message=True tells.", cut
            )
        for place, reply in enumerate(replies):
            if reply.notice and not as_message:
                log.warning("The reply at %d: %s", place, reply.notice)
        answers = [reply.message if as_message else reply.text for reply in replies]
        return answers if isinstance(inputs, list) else answers[0]

    @functools.cached_property
    def preparer(self) -> Preparer:
        return Preparer(self.model, self.processor)

    def _sanitize_parameters(self, **kwargs: Any) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        return {}, kwargs, {}

    def preprocess(self, input_: list[CheckedRequest], **_: Any) -> list[PreparedRequest]:
        checked = input_
        heard = listen_plainly(self.model, self.processor, [clip for one in checked for clip in one.clips])
        return list(map(self.preparer.prepare, checked, by_clip(heard, (len(one.clips) for one in checked))))

    @torch.no_grad()
    def _forward(self, input_tensors: list[PreparedRequest], **given: Any) -> list[tuple[PreparedRequest, list[int]]]:
        requests, inputs = input_tensors, padded_inputs(self.model, input_tensors)
        length, arguments = inputs["input_ids"].shape[1], _generate_arguments(requests, given)
        if any(request.steering for request in requests):
            steer = functools.partial(steer_rows, [(one.steering, one.options.stop_ids) for one in requests], length)
            arguments["logits_processor"] = [*given.get("logits_processor", []), steer]
        written = self.model.generate_from(**inputs, **arguments)[:, length:].tolist()
        owners = [requests[row * len(requests) // len(written)] for row in range(len(written))]
        longest = (None if "max_length" in given else owner.options.max_new_tokens for owner in owners)
        return [(owner, ids[:most]) for owner, ids, most in zip(owners, written, longest, strict=True)]

    @torch.no_grad()
    def _logprob(self, request: PreparedRequest, ids: list[int]) -> float:
        """From a pass of its own, as `generate` gives scores only as its processors and its beams have left them."""
        ids = ids[: next((place + 1 for place, one in enumerate(ids) if one in request.options.stop_ids), len(ids))]
        inputs = padded_inputs(self.model, [dataclasses.replace(request, marks=request.marks + ids[:-1])])
        can_spare = "logits_to_keep" in inspect.signature(self.model.language_model.forward).parameters
        fewer = {"logits_to_keep": len(ids)} if can_spare else {}
        logits = self.model.forward_from(inputs["embeddings"], inputs["attention_mask"], **fewer).logits[0, -len(ids) :]
        return logits.float().log_softmax(1)[range(len(ids)), ids].sum().item()

    def postprocess(
        self, model_outputs: list[tuple[PreparedRequest, list[int]]], with_confidence: bool = False, **_: Any
    ) -> list[Reply]:
        replies = []
        for request, ids in model_outputs:
            is_needed = with_confidence or request.options.min_confidence
            replies.append(self.preparer.read(request, ids, self._logprob(request, ids) if is_needed else None))
        return replies
