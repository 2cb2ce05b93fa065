"""A loaded model that answers requests. Every command that answers audio does so through this."""

import contextlib
from collections.abc import Iterator, Sequence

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
        self.scheduler = scheduler_for(runner, most_rows, prompt_tokens)
        self._hear = Hearing(runner, processor, kept_tokens)

    def prepare(self, requests: Sequence[CheckedRequest]) -> list[PreparedRequest]:
        heard = self._hear([clip for request in requests for clip in request.clips])
        return list(map(self.preparer.prepare, requests, by_clip(heard, (len(one.clips) for one in requests))))

    def answer(self, requests: Sequence[CheckedRequest], lockstep: Ranks | None = None) -> list[Reply]:
        """Ranks in `lockstep` must all call this equally often, if need be with no requests."""

        def work() -> list[Reply]:
            rows = list(map(Row, self.prepare(requests)))
            drain(self.scheduler, rows, lockstep)
            return [self.preparer.read(row.request, row.reply) for row in rows]

        with answering(self.runner):
            return self.runner.gathered(work)
