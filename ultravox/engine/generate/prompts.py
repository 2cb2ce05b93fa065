"""Prompts as generation takes them, and the pass that reads them on the packed forward."""

import os
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ultravox.data.tokenization import AUDIO_ID
from ultravox.engine.forward.audio_packing import AudioChunk
from ultravox.engine.forward.packing import pack, shared_prefixes, to_continue
from ultravox.engine.forward.runner import ModelRunner
from ultravox.engine.forward.segments import Segment
from ultravox.engine.generate.reply_attention import ContinuedAttention, ReplyCache, causal_masks
from ultravox.engine.kernels.fixed_shapes import has_fixed_shapes


@dataclass(frozen=True)
class Prompts:
    """Each row's ids, with AUDIO_ID wherever the next vector of `heard` goes."""

    rows: list[np.ndarray]
    heard: torch.Tensor

    @classmethod
    def of(cls, runner: ModelRunner, inputs: Any) -> "Prompts":
        """From the processor's padded output."""
        ids, chunks = inputs["input_ids"].numpy().copy(), []
        if "audio_values" in inputs:
            columns = ("audio_values", "audio_lens", "audio_token_start_idx", "audio_token_len")
            owners = torch.repeat_interleave(inputs["audio_batch_size"])
            for row, values, length, start, count in zip(owners, *(inputs[name] for name in columns), strict=True):
                ids[row, start : start + count] = AUDIO_ID
                chunks.append(AudioChunk(values[:, :length]))
        rows = [row[mask] for row, mask in zip(ids, inputs["attention_mask"].bool().numpy(), strict=True)]
        return cls(rows, hear(runner, chunks))


@dataclass
class Memory:
    """The `ids` that one conversation has had read, and the cache that holds them."""

    ids: list[int] = field(default_factory=list)
    cache: Any = None

    def reusable(self, row: np.ndarray) -> int:
        """How many tokens `row` still begins with. A template may rewrite earlier replies."""
        return len(os.path.commonprefix([self.ids, row[:-1].tolist()]))


@torch.no_grad()
def hear(runner: ModelRunner, chunks: list[AudioChunk]) -> torch.Tensor:
    audio = runner.packer.lay_out(chunks)
    return runner.hear(runner.stacked_frames(audio), audio)


def embed(runner: ModelRunner, ids: np.ndarray, heard: torch.Tensor | None) -> torch.Tensor:
    places, audio_at = (
        runner.place(torch.from_numpy(one)) for one in (ids.clip(min=0), np.flatnonzero(ids == AUDIO_ID))
    )
    return runner.embed(runner.model.language_model, places, heard, audio_at)


def read_prompts(runner: ModelRunner, prompts: Prompts) -> tuple[torch.Tensor, ReplyCache]:
    """Each row's last hidden state, and the cache of what it has read. A prompt that rows share is read once."""
    llm, model, rows = runner.model.language_model, runner.model, prompts.rows
    fixed = has_fixed_shapes(model.device, model.dtype)
    layout, segments = pack(list(map(to_continue, rows)), shared_prefixes(rows), fixed)
    states, kept = runner.read_and_keep(llm, layout, prompts.heard)
    return states, ReplyCache(kept, segments, runner.windows(llm))


def read_on(runner: ModelRunner, prompts: Prompts, earlier: ReplyCache, known: int) -> tuple[torch.Tensor, ReplyCache]:
    """The same for one row, whose first `known` tokens are in the `earlier` cache."""
    llm, (row,) = runner.model.language_model, prompts.rows
    embeddings, columns = embed(runner, row[None], prompts.heard)[:, known:], runner.place(torch.arange(len(row)))
    windows = runner.windows(llm)
    masks = causal_masks(columns[known:], len(row), windows, embeddings.dtype)
    attentions = [
        ContinuedAttention(kept.to(embeddings.dtype), mask)
        for kept, mask in zip(earlier.first_tokens(known, len(row)), masks, strict=True)
    ]
    states = runner.run_packed(llm, embeddings, columns[None, known:], attentions)[-1:]
    return states, ReplyCache([attention.kept for attention in attentions], [Segment(0, len(row))], windows)
