"""Generates replies to a batch of conversations."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ultravox.engine.decoding import Decoding
from ultravox.model.call_constraint import CallConstraint
from ultravox.model.messages import DEFAULT_PROMPT, Message
from ultravox.model.reply_reading import Reply
from ultravox.model.ultravox_processing import UltravoxProcessor


@dataclass(frozen=True)
class Request:
    turns: list[Message]
    waveforms: list[np.ndarray] = field(default_factory=list)
    tools: list[Any] | None = None
    seed: tuple[int, ...] = (0,)


@dataclass(frozen=True)
class Responder:
    """`generate` turns the processor's output into each row's new ids.

    With `in_lockstep`, the model is sharded, and all ranks must call this equally often.
    """

    generate: Callable[[Any, Decoding], list[list[int]]]
    processor: UltravoxProcessor
    decoding: Decoding
    stop_ids: list[int]
    in_lockstep: bool = False

    def _constraint(self, requests: list[Request]) -> CallConstraint | None:
        if not self.processor.config.constrain:
            return None
        return CallConstraint(self.processor.replies, [request.tools for request in requests], self.stop_ids)

    def __call__(self, requests: list[Request]) -> list[Reply]:
        batch = list(requests)
        if self.in_lockstep and not any(request.waveforms for request in batch):
            # A sharded encoder must run on every rank.
            batch.append(Request([{"role": "user", "content": DEFAULT_PROMPT}], [np.zeros(1600, np.float32)]))
        if not batch:
            return []
        reader, guard = self.processor.replies, self.processor.config.loop_guard_tokens
        prompts = [reader.prompt(request.turns, request.tools) for request in batch]
        inputs = self.processor([one.text for one in prompts], [clip for one in batch for clip in one.waveforms])
        seeds = tuple(request.seed for request in batch)
        replies = self.generate(
            inputs, dataclasses.replace(self.decoding, seeds=seeds, constraint=self._constraint(batch))
        )
        return [reader.read(ids, prompt, self.stop_ids, guard) for ids, prompt in zip(replies, prompts, strict=True)][
            : len(requests)
        ]
