"""Decides how much of a row's draft a pass checks. A token that is wrong costs its arithmetic, and saves no pass."""

import math

import torch

from ultravox.engine.generate.rows import Row

_LONGEST = 64
# A pass costs as much as this many more tokens in it would: it reads every weight, and launches every kernel.
_PASS_TOKENS = {"cpu": 14}
_ACCELERATOR_PASS_TOKENS = 200
# The share of drafted tokens that are right is judged from about this many recent ones, after a hopeful start.
_MEMORY, _FIRST_RIGHT, _FIRST_CHECKED = 200, 19.0, 20.0


class Drafter:
    def __init__(self, device: torch.device) -> None:
        self._pass_tokens = _PASS_TOKENS.get(device.type, _ACCELERATOR_PASS_TOKENS)
        self._right = self._checked = 0.0

    def draft(self, row: Row, rows_in_pass: int) -> list[int]:
        """It ends where the chance of getting so far no longer repays one more token."""
        request, chance = row.request, (self._right + _FIRST_RIGHT) / (self._checked + _FIRST_CHECKED)
        worthwhile = math.log(rows_in_pass / (rows_in_pass + self._pass_tokens)) / math.log(chance)
        longest = min(max(int(worthwhile), 1), _LONGEST, request.options.max_new_tokens - len(row.reply) - 1)
        return next(filter(None, (one.draft(row.reply) for one in request.steering)), [])[:longest]

    def learn(self, draft: list[int], written: list[int]) -> None:
        """`written` is what the row chose in the pass that checked `draft`."""
        for drafted, chosen in zip(draft, written, strict=False):
            self._right += (drafted == chosen) - self._right / _MEMORY
            self._checked += 1 - self._checked / _MEMORY
