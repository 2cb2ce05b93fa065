"""Holds the calls in a reply to their tools' schemas, through llguidance."""

import functools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ultravox.model.chat.messages import Tool
from ultravox.model.chat.reply_reading import ReplyReader
from ultravox.model.input_errors import InputError, first_line, require
from ultravox.model.steering.call_grammar import ANY_CALLS, CallCount, reply_grammar


def require_llguidance() -> Any:
    require("llguidance.hf", "constrain", "llguidance")
    return require("llguidance", "constrain")


@functools.lru_cache(maxsize=2)
def _vocabulary(reader: ReplyReader, stop_ids: tuple[int, ...]) -> Any:
    try:
        return require_llguidance().hf.from_tokenizer(reader.chat.tokenizer, eos_token=list(stop_ids))
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"constrain cannot use this LLM's tokenizer: {first_line(error)}") from error


@functools.lru_cache(maxsize=64)
def _fresh_matcher(reader: ReplyReader, stop_ids: tuple[int, ...], tools: str, calls: CallCount) -> Any:
    if reader.syntax is None:
        raise InputError("constrain cannot follow the way that this chat template writes calls. Turn it off.")
    vocabulary, added = _vocabulary(reader, stop_ids), reader.chat.tokenizer.added_tokens_decoder
    special = {token.content: index for index, token in added.items() if vocabulary.is_special_token(index)}
    grammar = reply_grammar(reader.writer, reader.syntax, json.loads(tools), special, calls)
    matcher = require_llguidance().LLMatcher(vocabulary, grammar, log_level=0)
    if matcher.is_error():
        raise InputError(f"constrain cannot follow these tools' schemas: {matcher.get_error().splitlines()[0]}")
    return matcher


class _Row:
    def __init__(self, fresh: Any) -> None:
        self.fresh, self.matcher = fresh, fresh.deep_copy()
        self.read: list[int] = []

    def allowed_after(self, written: list[int]) -> np.ndarray | None:
        """None if `written` has left the grammar, as a beam that has no chance may."""
        if written[: len(self.read)] != self.read:  # beams change places
            self.matcher, self.read = self.fresh.deep_copy(), []
        new = written[len(self.read) :]
        self.read += new[: self.matcher.try_consume_tokens(new)] if new else []
        allowed = np.frombuffer(self.matcher.compute_logit_bias(), np.uint8) > 0
        if self.matcher.is_error():
            raise InputError(f"constrain failed on these tools: {self.matcher.get_error().splitlines()[0]}")
        return allowed if self.read == written else None


class CallConstraint:
    """A logits processor, for a batch whose rows have the given tools. A row with none is left free."""

    def __init__(
        self,
        reader: ReplyReader,
        tools: Sequence[list[Tool] | None],
        stop_ids: Sequence[int],
        prompt_length: int = 0,
        calls: CallCount = ANY_CALLS,
    ) -> None:
        self.stop_ids, self.prompt_length = tuple(stop_ids), prompt_length
        self.rows = [
            _Row(_fresh_matcher(reader, self.stop_ids, json.dumps(own), calls)) if own else None for own in tools
        ]

    def keep(self, places: list[int]) -> None:
        self.rows = [self.rows[place] for place in places]

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if len(ids) > len(self.rows):  # each prompt has several beams or samples
            self.rows = [row and _Row(row.fresh) for row in self.rows for _ in range(len(ids) // len(self.rows))]
        forbidden = np.zeros(scores.shape, bool)
        for row, written, own in zip(self.rows, ids[:, self.prompt_length :].tolist(), forbidden, strict=True):
            if row is None or any(token in self.stop_ids for token in written):
                continue
            own[:] = True  # the LLM's table may be longer than the tokenizer's, or shorter
            if (allowed := row.allowed_after(written)) is None:
                own[self.stop_ids[0]] = False
            else:
                own[: len(allowed)] = ~allowed[: len(own)]
        return scores.masked_fill(torch.from_numpy(forbidden).to(scores.device), -torch.inf)
