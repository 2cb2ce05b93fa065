"""Chooses each row's next token from its scores, so that a reply does not depend on the rows beside it."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np
import torch
import transformers

from ultravox.engine.generate.rows import Row, TokenOdds
from ultravox.model.steering.protocol import Reranking, best_tokens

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


def _steer(rows: Sequence[Row], scores: torch.Tensor) -> None:
    """Each row's steering runs in its order. Those that have come to a reranking wait for each other."""
    left = {place: list(row.request.steering) for place, row in enumerate(rows)}
    while True:
        for place, own in left.items():
            with _failing_alone(rows[place]):
                while own and not isinstance(own[0], Reranking):
                    own.pop(0).steer(rows[place].reply, scores[place])
        if not (left := {place: own for place, own in left.items() if own and not rows[place].has_ended}):
            return
        candidates = best_tokens(scores)
        for place, own in left.items():
            with _failing_alone(rows[place]):
                cast(Reranking, own.pop(0)).rerank(rows[place].reply, scores[place], candidates[place])


def _read_best(rows: Sequence[Row], scores: torch.Tensor, given: torch.Tensor) -> Iterator[TokenOdds]:
    """Each row's best token by `scores`, or -1 after an overflow, with its odds by `given`, in one wait."""
    (best, tokens), chances = scores.max(1, keepdim=True), given.log_softmax(1, dtype=torch.float32)
    counts = [row.request.options.top_logprobs or 0 for row in rows]
    top = chances.topk(most := min(max(counts, default=0), chances.shape[1]))
    columns = [tokens.masked_fill(best.isnan(), -1), chances.gather(1, tokens), top.indices, top.values]
    # A float32 holds any token's id exactly.
    for count, (token, chance, *rest) in zip(counts, torch.cat(columns, 1).tolist(), strict=True):
        yield TokenOdds(int(token), chance, list(zip(map(int, rest[:count]), rest[most:], strict=False)))


def choose_next(rows: Sequence[Row], given: torch.Tensor) -> None:
    """Adds a token to each row, from (rows, vocabulary). A fault in one row ends only that."""
    scores = given.to(torch.float32, copy=True)
    _steer(rows, scores)
    for row, own in zip(rows, scores, strict=True):
        with _failing_alone(row):
            if temperature := row.request.options.temperature:
                own.copy_(_with_noise(row, own / temperature))
    for row, odds in zip(rows, _read_best(rows, scores, given), strict=True):
        with _failing_alone(row):
            if odds.token < 0:
                raise FloatingPointError(OVERFLOW)
            if not row.has_ended:
                row.add(odds)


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
