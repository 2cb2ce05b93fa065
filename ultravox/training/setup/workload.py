"""Estimates how much work a run holds, for `torch_compile: auto`."""

import contextlib

from ultravox.data.mix import Mix
from ultravox.engine.kernels.compile_policy import Work
from ultravox.model.input_errors import InputError
from ultravox.model.network.encoders import FRAMES_PER_SECOND
from ultravox.training.batching.examples import ExampleMaker

_SAMPLED_ROWS = 16


def training_work(mix: Mix, maker: ExampleMaker, steps: int, rank_count: int) -> Work:
    """One rank's work in all the steps, from a sample's text and audio headers."""
    lengths = []
    for row in (row for data_set in mix.sets for row in data_set.sample(-(-_SAMPLED_ROWS // len(mix.sets)))):
        with contextlib.suppress(InputError):  # the step that meets this row reports it
            conversation, chat, _ = maker.text_of(row)
            frames = FRAMES_PER_SECOND * sum(clip.stated_seconds() or 0 for clip in conversation.clips)
            after_prompt = len(chat.sequence.ids) - chat.sequence.ids.argmin() * bool(conversation.clips)
            lengths.append(after_prompt + frames / maker.processor.config.stack_factor)
    tokens = steps * mix.global_batch / rank_count * sum(lengths) / max(len(lengths), 1)
    # The backward pass is as much again.
    return Work(tokens=2 * tokens, passes=2 * steps * maker.collator.passes)
