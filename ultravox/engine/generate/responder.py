"""Generates replies to a batch of conversations."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ultravox.engine.forward.listening import HeardClip, guided, joined_vectors, listen, prompt_ids
from ultravox.engine.forward.runner import ModelRunner
from ultravox.engine.generate.decoding import Decoding
from ultravox.engine.generate.generation import generate
from ultravox.engine.generate.prompts import Prompts
from ultravox.model.audio.processor import UltravoxProcessor
from ultravox.model.chat.messages import DEFAULT_PROMPT, Message
from ultravox.model.chat.reply_reading import Reply
from ultravox.model.steering.call_constraint import CallConstraint
from ultravox.runtime.ranks import Ranks


@dataclass(frozen=True)
class Request:
    turns: list[Message]
    waveforms: list[np.ndarray] = field(default_factory=list)
    tools: list[Any] | None = None
    seed: tuple[int, ...] = (0,)
    hot_words: list[str] | None = None


@dataclass(frozen=True)
class Responder:
    """`lockstep` is the ranks that share a sharded model. They must all call this equally often."""

    runner: ModelRunner
    processor: UltravoxProcessor
    decoding: Decoding
    lockstep: Ranks | None = None
    hints: bool = True

    def _constraint(self, requests: list[Request]) -> CallConstraint | None:
        if not self.processor.config.constrain:
            return None
        return CallConstraint(self.processor.replies, [one.tools for one in requests], self.runner.model.stop_ids)

    def _listen(self, requests: list[Request]) -> list[list[HeardClip]]:
        clips = [clip for request in requests for clip in request.waveforms]
        terms = [request.hot_words or [] for request in requests for _ in request.waveforms]
        heard = iter(self.runner.gathered(lambda: listen(self.runner, self.processor, clips, terms, self.hints)))
        return [[next(heard) for _ in request.waveforms] for request in requests]

    def __call__(self, requests: list[Request]) -> list[Reply]:
        batch = list(requests)
        if self.lockstep and not any(request.waveforms for request in batch):
            # A sharded encoder must run on every rank.
            batch.append(Request([{"role": "user", "content": DEFAULT_PROMPT}], [np.zeros(1600, np.float32)]))
        if not batch:
            return []
        reader, guard, heard = self.processor.replies, self.processor.config.loop_guard_tokens, self._listen(batch)
        prompts = [reader.prompt(request.turns, request.tools) for request in batch]
        rows = [prompt_ids(self.processor, prompt.text, clips) for prompt, clips in zip(prompts, heard, strict=True)]
        inputs = Prompts(rows, joined_vectors(self.runner, [clip for clips in heard for clip in clips]))
        seeds = tuple(request.seed for request in batch)
        decoding = dataclasses.replace(self.decoding, seeds=seeds, constraint=self._constraint(batch))
        asked = [(request.turns, clips) for request, clips in zip(batch, heard, strict=True)]
        written = generate(self.runner, self.lockstep, inputs, guided(decoding, self.runner, self.processor, asked))
        replies = (reader.read(*pair, self.runner.model.stop_ids, guard) for pair in zip(written, prompts, strict=True))
        return [
            dataclasses.replace(
                reply, notes=tuple(one.note for one in clips), muted=tuple(not len(one.vectors) for one in clips)
            )
            for reply, clips in zip(replies, heard[: len(requests)], strict=False)
        ]
