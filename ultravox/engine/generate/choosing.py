"""Chooses each row's next token from its scores, so that a reply does not depend on the rows beside it."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
import torch
import transformers

from ultravox.engine.generate.rows import Row
from ultravox.model.steering.protocol import steered

OVERFLOW = "The LLM overflowed. Try --data_type float32 or bfloat16."


def _with_noise(row: Row, scores: torch.Tensor) -> torch.Tensor:
    """The highest of these is a sample: the Gumbel-max trick, with a generator for each row."""
    options = row.request.options
    if row.generator is None:
        number = int(np.random.SeedSequence(options.seed).generate_state(1)[0])
        row.generator = torch.Generator(scores.device).manual_seed(number)
    cuts = transformers.LogitsProcessorList()
    cuts += [transformers.TopKLogitsWarper(options.top_k)] if options.top_k else []
    cuts += [transformers.TopPLogitsWarper(options.top_p)] if options.top_p else []
    noise = torch.empty_like(scores).exponential_(generator=row.generator)
    return cuts(None, scores[None])[0] - noise.log()


@contextlib.contextmanager
def _failing_alone(row: Row) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        row.fail(error)


def choose_next(rows: Sequence[Row], given: torch.Tensor) -> None:
    """Adds a token to each row, from (rows, vocabulary). A fault in one row ends only that."""
    scores = given.to(torch.float32, copy=True)
    for row, own in zip(rows, scores, strict=True):
        with _failing_alone(row):
            if row.request.steering:
                own.copy_(steered(row.request.steering, row.reply, own))
            if temperature := row.request.options.temperature:
                own.copy_(_with_noise(row, own / temperature))
    best, tokens = scores.max(1)
    for row, token, own in zip(rows, tokens.masked_fill(best.isnan(), -1).tolist(), given, strict=True):
        with _failing_alone(row):
            if token < 0:
                raise FloatingPointError(OVERFLOW)
            if not row.has_ended:
                row.add(token, own)


def choose_along(rows: Sequence[Row], drafts: Sequence[list[int]], scores: torch.Tensor) -> None:
    """`scores` has each row's for its next token, and then those after each token of its draft.

    A row goes on for as long as it chooses what was drafted, so its tokens are those of a pass for each.
    """
    firsts = np.cumsum([0, *(1 + len(draft) for draft in drafts)]).tolist()
    going, step = list(zip(rows, drafts, firsts, strict=False)), 0
    while going:
        own = scores if len(going) == len(scores) else torch.stack([scores[first + step] for _, _, first in going])
        choose_next([row for row, _, _ in going], own)
        going = [one for one in going if not one[0].is_over and one[0].reply[-1:] == one[1][step : step + 1]]
        step += 1
