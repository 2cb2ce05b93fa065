"""Holds the calls in a reply to their tools' schemas, or a whole reply to a schema of JSON, through llguidance."""

import functools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ultravox.model.chat.chat_text import ChatText
from ultravox.model.chat.messages import Tool
from ultravox.model.chat.reply_reading import ReplyReader
from ultravox.model.input_errors import InputError, first_line, require
from ultravox.model.steering.call_grammar import ANY_CALLS, CallCount, json_grammar, reply_grammar
from ultravox.model.steering.protocol import Steering, sent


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


class GrammarConstraint(Steering):
    """Holds a reply to the grammar of the matcher `fresh`. Most replies begin with `opening`."""

    def __init__(self, chat: ChatText, fresh: Any, stop_id: int, opening: str = "") -> None:
        self._chat, self._fresh, self._stop_id, self._opening = chat, fresh, stop_id, opening
        self._matcher, self._read = fresh.deep_copy(), list[int]()

    def _follows(self, reply: list[int]) -> bool:
        """False if `reply` has left the grammar, as a beam that has no chance may."""
        if reply[: len(self._read)] != self._read:
            self._matcher, self._read = self._fresh.deep_copy(), []
        new = reply[len(self._read) :]
        self._read += new[: self._matcher.try_consume_tokens(new)] if new else []
        return self._read == reply

    def steer(self, reply: list[int], scores: torch.Tensor) -> None:
        follows, allowed = self._follows(reply), np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) > 0
        if self._matcher.is_error():
            raise InputError(f"The schema cannot be followed: {self._matcher.get_error().splitlines()[0]}")
        forbidden = np.ones(len(scores), bool)  # the LLM's table may be longer than the tokenizer's, or shorter
        if follows:
            forbidden[: len(allowed)] = ~allowed[: len(scores)]
        else:
            forbidden[self._stop_id] = False
        scores.masked_fill_(sent(forbidden, scores.device, torch.bool), -torch.inf)

    def draft(self, reply: list[int]) -> list[int]:
        """What the grammar forces next."""
        forced = self._matcher.compute_ff_bytes().decode(errors="ignore") if self._follows(reply) else ""
        return self._chat.encode_continuation(forced if reply else self._opening)


class CallConstraint(GrammarConstraint):
    def __init__(
        self, reader: ReplyReader, tools: list[Tool], stop_ids: Sequence[int], calls: CallCount = ANY_CALLS
    ) -> None:
        fresh = _fresh_matcher(reader, tuple(stop_ids), json.dumps(tools), calls)
        super().__init__(
            reader.chat, fresh, stop_ids[0], reader.syntax.opening if reader.syntax and calls.most != 0 else ""
        )


class JsonConstraint(GrammarConstraint):
    def __init__(self, reader: ReplyReader, schema: dict[str, Any], stop_ids: Sequence[int]) -> None:
        if reader.chat.thinks or reader.writer.words_opening:
            raise InputError(
                "response_format cannot be JSON for this model, whose replies begin with reasoning or a channel."
            )
        fresh = require_llguidance().LLMatcher(_vocabulary(reader, tuple(stop_ids)), json_grammar(schema), log_level=0)
        super().__init__(reader.chat, fresh, stop_ids[0])
