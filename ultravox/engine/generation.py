"""Generates a batch of replies with a training root, which may be sharded.

On the packed forward the shared prompt is read once, nothing is padded, and a row leaves the batch when it ends.
"""

import functools
from typing import Any

import numpy as np
import torch

from ultravox.data.tokenization import AUDIO_ID, LOSS, TokenSequence
from ultravox.engine.decoding import Decoding, TokenChooser
from ultravox.engine.reply_attention import ReplyLayout
from ultravox.model.rounded_layers import rounding_once
from ultravox.runtime.ranks import Ranks
from ultravox.training.batching.batches import AudioChunk, Collator
from ultravox.training.objectives.root import TrainingRoot

# Dropping rows copies the cache, so ended rows ride along until they are this share of the batch.
_ENDED_SHARE = 0.125


def _prompts(inputs: Any) -> tuple[list[TokenSequence], list[AudioChunk]]:
    """The processor's padded output as rows that each predict one token."""
    ids, chunks = inputs["input_ids"].numpy().copy(), []
    if "audio_values" in inputs:
        columns = ("audio_values", "audio_lens", "audio_token_start_idx", "audio_token_len")
        owners = torch.repeat_interleave(inputs["audio_batch_size"])
        for row, values, length, start, count in zip(owners, *(inputs[name] for name in columns), strict=True):
            ids[row, start : start + count] = AUDIO_ID
            chunks.append(AudioChunk(values[:, :length]))
    rows = [np.append(row[mask], 0) for row, mask in zip(ids, inputs["attention_mask"].bool().numpy(), strict=True)]
    return [TokenSequence(row, np.append(np.zeros(len(row) - 1, np.int8), LOSS)) for row in rows], chunks


def _generate_packed(root: TrainingRoot, lockstep: Ranks | None, inputs: Any, decoding: Decoding) -> list[list[int]]:
    llm, (rows, chunks) = root.model.language_model, _prompts(inputs)
    layout = Collator(packed=True).lay_out(rows)
    attention = ReplyLayout(root.causal_layout(llm, layout), (layout.segments or [])[-len(rows) :])
    states = root.read(llm, layout, root.hear(*root.frames(chunks, run_encoder=False)), attention)
    stops, chooser = set(root.model.stop_ids), TokenChooser(decoding, root.model, states.device)
    written = states.new_zeros(len(rows), 0, dtype=torch.long)
    replies: list[list[int]] = [[] for _ in rows]
    running, ended = list(range(len(rows))), set()
    for length in range(1, decoding.max_new_tokens + 1):
        ids = chooser(written, root.head(llm)(states)).argmax(-1)
        written = torch.cat([written, ids[:, None]], dim=1)
        for row, token in zip(running, ids.tolist(), strict=True):
            if row not in ended:
                replies[row].append(token)
            if token in stops:
                ended.add(row)
        places = [place for place, row in enumerate(running) if row not in ended]
        if length == decoding.max_new_tokens or not any(lockstep.gather(places) if lockstep else [places]):
            break
        places = places or [0]  # a rank that is done must still run the sharded layers
        if len(places) <= (1 - _ENDED_SHARE) * len(running):
            running, ids, written = [running[place] for place in places], ids[places], written[places]
            attention.keep(places)
            chooser.keep(places)
        with root.model.precision_for(llm):
            embeddings = llm.get_input_embeddings()(ids[None]).to(root.model.dtype)
            states = root.run_packed(llm, embeddings, attention.advance()[None], attention)
    return replies


def _generate_padded(root: TrainingRoot, lockstep: Ranks | None, inputs: Any, decoding: Decoding) -> list[list[int]]:
    options: dict[str, Any] = {"max_new_tokens": decoding.max_new_tokens, "synced_gpus": lockstep is not None}
    chooser = TokenChooser(decoding, root.model, root.model.device, inputs["input_ids"].shape[1])
    with root.stock_attention():
        ids = root.model.generate(
            **inputs.to(root.model.device), **options, loop_guard_tokens=0, logits_processor=[chooser]
        )
    return ids[:, inputs["input_ids"].shape[1] :].tolist()


@torch.no_grad()
def generate(root: TrainingRoot, lockstep: Ranks | None, inputs: Any, decoding: Decoding) -> list[list[int]]:
    """Each row's new ids, with its stop token if it reached one. `lockstep` is the ranks that share a sharded root."""
    method = _generate_padded if root.family is None else _generate_packed
    with rounding_once(root.model.language_model):
        return root.gathered(functools.partial(method, root, lockstep, inputs, decoding))
