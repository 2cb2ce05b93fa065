"""The one way to change a token's odds. A steering serves one reply, in the engine and the pipeline alike."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch

_CANDIDATES = 64


class Steering(Protocol):
    """`reply` is the tokens so far. It need not continue the last call's, as beams share one steering."""

    def steer(self, reply: list[int], scores: torch.Tensor) -> None:
        """Changes the next token's scores, (vocabulary,) in float32, in place."""

    def draft(self, reply: list[int]) -> list[int]:
        """The tokens that are likely to follow. They are only checked, so a wrong draft costs nothing but time."""
        return []


def best_tokens(scores: torch.Tensor) -> list[Any]:
    """A reranking's candidates, best first, for one row or for each of several. This waits for the device."""
    return scores.topk(min(_CANDIDATES, scores.shape[-1])).indices.tolist()


class Reranking(Steering):
    """A steering that must know the best tokens so far. The engine reads those for all its rows in one wait."""

    def rerank(self, reply: list[int], scores: torch.Tensor, candidates: list[int]) -> None:
        raise NotImplementedError

    def steer(self, reply: list[int], scores: torch.Tensor) -> None:
        self.rerank(reply, scores, best_tokens(scores))


def sent(values: Any, device: torch.device, dtype: torch.dtype = torch.long) -> torch.Tensor:
    """A steering runs for each row and token, so it must not wait for the device, as a plain copy would."""
    return torch.as_tensor(values, dtype=dtype).to(device, non_blocking=True)


def steered(steering: Sequence[Steering], reply: list[int], scores: torch.Tensor) -> torch.Tensor:
    scores = scores.to(torch.float32, copy=True)
    for one in steering:
        one.steer(reply, scores)
    return scores


def steer_rows(
    prompts: Sequence[tuple[Sequence[Steering], Sequence[int]]], length: int, ids: torch.Tensor, scores: torch.Tensor
) -> torch.Tensor:
    """For transformers' `generate`, as a logits processor once the first two are bound.

    Each prompt is its steering and its stops. It has `length` tokens, and a row for each of its beams or samples.
    """
    rows = []
    for row, reply in enumerate(ids[:, length:].tolist()):
        steering, stop_ids = prompts[row * len(prompts) // len(ids)]
        rows.append(steered(steering if set(reply).isdisjoint(stop_ids) else [], reply, scores[row]))
    return torch.stack(rows)
