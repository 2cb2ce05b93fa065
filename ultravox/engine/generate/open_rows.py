"""A reply in a batch that others join and leave. It has its own decoding, and its own listener."""

from typing import Protocol

import torch

from ultravox.engine.forward.runner import ModelRunner
from ultravox.engine.generate.decoding import Decoding, TokenChooser
from ultravox.engine.generate.generation import as_text
from ultravox.engine.generate.prompts import Prompts


class Listener(Protocol):
    def has_left(self) -> bool: ...

    def hear(self, row: "OpenRow") -> None:
        """Called after each token. It may set `has_ended`."""

    def fail(self, error: Exception) -> None: ...


class OpenRow:
    """`prompts` has one row. `marks` are its ids, but with a number that stands for the clip in each clip's places."""

    def __init__(
        self, runner: ModelRunner, prompts: Prompts, marks: list[int], decoding: Decoding, listener: Listener
    ) -> None:
        (self.ids,), self.heard, self.marks = prompts.rows, prompts.heard, marks
        self.max_new_tokens, self.has_ended = decoding.max_new_tokens, False
        self.reply: list[int] = []
        self.computed = 0  # the prompt's tokens that no other row had read
        self._listener, self._stops = listener, runner.model.stop_ids
        self._chooser = TokenChooser(decoding, runner.model, runner.model.device, len(self.ids))
        self._written = runner.place(as_text(self.ids[None]))

    @property
    def is_over(self) -> bool:
        return self.has_ended or self._listener.has_left()

    def choose(self, scores: torch.Tensor) -> None:
        """Adds a token. Whatever goes wrong in that ends this row alone."""
        try:
            token = self._chooser(self._written, scores[None]).argmax(-1, keepdim=True)
            self._written = torch.cat([self._written, token], 1)
            self.reply.append(int(token))
            self.has_ended = self.reply[-1] in self._stops or len(self.reply) == self.max_new_tokens
            self._listener.hear(self)
        except Exception as error:
            self.fail(error)

    def fail(self, error: Exception) -> None:
        self.has_ended = True
        self._listener.fail(error)
