"""A conversation with a model. Each clip is encoded once, and the LLM's cache is kept between turns."""

import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
import transformers

from ultravox.model.input_errors import InputError
from ultravox.model.messages import Message, as_literal
from ultravox.model.ultravox_model import UltravoxModel
from ultravox.model.ultravox_pipeline import sampling_options
from ultravox.model.ultravox_processing import UltravoxProcessor
from ultravox.runtime.hardware import choose_device, choose_dtype

_HEARD = -1


def load_model(source: str, device: str, data_type: str) -> tuple[UltravoxModel, UltravoxProcessor]:
    processor, place = UltravoxProcessor.from_pretrained(source), choose_device(device)
    return UltravoxModel.from_pretrained(source, dtype=choose_dtype(data_type, place), device_map=place), processor


class ChatSession:
    def __init__(self, model: UltravoxModel, processor: UltravoxProcessor, system_prompt: str | None = None) -> None:
        self.model, self.processor = model, processor
        self.turns: list[Message] = [{"role": "system", "content": system_prompt}] if system_prompt else []
        self._heard: list[torch.Tensor] = []
        self._cache: Any = None
        self._cached_ids: list[int] = []

    @torch.no_grad()
    def _embed(self, turns: list[Message], heard: list[torch.Tensor]) -> tuple[list[int], torch.Tensor]:
        ids, *pieces = self.processor.chat.encode_around_audio(self.processor.chat.render(turns))
        for clip, piece in zip(heard, pieces, strict=True):
            ids += [_HEARD] * len(clip) + piece
        limit = self.model.config.context_length
        if limit and len(ids) >= limit:
            raise InputError(f"The conversation has {len(ids)} tokens, and the LLM takes {limit}. Start a new one.")
        places = torch.tensor([ids], device=self.model.device)
        embeddings = self.model.embed(places.clamp(min=0))
        if heard:
            embeddings[places == _HEARD] = torch.cat(heard).to(embeddings)
        return ids, embeddings

    def _take_cache(self, ids: list[int]) -> Any:
        """The cache of the tokens that `ids` still begins with. A template may rewrite earlier replies."""
        cache, self._cache = self._cache, None
        stale = len(self._cached_ids) - len(os.path.commonprefix([self._cached_ids, ids[:-1]]))
        if cache is not None and stale:
            if any(type(layer) is not transformers.DynamicLayer for layer in cache.layers):
                return None  # a sliding window or a recurrent state cannot be wound back
            cache.crop(-stale)
        return cache

    def reply(self, prompt: str, waveforms: list[np.ndarray], **options: Any) -> Iterator[str]:
        """The reply, a piece at a time. A turn that fails or is abandoned leaves the conversation as it was."""
        turns = [*self.turns, {"role": "user", "content": prompt}]
        with torch.no_grad():
            heard = [*self._heard, *(torch.cat(self.model.hear(self.processor.features(one))) for one in waveforms)]
        ids, embeddings = self._embed(turns, heard)
        streamer = transformers.TextIteratorStreamer(self.processor.tokenizer, True, skip_special_tokens=True)
        abandoned = threading.Event()

        def generate() -> Any:
            try:
                return self.model.generate_from(
                    torch.tensor([ids], device=embeddings.device).clamp(min=0),
                    embeddings,
                    attention_mask=torch.ones(1, len(ids), dtype=torch.long, device=embeddings.device),
                    cache=self._take_cache(ids),
                    streamer=streamer,
                    stopping_criteria=[lambda *_, **__: abandoned.is_set()],
                    return_dict_in_generate=True,
                    **sampling_options(options),
                )
            except BaseException:
                streamer.end()
                raise

        with ThreadPoolExecutor(1) as worker:
            generation = worker.submit(generate)
            try:
                yield from filter(None, streamer)
            finally:
                abandoned.set()
        output = generation.result()
        new_ids = output.sequences[0, len(ids) :].tolist()
        text = self.processor.tokenizer.decode(new_ids, skip_special_tokens=True)
        self.turns, self._heard = [*turns, {"role": "assistant", "content": as_literal(text)}], heard
        # The last token was chosen, but not yet read.
        self._cache, self._cached_ids = output.cache, ids + new_ids[:-1]
