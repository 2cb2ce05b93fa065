"""A conversation with a model. Each clip is encoded once, and the LLM's cache is kept between turns."""

import itertools
import json
import os
import queue
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from ultravox.inference.settings import ReplySettings
from ultravox.model.call_constraint import CallConstraint
from ultravox.model.input_errors import InputError
from ultravox.model.messages import Message, Tool, check_placeholders, count_placeholders, read_message, read_tools
from ultravox.model.reply_reading import Reply
from ultravox.model.request_reading import default_prompt, with_defaults
from ultravox.model.ultravox_model import UltravoxModel
from ultravox.model.ultravox_pipeline import sampling_options
from ultravox.model.ultravox_processing import UltravoxProcessor
from ultravox.runtime.hardware import choose_device, choose_dtype

_HEARD = -1


def load_model(source: str, device: str, data_type: str) -> tuple[UltravoxModel, UltravoxProcessor]:
    processor, place = UltravoxProcessor.from_pretrained(source), choose_device(device)
    return UltravoxModel.from_pretrained(source, dtype=choose_dtype(data_type, place), device_map=place), processor


def _with_json_calls(reply: Reply) -> str:
    calls = (json.dumps(call["function"], ensure_ascii=False) for call in reply.calls)
    return "\n".join(filter(None, [reply.words, *calls]))


class _TokenQueue:
    """A streamer for `generate`, to be read in another thread."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[list[int] | None] = queue.SimpleQueue()

    def put(self, ids: torch.Tensor) -> None:
        self._queue.put(ids.flatten().tolist())

    def end(self) -> None:
        self._queue.put(None)

    def __iter__(self) -> Iterator[int]:
        after_the_prompt = itertools.islice(iter(self._queue.get, None), 1, None)
        return itertools.chain.from_iterable(after_the_prompt)


class ChatSession:
    """A `system_prompt` or `tools` of None is the model's own. `last_reply` is the latest finished turn's."""

    def __init__(
        self,
        model: UltravoxModel,
        processor: UltravoxProcessor,
        system_prompt: str | None = None,
        tools: list[Tool] | None = None,
    ) -> None:
        self.model, self.processor = model, processor
        system_prompt = model.config.default_system_prompt if system_prompt is None else system_prompt
        self.turns: list[Message] = [{"role": "system", "content": system_prompt}] if system_prompt else []
        self.tools = with_defaults(model.config, [], tools)[1]
        self._system_prompt = system_prompt or ""
        self.last_reply: Reply | None = None
        self._heard: list[torch.Tensor] = []
        self._cache: Any = None
        self._cached_ids: list[int] = []

    def anew(self) -> "ChatSession":
        return ChatSession(self.model, self.processor, self._system_prompt, self.tools or [])

    @torch.no_grad()
    def _embed(self, text: str, heard: list[torch.Tensor]) -> tuple[list[int], torch.Tensor]:
        ids, *pieces = self.processor.chat.encode_around_audio(text)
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

    def _generation_options(self, given: dict[str, Any], prompt_length: int) -> dict[str, Any]:
        own = {name: getattr(self.model.config, name) for name in ("constrain", "loop_guard_tokens")}
        options = own | sampling_options(given)
        if options.pop("constrain"):
            constraint = CallConstraint(self.processor.replies, [self.tools], self.model.stop_ids, prompt_length)
            options["logits_processor"] = [constraint]
        return options

    def reply(
        self, content: str | None, waveforms: list[np.ndarray], role: str = "user", **given: Any
    ) -> Iterator[str]:
        """The reply, a piece at a time. Where there are tools, that is its words and then a line of JSON for each call.

        With no `content`, the clips get the model's default prompt. A turn that fails or is abandoned leaves the
        conversation as it was.
        """
        content = default_prompt(self.model.config, len(waveforms)) if content is None else content
        turn, reader = read_message({"role": role, "content": content}), self.processor.replies
        check_placeholders(count_placeholders([turn]), len(waveforms))
        prompt = reader.prompt([*self.turns, turn], self.tools)
        with torch.no_grad():
            heard = [*self._heard, *(torch.cat(self.model.hear(self.processor.features(one))) for one in waveforms)]
        ids, embeddings = self._embed(prompt.text, heard)
        options, streamer, abandoned = self._generation_options(given, len(ids)), _TokenQueue(), threading.Event()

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
                    **options,
                )
            except BaseException:
                streamer.end()
                raise

        new_ids, said, guard = [], "", options["loop_guard_tokens"]
        with ThreadPoolExecutor(1) as worker:
            generation = worker.submit(generate)
            try:
                for token in streamer:
                    new_ids.append(token)
                    sure = "" if token in self.model.stop_ids else reader.read_so_far(new_ids, prompt, guard)
                    if len(sure) > len(said):
                        yield sure[len(said) :]
                        said = sure
            finally:
                abandoned.set()
        # The last token was chosen, but not yet read.
        self._cache, self._cached_ids = generation.result().cache, ids + new_ids[:-1]
        self.last_reply = reply = reader.read(new_ids, prompt, self.model.stop_ids, guard)
        self.turns, self._heard = [*prompt.turns, reply.turn], heard
        whole, said = (_with_json_calls(reply), said.lstrip()) if self.tools and reply.calls else (reply.text, said)
        if rest := whole[len(said) :]:
            yield rest


def _tools(given: str) -> list[Tool]:
    try:
        return read_tools(given if given.lstrip().startswith("[") else Path(given).expanduser().read_text("utf-8-sig"))
    except (OSError, UnicodeError) as error:
        raise InputError(f"--tools is neither a JSON list nor a file that can be read: {error}") from error


def open_session(settings: ReplySettings) -> ChatSession:
    tools = None if settings.tools is None else _tools(settings.tools)
    model, processor = load_model(settings.model, settings.device, settings.data_type)
    session = ChatSession(model, processor, settings.system_prompt, tools)
    if settings.constrain and not session.tools:
        raise InputError("constrain holds calls to their tools' schemas, and there are none. Give --tools.")
    return session
