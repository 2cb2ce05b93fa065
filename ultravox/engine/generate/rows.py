"""A reply that is being written."""

from dataclasses import dataclass
from typing import Protocol

import torch

from ultravox.model.request import PreparedRequest


@dataclass(frozen=True)
class TokenOdds:
    """The model's own log chances, before any steering or sampling: of the chosen token, and of the likeliest."""

    token: int
    logprob: float
    top: list[tuple[int, float]]


class Listener(Protocol):
    def has_left(self) -> bool: ...

    def hear(self, row: "Row") -> None:
        """Called after each token. It may set `has_ended`."""

    def fail(self, error: Exception) -> None: ...


class Row:
    """`reply` ends in its stop token, if it reached one. Without a `listener`, a fault is raised to the caller."""

    def __init__(self, request: PreparedRequest, listener: Listener | None = None) -> None:
        self.request, self.listener, self.has_ended = request, listener, False
        self.reply: list[int] = []
        self.odds: list[TokenOdds] = []  # with top_logprobs, for each token but the stop
        self.logprob = 0.0  # the model's own log chance of `reply`
        self.computed = 0  # the prompt's tokens that no other row had read
        self.generator: torch.Generator | None = None

    @property
    def is_over(self) -> bool:
        return self.has_ended or (self.listener is not None and self.listener.has_left())

    def add(self, odds: TokenOdds) -> None:
        token, options = odds.token, self.request.options
        self.reply.append(token)
        self.logprob += odds.logprob
        if options.top_logprobs is not None and token not in options.stop_ids:
            self.odds.append(odds)
        self.has_ended = token in options.stop_ids or len(self.reply) == options.max_new_tokens
        if self.listener:
            self.listener.hear(self)

    def fail(self, error: Exception) -> None:
        self.has_ended = True
        if not self.listener:
            raise error
        self.listener.fail(error)
