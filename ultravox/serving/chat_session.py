"""A conversation with a model. Each clip is encoded once, and the LLM's cache is kept between turns."""

import json
import queue
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ultravox.engine.forward.listening import HeardClip, guided, joined_vectors, listen, prompt_ids
from ultravox.engine.forward.runner import ModelRunner
from ultravox.engine.generate.decoding import Decoding
from ultravox.engine.generate.generation import Dialogue, generate
from ultravox.engine.generate.prompts import Memory, Prompts
from ultravox.engine.loading.loader import load_runner
from ultravox.model.audio.processor import UltravoxProcessor
from ultravox.model.chat.messages import Message, Tool, check_placeholders, count_placeholders, read_message, read_tools
from ultravox.model.chat.reply_reading import Reply
from ultravox.model.input_errors import InputError
from ultravox.model.listening.notes import read_hot_words, uses_hints
from ultravox.model.pipeline import sampling_options
from ultravox.model.request import default_prompt, with_defaults
from ultravox.model.steering.call_constraint import CallConstraint
from ultravox.model.steering.call_grammar import ANY_CALLS, CallCount
from ultravox.model.weights.wandb_artifacts import local_source
from ultravox.runtime.hardware import choose_device, choose_dtype
from ultravox.serving.reply_settings import ReplySettings


def load_model(source: str, device: str, data_type: str) -> tuple[ModelRunner, UltravoxProcessor]:
    source, place = local_source(source), choose_device(device)
    processor = UltravoxProcessor.from_pretrained(source)
    processor.config.dtype = choose_dtype(data_type, place)
    return load_runner(processor.config, source, torch.device(place)), processor


def decoding_of(
    processor: UltravoxProcessor,
    stop_ids: list[int],
    tools: list[Tool] | None,
    given: dict[str, Any],
    seed: int,
    calls: CallCount = ANY_CALLS,
) -> Decoding:
    """For one reply. `given` is as `ReplySettings.generation_options`, where None leaves the model's own way."""
    own = {name: getattr(processor.config, name) for name in ("constrain", "loop_guard_tokens")}
    options: dict[str, Any] = own | {"max_new_tokens": 256, "temperature": 1.0} | sampling_options(given)
    if not options.pop("do_sample", False):
        options["temperature"] = 0.0
    if options.pop("constrain") or calls != ANY_CALLS:
        options["constraint"] = CallConstraint(processor.replies, [tools], stop_ids, calls=calls)
    return Decoding(**options, seeds=((seed,),))


def _with_json_calls(reply: Reply) -> str:
    calls = (json.dumps(call["function"], ensure_ascii=False) for call in reply.calls)
    return "\n".join(filter(None, [reply.words, *calls]))


class ChatSession:
    """A `system_prompt` or `tools` of None is the model's own. `last_reply` is the latest finished turn's."""

    def __init__(
        self,
        runner: ModelRunner,
        processor: UltravoxProcessor,
        system_prompt: str | None = None,
        tools: list[Tool] | None = None,
        hot_words: list[str] | None = None,
        hints: bool | None = None,
    ) -> None:
        self.runner, self.model, self.processor = runner, runner.model, processor
        system_prompt = self.model.config.default_system_prompt if system_prompt is None else system_prompt
        self.turns: list[Message] = [{"role": "system", "content": system_prompt}] if system_prompt else []
        self.tools = with_defaults(self.model.config, [], tools)[1]
        self.system_prompt = system_prompt or ""
        self.hot_words, self.hints = read_hot_words(hot_words), uses_hints(self.model.config, hints)
        self.last_reply: Reply | None = None
        self._heard: list[HeardClip] = []
        self._memory = Memory()

    def anew(self) -> "ChatSession":
        return ChatSession(
            self.runner, self.processor, self.system_prompt, self.tools or [], self.hot_words, self.hints
        )

    def _prompts(self, text: str, heard: list[HeardClip]) -> Prompts:
        ids = prompt_ids(self.processor, text, heard)
        limit = self.model.config.context_length
        if limit and len(ids) >= limit:
            raise InputError(f"The conversation has {len(ids)} tokens, and the LLM takes {limit}. Start a new one.")
        return Prompts([ids], joined_vectors(self.runner, heard))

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
        heard = self._heard + listen(
            self.runner, self.processor, waveforms, [self.hot_words] * len(waveforms), self.hints
        )
        prompts = self._prompts(prompt.text, heard)
        decoding = decoding_of(self.processor, self.model.stop_ids, self.tools, given, int(torch.randint(2**62, ())))
        decoding = guided(decoding, self.runner, self.processor, [([turn], heard)])
        memory, self._memory = self._memory, Memory()
        tokens: queue.SimpleQueue[int | None] = queue.SimpleQueue()
        abandoned = threading.Event()

        def listener(token: int) -> bool:
            tokens.put(token)
            return abandoned.is_set()

        new_ids, said, guard = [], "", decoding.loop_guard_tokens or 0
        with ThreadPoolExecutor(1) as worker:
            generation = worker.submit(generate, self.runner, None, prompts, decoding, Dialogue(memory, listener))
            generation.add_done_callback(lambda _: tokens.put(None))
            try:
                for token in iter(tokens.get, None):
                    new_ids.append(token)
                    sure = "" if token in self.model.stop_ids else reader.read_so_far(new_ids, prompt, guard)
                    if len(sure) > len(said):
                        yield sure[len(said) :]
                        said = sure
            finally:
                abandoned.set()
        generation.result()
        self._memory = memory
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
    hot_words = read_hot_words("\n".join(settings.hot_words))
    runner, processor = load_model(settings.model, settings.device, settings.data_type)
    session = ChatSession(runner, processor, settings.system_prompt, tools, hot_words, settings.hints)
    if settings.constrain and not session.tools:
        raise InputError("constrain holds calls to their tools' schemas, and there are none. Give --tools.")
    return session
