"""Generates a batch of replies with a runner, which may be sharded. Every command that answers audio calls this."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers

from ultravox.data.tokenization import AUDIO_ID
from ultravox.engine.forward.llm_families import is_dense
from ultravox.engine.forward.runner import ModelRunner
from ultravox.engine.generate.decoding import Decoding, TokenChooser
from ultravox.engine.generate.prompts import Memory, Prompts, embed, read_on, read_prompts
from ultravox.engine.generate.replayed_step import ReplayedStep
from ultravox.engine.generate.reply_attention import ReplyCache
from ultravox.model.weights.rounded_layers import rounding_once
from ultravox.runtime.ranks import Ranks

# Dropping rows copies the cache, so ended rows ride along until they are this share of the batch.
_ENDED_SHARE = 0.125


@dataclass(frozen=True)
class Dialogue:
    """For a batch of one row. `listener` hears each token, and returns whether to stop. `memory` is updated."""

    memory: Memory
    listener: Callable[[int], bool]


def _step(runner: ModelRunner, cache: ReplyCache, ids: torch.Tensor) -> torch.Tensor:
    """Reads one token of each row, and scores the next. It never waits for the device, so a graph can replay it."""
    llm, (positions, attentions) = runner.model.language_model, cache.attentions()
    states = runner.run_packed(llm, runner.embed(llm, ids[None]), positions[None], attentions)
    cache.column += 1
    return runner.head(llm)(states)


def _left_padded(prompts: Prompts) -> tuple[np.ndarray, np.ndarray]:
    """The ids, and which are real."""
    lengths = np.array([len(row) for row in prompts.rows])
    ids = np.stack([np.pad(row, (lengths.max() - len(row), 0)) for row in prompts.rows])
    return ids, np.arange(lengths.max(), 0, -1) <= lengths[:, None]


def as_text(ids: np.ndarray) -> torch.Tensor:
    """A clip's places repeat the prompt's last token, so that a repetition penalty finds no new one there."""
    return torch.from_numpy(np.where(ids == AUDIO_ID, ids[:, -1:], ids).clip(min=0))


def _generate_packed(
    runner: ModelRunner, lockstep: Ranks | None, prompts: Prompts, decoding: Decoding, dialogue: Dialogue | None
) -> list[list[int]]:
    model, llm = runner.model, runner.model.language_model
    if dialogue and (known := dialogue.memory.reusable(prompts.rows[0])):
        states, cache = read_on(runner, prompts, dialogue.memory.cache, known)
    else:
        states, cache = read_prompts(runner, prompts)
    scores, written = runner.head(llm)(states), runner.place(as_text(_left_padded(prompts)[0]))
    stops, chooser = set(model.stop_ids), TokenChooser(decoding, model, scores.device, written.shape[1])
    replayed = scores.is_cuda and runner.is_compiled and not runner.is_sharded and is_dense(llm.config)
    plain_step = functools.partial(_step, runner, cache)
    step = ReplayedStep(plain_step) if replayed else plain_step
    replies: list[list[int]] = [[] for _ in prompts.rows]
    running, ended = list(range(len(replies))), set()
    for length in range(1, decoding.max_new_tokens + 1):
        ids = chooser(written, scores).argmax(-1)
        written = torch.cat([written, ids[:, None]], dim=1)
        for row, token in zip(running, ids.tolist(), strict=True):
            if row not in ended:
                replies[row].append(token)
            if (dialogue and dialogue.listener(token)) or token in stops:
                ended.add(row)
        places = [place for place, row in enumerate(running) if row not in ended]
        if length == decoding.max_new_tokens or not any(lockstep.gather(places) if lockstep else [places]):
            break
        # A rank that is done must still run the sharded layers, and one row alone would be compiled anew.
        spare = [place for place in range(len(running)) if place not in places]
        places = sorted([*places, *spare][: max(len(places), 2)])
        if not replayed and len(places) <= (1 - _ENDED_SHARE) * len(running):
            running, ids, written = [running[place] for place in places], ids[places], written[places]
            cache.keep(places)
            chooser.keep(places)
        if cache.make_room() and replayed:
            step = ReplayedStep(plain_step)
        scores = step(ids)
    if dialogue:
        dialogue.memory.cache = cache
    return replies


def _wound_back(memory: Memory, row: np.ndarray) -> Any:
    cache, stale = memory.cache, len(memory.ids) - memory.reusable(row)
    if cache is not None and stale:
        if any(type(layer) is not transformers.DynamicLayer for layer in cache.layers):
            return None  # a sliding window or a recurrent state cannot be wound back
        cache.crop(-stale)
    return cache


def run_padded(runner: ModelRunner, prompts: Prompts, chooser: Any, **options: Any) -> Any:
    """transformers' `generate`, for an LLM outside the packed families, whose cache only transformers knows."""
    ids, real = _left_padded(prompts)
    return runner.model.generate_from(
        runner.place(as_text(ids)),
        embed(runner, ids, prompts.heard),
        attention_mask=runner.place(torch.from_numpy(real).long()),
        logits_processor=[chooser],
        loop_guard_tokens=0,
        return_dict_in_generate=True,
        **options,
    )


def _generate_padded(
    runner: ModelRunner, lockstep: Ranks | None, prompts: Prompts, decoding: Decoding, dialogue: Dialogue | None
) -> list[list[int]]:
    model, length = runner.model, max(map(len, prompts.rows))
    options: dict[str, Any] = {"max_new_tokens": decoding.max_new_tokens, "synced_gpus": lockstep is not None}
    if dialogue:
        options["cache"] = _wound_back(dialogue.memory, prompts.rows[0])
        options["stopping_criteria"] = [lambda written, *_, **__: dialogue.listener(int(written[0, -1]))]
    output = run_padded(runner, prompts, TokenChooser(decoding, model, model.device, length), **options)
    if dialogue:
        dialogue.memory.cache = output.cache
    return output.sequences[:, length:].tolist()


@torch.no_grad()
def generate(
    runner: ModelRunner, lockstep: Ranks | None, inputs: Any, decoding: Decoding, dialogue: Dialogue | None = None
) -> list[list[int]]:
    """Each row's new ids, with its stop token if it reached one.

    `inputs` is Prompts, or the processor's output. `lockstep` is the ranks that share a sharded runner.
    """

    def work() -> list[list[int]]:
        prompts = inputs if isinstance(inputs, Prompts) else Prompts.of(runner, inputs)
        method = _generate_packed if runner.packs_tokens else _generate_padded
        replies = method(runner, lockstep, prompts, decoding, dialogue)
        if dialogue:  # the last token was chosen, but not yet read
            dialogue.memory.ids = prompts.rows[0].tolist() + replies[0][:-1]
        return replies

    with rounding_once(runner.model.language_model):
        return runner.gathered(work)
