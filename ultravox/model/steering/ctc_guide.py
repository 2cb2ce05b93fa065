"""Holds a transcript to the audio, by adding CTC's score for each token to the LLM's: hybrid CTC/attention decoding.

A small LLM loses its place, skips words and runs on. CTC reads the audio in order, and so does none of that, but it
knows no language.
"""

import collections
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from ultravox.model.chat.chat_text import ChatText
from ultravox.model.input_errors import InputError
from ultravox.model.network.config import UltravoxConfig
from ultravox.model.steering.ctc_scores import COSINE_SCALE, TokenDirections, blank_token, spoken_tokens
from ultravox.model.steering.protocol import Reranking, sent

# CTC may be wrong, so any token keeps this log chance at every output.
_LEAST_LOG_CHANCE = -10.0
# CTC hears a token that it never learnt only by its likeness to others, and so too faintly.
_NEW_TOKEN_BONUS = 2.0
_FIRST_WORD_TOKENS = 4
# Beams differ in how many labels they have, so the paths of some shorter ones are kept.
_LABELS_KEPT = 16
_OUTPUTS_AT_A_TIME = 512
_STARTS_KEPT = 4096
_NEVER = -1e9

Labels = tuple[int, ...]


def check_guide(config: UltravoxConfig, weight: float | None = None) -> None:
    if (config.ctc_guide if weight is None else weight) and not config.ctc_tokens:
        raise InputError("ctc_guide is set, but this model was trained without it. Leave it out, or set it to 0.")


@dataclass(frozen=True)
class Paths:
    """For each number of outputs from 0, the log chance that they spell some labels, and end in a label or a blank."""

    in_label: torch.Tensor
    in_blank: torch.Tensor
    last: int | None = None
    score: torch.Tensor | float = 0.0  # that the clip's labels begin with these

    @classmethod
    def of_nothing(cls, blank: torch.Tensor) -> "Paths":
        """`blank` is each output's log chance of being one."""
        in_blank = F.pad(blank.cumsum(0), (1, 0))
        return cls(torch.full_like(in_blank, _NEVER), in_blank)

    @functools.cached_property
    def either(self) -> torch.Tensor:
        return torch.logaddexp(self.in_label, self.in_blank)

    def _before(self, labels: list[int]) -> torch.Tensor:
        """(outputs, labels): the paths that each label may follow. A repeat needs a blank before it."""
        repeats = sent([label == self.last for label in labels], self.in_blank.device, torch.bool)
        return torch.where(repeats, self.in_blank[:-1, None], self.either[:-1, None])

    def scores(self, labels: list[int], chances: torch.Tensor) -> torch.Tensor:
        """The `score` after each of `labels`, whose log chances are (outputs, labels)."""
        return (self._before(labels) + chances).logsumexp(0)

    def followed_by(self, label: int, chances: torch.Tensor, blank: torch.Tensor) -> "Paths":
        before = self._before([label])[:, 0]
        in_label = _staying(before, chances)
        return Paths(in_label, _staying(in_label[:-1], blank), label, (before + chances).logsumexp(0))


def _staying(entering: torch.Tensor, chances: torch.Tensor) -> torch.Tensor:
    """Solves x[t + 1] = (x[t] + entering[t]) * chances[t] in logs, with no loop over the outputs."""
    totals = chances.cumsum(0)
    return F.pad(totals + (entering - totals + chances).logcumsumexp(0), (1, 0), value=_NEVER)


class _Clip:
    """`learnt` is the directions of the tokens that CTC was trained to choose among, by id, the blank first."""

    def __init__(self, heard: torch.Tensor, tokens: TokenDirections, learnt: torch.Tensor, ids: set[int]) -> None:
        self.outputs, self.tokens, self.learnt_ids = COSINE_SCALE * tokens.of(heard), tokens, ids
        parts = (part @ learnt.T for part in self.outputs.split(_OUTPUTS_AT_A_TIME))
        blank, spoken = torch.cat([torch.stack([part[:, 0], part[:, 1:].logsumexp(1)], 1) for part in parts]).T
        self.spoken, self.totals = spoken[:, None], torch.logaddexp(blank, spoken)[:, None]
        self.blank = self._as_chances(blank[:, None])[:, 0]
        self._known: dict[Labels, Paths] = {}

    def _as_chances(self, scores: torch.Tensor) -> torch.Tensor:
        """Sums over a long clip need float64. Where the device may lack that, they are made on the CPU."""
        chances = (scores - self.totals).to(scores.device if scores.is_cuda else "cpu").double()
        return torch.logaddexp(chances, chances.new_full((), _LEAST_LOG_CHANCE))

    def _chances(self, labels: list[int]) -> torch.Tensor:
        """Nothing taught CTC to keep new tokens away from its blanks, so one is never likelier than speech is."""
        scores = self.outputs @ self.tokens.of(self.tokens.embed(torch.tensor(labels))).T
        is_new = sent([label not in self.learnt_ids for label in labels], scores.device, scores.dtype)
        return self._as_chances(torch.minimum(scores + _NEW_TOKEN_BONUS * is_new, self.spoken))

    def paths(self, labels: Labels) -> Paths:
        if not labels:
            return Paths.of_nothing(self.blank)
        if labels not in self._known:
            paths = self.paths(labels[:-1]).followed_by(labels[-1], self._chances([labels[-1]])[:, 0], self.blank)
            self._known = {one: own for one, own in self._known.items() if len(one) >= len(labels) - _LABELS_KEPT}
            self._known[labels] = paths
        return self._known[labels]

    def scores(self, beginnings: dict[int, Labels]) -> Iterator[tuple[list[int], torch.Tensor]]:
        """For groups of the tokens, the log chance that the clip's labels begin with each one's."""
        groups = collections.defaultdict(list)
        for token, labels in beginnings.items():
            groups[labels[:-1]].append(token)
        for earlier, tokens in groups.items():
            lasts = [beginnings[token][-1] for token in tokens]
            yield tokens, self.paths(earlier).scores(lasts, self._chances(lasts))


class CtcReader:
    """What the guides of one model share. The embeddings are first read in a step, when a sharded model has them."""

    def __init__(self, model: Any, chat: ChatText) -> None:
        self.model, self.chat, self.blank = model, chat, blank_token(chat)
        self._respelled = functools.lru_cache(_STARTS_KEPT)(self._respell)

    @functools.cached_property
    def directions(self) -> tuple[TokenDirections, torch.Tensor, set[int]]:
        table, ids = self.model.get_input_embeddings(), list(map(int, self.model.config.ctc_tokens.split()))
        tokens = TokenDirections(
            lambda ids: table(sent(ids, table.weight.device)).to(self.model.dtype), len(table.weight)
        )
        return tokens, tokens.of(tokens.embed(torch.tensor(ids))), set(ids)

    def _respell(self, start: tuple[int, ...]) -> list[int]:
        """A reply's first word has no space before it, and so other tokens than CTC learnt."""
        word = 1 + sum(1 for _ in itertools.takewhile(self._continues_word, itertools.pairwise(start)))
        text = self.chat.decode(list(start[:word])).strip()
        return [*(spoken_tokens(self.chat, text) if text else []), *start[word:]]

    def _continues_word(self, pair: tuple[int, int]) -> bool:
        text = self.chat.decode(list(pair))
        return len(text.split()) == 1 and "\N{REPLACEMENT CHARACTER}" not in text

    def labels(self, reply: list[int]) -> Labels:
        tokens = self._respelled(tuple(reply[:_FIRST_WORD_TOKENS])) + reply[_FIRST_WORD_TOKENS:]
        return tuple(token for token in tokens if token != self.blank)


class CtcGuide(Reranking):
    """Adds `weight` times CTC's log chance of each next token, for the clip whose projected `vectors` these are.

    A token that is no candidate gets the least chance.
    """

    def __init__(self, reader: CtcReader, vectors: torch.Tensor, weight: float, stop_ids: list[int]) -> None:
        self.reader, self.vectors, self.weight, self.stop_ids = reader, vectors, weight, stop_ids

    @functools.cached_property
    def clip(self) -> _Clip:
        return _Clip(self.vectors, *self.reader.directions)

    def rerank(self, reply: list[int], scores: torch.Tensor, candidates: list[int]) -> None:
        written = self.reader.labels(reply)
        heard = {token: own for token in candidates if (own := self.reader.labels([*reply, token])) and own != written}
        paths = self.clip.paths(written)

        def beyond_written(chance: torch.Tensor) -> torch.Tensor:
            return (chance - paths.score).float().to(scores.device)

        chances = beyond_written(paths.either[:-1].logsumexp(0) + _LEAST_LOG_CHANCE).repeat(len(scores))
        for tokens, found in self.clip.scores(heard):
            chances[sent(tokens, scores.device)] = beyond_written(found)
        if candidates[0] not in heard:  # CTC cannot hear a space, so it has no say where the LLM wants one
            chances[candidates[0]].zero_()
        chances[sent(self.stop_ids, scores.device)] = beyond_written(paths.either[-1])
        scores += self.weight * chances
