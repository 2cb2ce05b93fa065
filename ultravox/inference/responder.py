"""Generates replies to a batch of conversations."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ultravox.model.chat_text import DEFAULT_PROMPT, Message
from ultravox.model.ultravox_model import UltravoxModel
from ultravox.model.ultravox_pipeline import sampling_options
from ultravox.model.ultravox_processing import UltravoxProcessor
from ultravox.runtime.hardware import choose_device, choose_dtype


@dataclass(frozen=True)
class Request:
    turns: list[Message]
    waveforms: list[np.ndarray] = field(default_factory=list)
    tools: list[Any] | None = None


@dataclass(frozen=True)
class Responder:
    """`generate` is the model's, or the sharded root's. With `in_lockstep`, all ranks must call this equally often."""

    generate: Callable[..., torch.Tensor]
    processor: UltravoxProcessor
    device: torch.device
    options: dict[str, Any]
    in_lockstep: bool = False

    @classmethod
    def load(cls, source: str, device: str = "auto", data_type: str = "auto") -> "Responder":
        processor, place = UltravoxProcessor.from_pretrained(source), choose_device(device)
        model = UltravoxModel.from_pretrained(source, dtype=choose_dtype(data_type, place), device_map=place)
        return cls(model.generate, processor, model.device, {})

    def __call__(self, requests: list[Request], **options: Any) -> list[str]:
        batch = list(requests)
        if self.in_lockstep and not any(request.waveforms for request in batch):
            # A sharded encoder must run on every rank.
            batch.append(Request([{"role": "user", "content": DEFAULT_PROMPT}], [np.zeros(1600, np.float32)]))
        if not batch:
            return []
        texts = [self.processor.chat.render(request.turns, request.tools) for request in batch]
        inputs = self.processor(texts, [clip for request in batch for clip in request.waveforms]).to(self.device)
        ids = self.generate(**inputs, **sampling_options(self.options | options), synced_gpus=self.in_lockstep)
        replies = ids[: len(requests), inputs["input_ids"].shape[1] :]
        return self.processor.tokenizer.batch_decode(replies, skip_special_tokens=True) if requests else []
