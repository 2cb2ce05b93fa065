"""The engine: `add` rows while there is room, and `step` while any remain. Rows join and leave between passes."""

import functools
from collections.abc import Sequence

import numpy as np
import torch

from ultravox.engine.forward.llm_families import is_dense
from ultravox.engine.forward.runner import ModelRunner
from ultravox.engine.generate.choosing import OVERFLOW, choose_along
from ultravox.engine.generate.drafts import Drafter
from ultravox.engine.generate.key_store import KeyStore
from ultravox.engine.generate.passes import PassShape, Stretch, lay_out_pass, run_pass
from ultravox.engine.generate.replayed_step import ReplayedStep
from ultravox.engine.generate.rows import Row
from ultravox.model.chat.chat_text import AUDIO_ID
from ultravox.model.chat.reply_writing import shared_length


class Scheduler:
    """One packed pass gives every running row a token or more, and reads up to `prompt_tokens` of new rows' prompts."""

    method = "Requests join the running batch, and a prefix that they share is computed once."

    def __init__(self, runner: ModelRunner, most_rows: int, prompt_tokens: int) -> None:
        model, llm = runner.model, runner.model.language_model
        self._runner, self._prompt_tokens, self._drafter = runner, prompt_tokens, Drafter(model.device)
        self._store = KeyStore(runner.key_shapes(llm), most_rows, model.dtype, model.device)
        self._waiting: list[Row] = []
        self._running: list[Row] = []  # in the order of their slots
        self._suspects: list[Row] = []  # those whose prompts were in a pass that failed
        self._replays = (
            model.device.type == "cuda" and runner.is_compiled and not runner.is_sharded and is_dense(llm.config)
        )
        self._graphs: dict[PassShape, ReplayedStep] = {}

    def __len__(self) -> int:
        return len(self._waiting) + len(self._running)

    def add(self, row: Row) -> None:
        self._waiting.append(row)

    def _release(self, rows: Sequence[Row]) -> None:
        """The last running row takes each one's slot."""
        for place in sorted(map(self._running.index, rows), reverse=True):
            self._store.swap(place, len(self._running) - 1)
            self._running[place] = self._running[-1]
            self._running.pop()

    def _drop_those_over(self) -> None:
        self._waiting = [row for row in self._waiting if not row.is_over]
        self._suspects = [row for row in self._suspects if row in self._waiting]
        self._release([row for row in self._running if row.is_over])

    def _fit(self, columns: int) -> None:
        layers = self._store.layers
        self._store.fit(columns, len(self._running))
        if self._store.layers is not layers:
            self._graphs = {}

    def _stretch(self, place: int, budget: int, earlier: list[Stretch]) -> tuple[Stretch, list[int]]:
        """What a row reads next, and the draft that this ends in."""
        row, stored = self._running[place], len(self._store.slots[place].marks)
        ids, borrowed = row.request.ids, list[int]()
        if not row.computed:
            borrowed = self._read_by_others(row.request.marks[:-1], stored, earlier)
        start = stored + len(borrowed)
        own = row.reply[-1:] or ids[start : start + budget].tolist()
        if not row.reply:
            row.computed += len(own)
        if start + len(own) < len(ids):
            return Stretch(np.array(own), start, 0, borrowed), []
        draft = self._drafter.draft(row, len(self))
        return Stretch(np.array(own + draft), start, 1 + len(draft), borrowed), draft

    def _read_by_others(self, marks: list[int], stored: int, earlier: list[Stretch]) -> list[int]:
        """The places in this pass of the tokens after the `stored` ones, as far as another new prompt has them too."""
        best, first = list[int](), 0
        for row, stretch in zip(self._running, earlier, strict=False):
            places, since = (
                [*stretch.borrowed, *range(first, first + len(stretch.ids))],
                stretch.start - len(stretch.borrowed),
            )
            shared = 0 if row.reply else min(shared_length(row.request.marks, marks), stretch.end)
            if shared - stored > len(best):
                best = places[stored - since : shared - since]
            first += len(stretch.ids)
        return best

    def _plan(self) -> tuple[list[Stretch], list[list[int]]]:
        """Waiting rows join in turn, while there is a slot and the pass has room for prompts."""
        stretches, drafts, budget = list[Stretch](), list[list[int]](), self._prompt_tokens
        while (place := len(stretches)) < len(self._store.slots):
            if place == len(self._running):
                if not self._waiting or budget <= 0:
                    break
                self._running.append(row := self._waiting.pop(0))
                self._store.take(place, row.request.marks[:-1])  # only reading the last token scores the next
            stretch, draft = self._stretch(place, max(budget, 1), stretches)
            if not (row := self._running[place]).reply:
                budget = 0 if row in self._suspects else budget - len(stretch.ids)
            stretches.append(stretch)
            drafts.append(draft)
        return stretches, drafts

    def _heard(self, stretches: list[Stretch]) -> torch.Tensor | None:
        parts = []
        for row, stretch in zip(self._running, stretches, strict=True):
            if not row.reply:
                first, last = (int((row.request.ids[:end] == AUDIO_ID).sum()) for end in (stretch.start, stretch.end))
                parts.append(row.request.vectors[first:last])
        return torch.cat(parts) if parts else None

    def _scores(self, stretches: list[Stretch]) -> torch.Tensor:
        self._fit(max(*(stretch.end for stretch in stretches), *(len(row.request.marks) for row in self._running)))
        (shape, indices), heard = lay_out_pass(self._runner, stretches), self._heard(stretches)
        run = functools.partial(run_pass, self._runner, self._store, shape)
        if heard is not None:
            states, scores = run(self._runner.place(indices), heard)
            # A mask does not hide a NaN, so it would reach a stored prefix, and every later row that shares it.
            if not states.isfinite().all():
                raise FloatingPointError(OVERFLOW)
        elif self._replays and all(len(stretch.ids) == 1 for stretch in stretches):
            _, scores = self._graphs.setdefault(shape, ReplayedStep(run))(self._runner.place(indices))
        else:
            _, scores = run(self._runner.place(indices))
        return scores[: sum(stretch.scored for stretch in stretches)]

    def _run(self) -> None:
        stretches, drafts = self._plan()
        scores, lengths = self._scores(stretches), [len(row.reply) for row in self._running]
        scored = [place for place, stretch in enumerate(stretches) if stretch.scored]
        choose_along([self._running[place] for place in scored], [drafts[place] for place in scored], scores)
        for row, slot, stretch, draft, length in zip(
            self._running, self._store.slots, stretches, drafts, lengths, strict=False
        ):
            self._drafter.learn(draft, row.reply[length:])
            # The last token was chosen, but not yet read.
            slot.marks += (
                row.reply[length - 1 : -1]
                if length
                else (row.request.marks + row.reply[:-1])[len(slot.marks) : stretch.end]
            )

    def step(self) -> None:
        self._drop_those_over()
        try:
            if len(self):
                self._run()
        except Exception as error:  # such as a lack of memory
            self._blame(error)
        self._drop_those_over()

    def _blame(self, error: Exception) -> None:
        """Several new rows are tried again one at a time. The others fail only if there was none."""
        new = [row for row in self._running if not row.reply]
        if len(new) > 1 and all(row.listener for row in new):
            self._release(new)
            self._waiting, self._suspects = new + self._waiting, new
            for row in new:
                row.computed = 0
            return
        for row in new or self._running or self._waiting[:1]:
            row.fail(error)

    def idle_step(self) -> None:
        """For a rank that is done, and must still run the layers that it shares with the others."""
        self._store.take(0, [])
        self._store.fit(max(self._store.columns, 1), 1)
        shape, indices = lay_out_pass(self._runner, [Stretch(np.zeros(1, np.int64), 0, 1)])
        run_pass(self._runner, self._store, shape, self._runner.place(indices))
