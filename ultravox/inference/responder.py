"""Generates replies to a batch of conversations."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ultravox.engine.decoding import Decoding
from ultravox.model.messages import DEFAULT_PROMPT, Message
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
    in_lockstep: bool = False

    def __call__(self, requests: list[Request]) -> list[str]:
        batch = list(requests)
        if self.in_lockstep and not any(request.waveforms for request in batch):
            # A sharded encoder must run on every rank.
            batch.append(Request([{"role": "user", "content": DEFAULT_PROMPT}], [np.zeros(1600, np.float32)]))
        if not batch:
            return []
        texts = [self.processor.chat.render(request.turns, request.tools) for request in batch]
        inputs = self.processor(texts, [clip for request in batch for clip in request.waveforms])
        replies = self.generate(inputs, dataclasses.replace(self.decoding, seeds=tuple(one.seed for one in batch)))
        return [self.processor.tokenizer.decode(ids, skip_special_tokens=True) for ids in replies[: len(requests)]]
