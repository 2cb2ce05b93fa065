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

from ultravox.data.tokenization import AUDIO_ID
from ultravox.engine.decoding import Decoding
from ultravox.engine.generation import Dialogue, generate
from ultravox.engine.loading import load_runner
from ultravox.engine.prompts import Memory, Prompts, hear
from ultravox.engine.runner import ModelRunner
from ultravox.inference.settings import ReplySettings
from ultravox.model.call_constraint import CallConstraint
from ultravox.model.input_errors import InputError
from ultravox.model.messages import Message, Tool, check_placeholders, count_placeholders, read_message, read_tools
from ultravox.model.reply_reading import Reply
from ultravox.model.request_reading import default_prompt, with_defaults
from ultravox.model.ultravox_pipeline import sampling_options
from ultravox.model.ultravox_processing import UltravoxProcessor
from ultravox.model.wandb_artifacts import local_source
from ultravox.runtime.hardware import choose_device, choose_dtype


def load_model(source: str, device: str, data_type: str) -> tuple[ModelRunner, UltravoxProcessor]:
    source, place = local_source(source), choose_device(device)
    processor = UltravoxProcessor.from_pretrained(source)
    processor.config.dtype = choose_dtype(data_type, place)
    return load_runner(processor.config, source, torch.device(place)), processor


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
    ) -> None:
        self.runner, self.model, self.processor = runner, runner.model, processor
        system_prompt = self.model.config.default_system_prompt if system_prompt is None else system_prompt
        self.turns: list[Message] = [{"role": "system", "content": system_prompt}] if system_prompt else []
        self.tools = with_defaults(self.model.config, [], tools)[1]
        self._system_prompt = system_prompt or ""
        self.last_reply: Reply | None = None
        self._heard: list[torch.Tensor] = []
        self._memory = Memory()

    def anew(self) -> "ChatSession":
        return ChatSession(self.runner, self.processor, self._system_prompt, self.tools or [])

    def _prompts(self, text: str, heard: list[torch.Tensor]) -> Prompts:
        ids, *pieces = self.processor.chat.encode_around_audio(text)
        for clip, piece in zip(heard, pieces, strict=True):
            ids += [AUDIO_ID] * len(clip) + piece
        limit = self.model.config.context_length
        if limit and len(ids) >= limit:
            raise InputError(f"The conversation has {len(ids)} tokens, and the LLM takes {limit}. Start a new one.")
        return Prompts([np.array(ids)], torch.cat(heard) if heard else hear(self.runner, []))

    def _decoding(self, given: dict[str, Any]) -> Decoding:
        own = {name: getattr(self.model.config, name) for name in ("constrain", "loop_guard_tokens")}
        options: dict[str, Any] = own | {"max_new_tokens": 256, "temperature": 1.0} | sampling_options(given)
        if not options.pop("do_sample", False):
            options["temperature"] = 0.0
        if options.pop("constrain"):
            options["constraint"] = CallConstraint(self.processor.replies, [self.tools], self.model.stop_ids)
        return Decoding(**options, seeds=((int(torch.randint(2**62, ())),),))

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
        clips = (self.runner.packer.chunks(self.processor, waveform) for waveform in waveforms)
        heard = [*self._heard, *(hear(self.runner, chunks) for chunks in clips)]
        prompts, decoding = self._prompts(prompt.text, heard), self._decoding(given)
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
    runner, processor = load_model(settings.model, settings.device, settings.data_type)
    session = ChatSession(runner, processor, settings.system_prompt, tools)
    if settings.constrain and not session.tools:
        raise InputError("constrain holds calls to their tools' schemas, and there are none. Give --tools.")
    return session
