"""Batches that rows join and leave, for a server: `add` rows while there is room, and `advance` while any remain."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ultravox.data.tokenization import AUDIO_ID
from ultravox.engine.forward.runner import ModelRunner
from ultravox.engine.generate.generation import run_padded
from ultravox.engine.generate.open_rows import OpenRow
from ultravox.engine.generate.prefix_store import PrefixStore, StoredAttention
from ultravox.engine.generate.prompts import Prompts, embed
from ultravox.engine.generate.reply_attention import cache_dtype, causal_masks
from ultravox.engine.generate.row_cache import RowCache
from ultravox.engine.kernels.fixed_shapes import fixed_size, has_fixed_shapes

# A longer prompt is read over several passes, so that running replies do not stall behind it.
_PROMPT_TOKENS_A_PASS = 512


@dataclass(frozen=True)
class _SplitAttention:
    """Each stretch of the tokens attends in its own way, in order. Any left over only fill up a shape."""

    stretches: list[tuple[slice, Any]]

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float, cap: float | None
    ) -> torch.Tensor:
        output = query.new_zeros(query.shape)
        for own, attention in self.stretches:
            output[own] = attention.attend(query[own], key[own], value[own], scale, cap)
        return output


@dataclass(frozen=True)
class _Reading:
    """The part of a prompt that one pass reads: from `start` to the last token that has one of `places`."""

    row: OpenRow
    start: int
    places: torch.Tensor

    @property
    def positions(self) -> np.ndarray:
        return np.arange(self.start, len(self.places))

    @property
    def heard(self) -> torch.Tensor:
        first, last = (int((self.row.ids[:end] == AUDIO_ID).sum()) for end in (self.start, len(self.places)))
        return self.row.heard[first:last]

    @property
    def is_last(self) -> bool:
        return len(self.places) == len(self.row.ids)


class ContinuousBatch:
    """One packed pass gives every running row a token and reads the new rows' prompts, so the weights are read once.

    No prompt may be longer than `stored_tokens`.
    """

    method = "Requests join the running batch, and a prefix that they share is computed once."

    def __init__(self, runner: ModelRunner, most_rows: int, stored_tokens: int) -> None:
        model, llm = runner.model, runner.model.language_model
        self._runner, self._windows, self._dtype = runner, runner.windows(llm), cache_dtype(model.device, model.dtype)
        shapes = [(2, heads, stored_tokens, width) for heads, width in runner.key_shapes(llm)]
        self._store = PrefixStore([torch.empty(shape, dtype=self._dtype, device=model.device) for shape in shapes])
        self._cache = RowCache(self._store.stored, most_rows)
        self._joining: list[OpenRow] = []
        self._running: list[OpenRow] = []  # in the cache's order
        self._suspects: list[OpenRow] = []  # those whose prompts were in a pass that failed

    def __len__(self) -> int:
        return len(self._joining) + len(self._running)

    def add(self, row: OpenRow) -> None:
        self._joining.append(row)

    def _drop_those_over(self) -> None:
        self._joining = [row for row in self._joining if not row.is_over]
        self._suspects = [row for row in self._suspects if row in self._joining]
        for place in reversed(range(len(self._running))):
            if self._running[place].is_over:
                self._cache.remove(place)
                self._running[place] = self._running[-1]
                self._running.pop()

    def _readings(self) -> list[_Reading]:
        """A later one may build on an earlier one's tokens, as each layer attends for them in order."""
        readings, budget, room = [], _PROMPT_TOKENS_A_PASS, self._store.capacity
        for row in self._joining:
            if budget <= 0 or (room := room - len(row.ids)) < 0:  # it would take the places of those before it
                break
            places, known = self._store.place(row.marks, budget)
            start = min(known, len(row.ids) - 1)  # only reading the last token gives the scores of the next
            readings.append(_Reading(row, start, self._runner.place(torch.tensor(places))))
            budget = 0 if row in self._suspects else budget - (len(places) - start)
        return readings

    def _scores(self, readings: list[_Reading]) -> torch.Tensor:
        """For the running rows, and then for those whose prompts end in this pass."""
        runner, store, model = self._runner, self._store.stored, self._runner.model
        ids, positions = [row.reply[-1] for row in self._running], list(self._cache.lengths)
        wanted = list(range(len(ids)))
        stretches: list[tuple[slice, list[Any]]] = []
        if self._running:
            stretches.append((slice(len(ids)), self._cache.attentions(self._windows)))
        for reading in readings:
            own = reading.positions
            masks = causal_masks(runner.place(torch.from_numpy(own)), len(reading.places), self._windows, self._dtype)
            layers = [StoredAttention(layer, reading.places, mask) for layer, mask in zip(store, masks, strict=True)]
            stretches.append((slice(len(ids), len(ids) + len(own)), layers))
            ids += reading.row.ids[own].tolist()
            positions += own.tolist()
            wanted += [len(ids) - 1] if reading.is_last else []
        filler = [0] * (
            fixed_size(len(ids)) - len(ids) if readings and has_fixed_shapes(model.device, model.dtype) else 0
        )
        heard = torch.cat([reading.heard for reading in readings]) if readings else None
        attentions = [
            _SplitAttention([(own, layers[layer]) for own, layers in stretches]) for layer in range(len(store))
        ]
        places, predicting = (runner.place(torch.tensor(one)) for one in ([positions + filler], wanted or [0]))
        llm, embeddings = model.language_model, embed(runner, np.array([ids + filler]), heard)
        states = runner.run_packed(llm, embeddings, places, attentions, predicting if readings else None)
        # A mask does not hide a NaN, so it would reach the stored prefix, and every later row that shares it.
        if readings and not states[len(self._running) : len(ids)].isfinite().all():
            raise FloatingPointError("The LLM overflowed on a prompt. Try --data_type float32 or bfloat16.")
        return runner.head(llm)(states[predicting])[: len(wanted)]

    def _run_pass(self, readings: list[_Reading]) -> None:
        scores = self._scores(readings)
        self._cache.advance()
        for reading in readings:
            reading.row.computed += len(reading.positions)
        joined = [reading for reading in readings if reading.is_last]
        for row, own in zip([*self._running, *(reading.row for reading in joined)], scores, strict=True):
            row.choose(own)
        for reading in joined:
            if not reading.row.is_over:
                self._cache.add(self._store.stored, reading.places)
                self._joining.remove(reading.row)
                self._running.append(reading.row)

    def advance(self) -> None:
        self._drop_those_over()
        if not len(self):
            return
        readings = self._readings()
        try:
            self._run_pass(readings)
        except Exception as error:  # such as a lack of memory
            self._store.clear()
            self._blame([reading.row for reading in readings if reading.row in self._joining], error)
        self._drop_those_over()

    def _blame(self, new_rows: list[OpenRow], error: Exception) -> None:
        """Several new rows are tried again one at a time. The running rows fail only if there was none."""
        if len(new_rows) > 1:
            self._suspects = new_rows
            return
        for row in new_rows or self._running:
            row.fail(error)


class PaddedBatch:
    """For an LLM outside the packed families. `advance` runs the rows that it has to their ends."""

    method = (
        "This LLM is outside the packed families, so requests run in padded batches: each waits for the running batch "
        "to end, and no prefix is shared."
    )

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self._rows: list[OpenRow] = []

    def __len__(self) -> int:
        return len(self._rows)

    def add(self, row: OpenRow) -> None:
        row.computed = len(row.ids)
        self._rows.append(row)

    def _choose(self, _ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        chosen = torch.full_like(scores, -torch.inf)
        for row, own, only in zip(self._rows, scores, chosen, strict=True):
            if not row.is_over:
                row.choose(own)
            only[row.reply[-1] if row.reply else 0] = 0
        return chosen

    def _are_over(self, ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return torch.tensor([row.is_over for row in self._rows], device=ids.device)

    def advance(self) -> None:
        rows = self._rows
        try:
            prompts = Prompts([row.ids for row in rows], torch.cat([row.heard for row in rows]))
            longest = max(row.max_new_tokens for row in rows)
            run_padded(self._runner, prompts, self._choose, max_new_tokens=longest, stopping_criteria=[self._are_over])
        except Exception as error:
            for row in rows:
                if not row.is_over:
                    row.fail(error)
        self._rows = []


def open_batch(runner: ModelRunner, most_rows: int, stored_tokens: int) -> ContinuousBatch | PaddedBatch:
    return ContinuousBatch(runner, most_rows, stored_tokens) if runner.packs_tokens else PaddedBatch(runner)
