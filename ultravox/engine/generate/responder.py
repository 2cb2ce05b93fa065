"""A loaded model that answers requests. Every command that answers audio does so through this."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence

import torch

from ultravox.engine.forward.runner import ModelRunner
from ultravox.engine.generate.hearing import Hearing
from ultravox.engine.generate.padded import PaddedScheduler
from ultravox.engine.generate.rows import Row
from ultravox.engine.generate.scheduler import Scheduler
from ultravox.model.audio.processor import UltravoxProcessor
from ultravox.model.chat.reply_reading import Reply
from ultravox.model.input_errors import InputError
from ultravox.model.listening.heard_clips import by_clip
from ultravox.model.request import CheckedRequest, PreparedRequest, Preparer
from ultravox.model.weights.rounded_layers import rounding_once
from ultravox.runtime.ranks import Ranks

# Where no reply waits behind them, prompts are read in few passes, as each gathers a sharded LLM anew.
_PROMPT_TOKENS_A_PASS = 8192


def scheduler_for(
    runner: ModelRunner, most_rows: int, prompt_tokens: int = _PROMPT_TOKENS_A_PASS
) -> Scheduler | PaddedScheduler:
    return Scheduler(runner, most_rows, prompt_tokens) if runner.packs_tokens else PaddedScheduler(runner)


@contextlib.contextmanager
def answering(runner: ModelRunner) -> Iterator[None]:
    """Hear and step inside this."""
    with torch.no_grad(), rounding_once(runner.model.language_model):
        yield


def drain(scheduler: Scheduler | PaddedScheduler, rows: Sequence[Row], lockstep: Ranks | None = None) -> None:
    """Adds the rows, and steps until all have ended. `lockstep` is the ranks that share a sharded model."""
    for row in rows:
        scheduler.add(row)
    try:
        while any(lockstep.gather(len(scheduler)) if lockstep else [len(scheduler)]):
            (scheduler.step if len(scheduler) else scheduler.idle_step)()
    except FloatingPointError as error:
        raise InputError(str(error)) from error


class Responder:
    """It remembers prompts and up to `kept_tokens` of clips, so it serves only while the weights stay as they are."""

    def __init__(
        self,
        runner: ModelRunner,
        processor: UltravoxProcessor,
        most_rows: int,
        kept_tokens: int = 0,
        prompt_tokens: int = _PROMPT_TOKENS_A_PASS,
    ) -> None:
        self.runner, self.processor, self.preparer = runner, processor, Preparer(runner.model, processor)
        self._most_rows, self._kept_tokens, self._prompt_tokens = most_rows, kept_tokens, prompt_tokens
        self.start_afresh()

    def start_afresh(self) -> None:
        self.scheduler = scheduler_for(self.runner, self._most_rows, self._prompt_tokens)
        self.hear = Hearing(self.runner, self.processor, self._kept_tokens)

    def prepare(self, requests: Sequence[CheckedRequest]) -> list[PreparedRequest]:
        heard = self.hear([clip for request in requests for clip in request.clips])
        return list(map(self.preparer.prepare, requests, by_clip(heard, (len(one.clips) for one in requests))))

    def _answer_batch(self, batch: list[CheckedRequest], lockstep: Ranks | None) -> list[Reply]:
        rows = list(map(Row, self.prepare(batch)))
        drain(self.scheduler, rows, lockstep)
        return [self.preparer.read(row.request, row.reply, row.logprob) for row in rows]

    def answer(self, requests: Sequence[Iterable[CheckedRequest]], lockstep: Ranks | None = None) -> list[Reply]:
        """Each request is its pieces. Ranks in `lockstep` must all call this equally often, if need be with none."""
        pieces, written = (
            ((place, one) for place, own in enumerate(requests) for one in own),
            [list[Reply]() for _ in requests],
        )
        with answering(self.runner):
            while True:
                batch = list(itertools.islice(pieces, self._most_rows))
                if not any(lockstep.gather(bool(batch)) if lockstep else [batch]):
                    return list(map(Reply.joined, written))
                work = functools.partial(self._answer_batch, [one for _, one in batch], lockstep)
                for (place, _), reply in zip(batch, self.runner.gathered(work), strict=True):
                    written[place].append(reply)
