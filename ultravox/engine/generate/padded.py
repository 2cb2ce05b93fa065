"""The fallback for an LLM outside the packed families, whose cache only transformers knows."""

from typing import Any

import torch

from ultravox.engine.forward.runner import ModelRunner
from ultravox.engine.generate.choosing import choose_next
from ultravox.engine.generate.rows import Row
from ultravox.model.request import Options, PreparedRequest, padded_inputs
from ultravox.model.steering.protocol import sent


class PaddedScheduler:
    """`step` runs the rows that it has to their ends."""

    method = (
        "This LLM is outside the packed families, so requests run in padded batches: each waits for the running batch "
        "to end, and no prefix is shared."
    )

    def __init__(self, runner: ModelRunner) -> None:
        self._runner, self._rows = runner, list[Row]()

    def __len__(self) -> int:
        return len(self._rows)

    def add(self, row: Row) -> None:
        row.computed = len(row.request.marks)
        self._rows.append(row)

    def _choose(self, _ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """A logits processor that leaves each row only the token that was chosen for it."""
        going = [place for place, row in enumerate(self._rows) if not row.is_over]
        choose_next([self._rows[place] for place in going], scores[sent(going, scores.device)])
        chosen = sent([row.reply[-1:] or [0] for row in self._rows], scores.device)
        return torch.full_like(scores, -torch.inf).scatter_(1, chosen, 0)

    def _are_over(self, ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return sent([row.is_over for row in self._rows], ids.device, torch.bool)

    def step(self) -> None:
        model, requests = self._runner.model, [row.request for row in self._rows]
        try:
            model.generate_from(
                **padded_inputs(model, requests),
                logits_processor=[self._choose],
                stopping_criteria=[self._are_over],
                max_new_tokens=max(request.options.max_new_tokens for request in requests),
                loop_guard_tokens=0,
                synced_gpus=self._runner.is_sharded,
            )
        except Exception as error:
            for row in [row for row in self._rows if not (row.is_over and row.listener)]:
                row.fail(error)
        finally:
            self._rows = []

    def idle_step(self) -> None:
        """For a rank with no rows, which must still run the layers that it shares with the others."""
        none = torch.zeros(0, self._runner.model.multi_modal_projector.text_width)
        self.add(Row(PreparedRequest([0], none, Options(max_new_tokens=1))))
        self.step()
