"""The `transformers.pipeline` that answers audio with text."""

from typing import Any

import numpy as np
import transformers

from .input_errors import InputError
from .messages import AUDIO_PLACEHOLDER, DEFAULT_PROMPT, Message, check_placeholders

# Importing these makes transformers copy every file of the model into its module cache with this one.
from .ultravox_model import UltravoxModel
from .ultravox_processing import UltravoxProcessor
from .waveforms import to_waveform

_REQUEST_KEYS = ("audio", "audios", "sampling_rate", "prompt", "turns", "tools")


def sampling_options(options: dict[str, Any]) -> dict[str, Any]:
    """Generation arguments in which a temperature, top_p or top_k turns sampling on, and temperature 0 is greedy."""
    options = {name: value for name, value in options.items() if value is not None}
    shaping = options.keys() & {"temperature", "top_p", "top_k"}
    if options.get("temperature") == 0:
        return {name: value for name, value in options.items() if name not in shaping} | {"do_sample": False}
    # transformers would otherwise add its own top_k of 50.
    return {"do_sample": True, "top_k": 0, **options} if shaping else options


def read_request(request: Any) -> tuple[list[Message], list[np.ndarray]]:
    """The conversation and the 16 kHz clips of one pipeline input."""
    if not isinstance(request, dict) or request.keys() & {"array", "bytes", "path"}:
        request = {"audio": request}
    if unknown := request.keys() - set(_REQUEST_KEYS):
        raise InputError(f"Unknown input key '{min(unknown)}'. The keys are: {', '.join(_REQUEST_KEYS)}.")
    audio = request.get("audios", request.get("audio"))
    several = isinstance(audio, list | tuple) and not (audio and isinstance(audio[0], int | float))
    clips = [] if audio is None else audio if several else [audio]
    messages = list(request.get("turns") or [])
    placed = sum(str(message.get("content")).count(AUDIO_PLACEHOLDER) for message in messages)
    prompt = request.get("prompt")
    if prompt is None and len(clips) > placed:
        prompt = DEFAULT_PROMPT + f" {AUDIO_PLACEHOLDER}" * (len(clips) - placed - 1)
    if prompt is not None:
        messages.append({"role": "user", "content": prompt})
    if not messages:
        raise InputError("Give audio, a prompt or turns.")
    check_placeholders(placed + (prompt or "").count(AUDIO_PLACEHOLDER), len(clips))
    return messages, [to_waveform(clip, request.get("sampling_rate")) for clip in clips]


class UltravoxPipeline(transformers.Pipeline):
    """Takes `{audio, sampling_rate, prompt, turns, tools}` or a bare clip and gives the reply, or a list of each."""

    _load_processor = True
    _load_tokenizer = False
    _load_feature_extractor = False
    _load_image_processor = False
    _load_video_processor = False
    model: UltravoxModel
    processor: UltravoxProcessor

    def __call__(self, inputs: Any, *args: Any, batch_size: int | None = None, **kwargs: Any) -> Any:
        # Batches are made here because the stock collator cannot pad a varying number of audio chunks.
        requests = inputs if isinstance(inputs, list) else [inputs]
        size = batch_size or self._batch_size or 1
        options = {**self._forward_params, **kwargs}
        replies = [
            reply
            for start in range(0, len(requests), size)
            for reply in self.run_single(requests[start : start + size], {}, options, {})
        ]
        return replies if isinstance(inputs, list) else replies[0]

    def _sanitize_parameters(self, **kwargs: Any) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        return {}, kwargs, {}

    def preprocess(self, input_: list[Any], **_: Any) -> Any:
        texts, clips = [], []
        for request in input_:
            messages, waveforms = read_request(request)
            tools = request.get("tools") if isinstance(request, dict) else None
            texts.append(self.processor.chat.render(messages, tools))
            clips += waveforms
        return self.processor(texts, clips)

    def _forward(self, input_tensors: Any, **options: Any) -> Any:
        ids = self.model.generate(**input_tensors, **sampling_options(options))
        return ids[:, input_tensors["input_ids"].shape[1] :]

    def postprocess(self, model_outputs: Any, **_: Any) -> list[str]:
        return self.processor.tokenizer.batch_decode(model_outputs, skip_special_tokens=True)
