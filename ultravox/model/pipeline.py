"""The `transformers.pipeline` that answers audio with text."""

from typing import Any

import torch
import transformers

from ultravox.model.audio.processor import UltravoxProcessor
from ultravox.model.audio.waveforms import to_waveform
from ultravox.model.chat.reply_reading import Prompt, Reply
from ultravox.model.listening.notes import is_muted, note_of, read_hot_words, uses_hints, with_notes
from ultravox.model.network.composite import UltravoxModel
from ultravox.model.request import as_request, clips_of, conversation_of
from ultravox.model.steering.call_constraint import CallConstraint
from ultravox.model.steering.ctc_guide import CtcGuide, is_guided
from ultravox.model.steering.trust import HintTrust


def sampling_options(options: dict[str, Any]) -> dict[str, Any]:
    """Generation arguments in which a temperature, top_p or top_k turns sampling on, and temperature 0 is greedy."""
    options = {name: value for name, value in options.items() if value is not None}
    shaping = options.keys() & {"temperature", "top_p", "top_k"}
    if options.get("temperature") == 0:
        return {name: value for name, value in options.items() if name not in shaping} | {"do_sample": False}
    # transformers would otherwise add its own top_k of 50.
    return {"do_sample": True, "top_k": 0, **options} if shaping else options


def _tokens_of(inputs: Any, clip: int) -> slice:
    """Where in its row a clip of the processor's output stands."""
    end = int(inputs["audio_num_chunks"][: clip + 1].sum())
    chunks = slice(end - int(inputs["audio_num_chunks"][clip]), end)
    start = int(inputs["audio_token_start_idx"][chunks][0])
    return slice(start, start + int(inputs["audio_token_len"][chunks].sum()))


class UltravoxPipeline(transformers.Pipeline):
    """Takes `{audio, sampling_rate, prompt, turns, tools, hot_words}` or a bare clip, or a list, and gives the reply.

    The reply is its text or, with `return_message=True`, a message in OpenAI's form with a `finish_reason`.
    """

    _load_processor = True
    _load_tokenizer = False
    _load_feature_extractor = False
    _load_image_processor = False
    _load_video_processor = False
    model: UltravoxModel
    processor: UltravoxProcessor

    def __call__(self, inputs: Any, *args: Any, batch_size: int | None = None, **kwargs: Any) -> Any:
        # Batches are made here because the stock collator cannot pad a varying number of audio chunks.
        size, options = batch_size or self._batch_size or 1, {**self._forward_params, **kwargs}
        as_message = options.pop("return_message", False)
        for_all = {name: options.pop(name, None) for name in ("tools", "hot_words")}
        requests = [as_request(one) for one in (inputs if isinstance(inputs, list) else [inputs])]
        requests = [one | {name: for_all[name] for name in for_all if one.get(name) is None} for one in requests]
        replies = [
            reply.message if as_message else reply.text
            for start in range(0, len(requests), size)
            for reply in self._answer(requests[start : start + size], options)
        ]
        return replies if isinstance(inputs, list) else replies[0]

    def _prompt(self, request: dict[str, Any]) -> Prompt:
        return self.processor.replies.prompt(*conversation_of(request, self.model.config))

    def _answer(self, requests: list[dict[str, Any]], options: dict[str, Any]) -> list[Reply]:
        config, stops = self.model.config, options.get("eos_token_id")
        own = {name: getattr(config, name) for name in ("constrain", "loop_guard_tokens") if options.get(name) is None}
        shared = {
            "prompts": [self._prompt(request) for request in requests],
            "stop_ids": [stops] if isinstance(stops, int) else stops or self.model.stop_ids,
            "loop_guard_tokens": (options | own)["loop_guard_tokens"],
        }
        forward = {name: value for name, value in (options | own | shared).items() if name != "hints"}
        return self.run_single(requests, {"hints": options.get("hints")}, forward, shared)

    def _sanitize_parameters(self, **kwargs: Any) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        return {}, kwargs, {}

    def preprocess(self, input_: list[Any], hints: bool | None = None, **_: Any) -> Any:
        requests, config = [as_request(one) for one in input_], self.model.config
        clips = [to_waveform(clip, request.get("sampling_rate")) for request in requests for clip in clips_of(request)]
        terms = [read_hot_words(request.get("hot_words")) for request in requests for _ in clips_of(request)]
        heard: list[Any] = [None] * len(clips)
        if uses_hints(config, hints):
            heard = self.model.hints(list(map(self.processor.features, clips)), terms)
        notes = [note_of(config, hint, own) for hint, own in zip(heard, terms, strict=True)]
        muted, texts, of_rows, guided, end = [is_muted(config, hint) for hint in heard], [], [], [], 0
        for request in requests:
            own = slice(end, end := end + len(clips_of(request)))
            texts.append(with_notes(self.processor.chat, self._prompt(request).text, notes[own], muted[own]))
            of_rows.append(heard[own])
            is_last_guided = is_guided(config, conversation_of(request, config)[0], heard[own])
            guided.append(muted[:end].count(False) - 1 if is_last_guided else None)
        audible = [clip for clip, is_out in zip(clips, muted, strict=True) if not is_out]
        inputs = self.processor(texts, audible, include_audio_num_chunks=True)
        if config.ctc_guide:
            inputs["guided"] = [None if clip is None else _tokens_of(inputs, clip) for clip in guided]
        inputs.pop("audio_num_chunks", None)
        return {**inputs, "hints": of_rows} if (config.hint_config or {}).get("trust") else inputs

    @torch.no_grad()
    def _forward(self, input_tensors: Any, prompts: list[Prompt], stop_ids: list[int], **options: Any) -> Any:
        ids, hints, guided = (input_tensors.pop(name, []) for name in ("input_ids", "hints", "guided"))
        embeddings, chat, length = self.model.take_embeddings(ids, input_tensors), self.processor.chat, ids.shape[1]
        width = self.model.multi_modal_projector.text_width
        heard = [own and embeddings[row, own, :width] for row, own in enumerate(guided)]
        steering: list[Any] = [
            HintTrust.of(self.model.config, chat, hints, stop_ids, length),
            CtcGuide.of(self.model, chat, heard, stop_ids, length),
        ]
        if options.pop("constrain"):
            steering.append(CallConstraint(self.processor.replies, [one.tools for one in prompts], stop_ids, length))
        options["logits_processor"] = [*(options.get("logits_processor") or []), *filter(None, steering)]
        return self.model.generate_from(ids, embeddings, **input_tensors, **sampling_options(options))[:, length:]

    def postprocess(
        self, model_outputs: Any, prompts: list[Prompt], stop_ids: list[int], loop_guard_tokens: int
    ) -> list[Reply]:
        each = len(model_outputs) // len(prompts)  # num_return_sequences
        return [
            self.processor.replies.read(ids, prompts[row // each], stop_ids, loop_guard_tokens)
            for row, ids in enumerate(model_outputs.tolist())
        ]
