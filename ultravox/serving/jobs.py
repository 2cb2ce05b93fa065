"""A request on its way through the engine. The engine's thread writes its events, and the server's loop reads them."""

import asyncio
import contextlib
import dataclasses
import secrets
import threading
from collections import deque
from dataclasses import dataclass, field

from ultravox.engine.generate.rows import Row, TokenOdds
from ultravox.model.chat.chat_text import PROBE_TOOL
from ultravox.model.chat.reply_reading import Reply
from ultravox.model.listening.heard_clips import HeardClip
from ultravox.model.request import CheckedRequest, Preparer
from ultravox.serving.intake import Ask
from ultravox.serving.refusals import Refusal


@dataclass(frozen=True)
class Written:
    """A finished piece. `counts` is its prompt's tokens, those of audio, those already known, and its reply's."""

    start: float
    end: float
    reply: Reply
    counts: tuple[int, int, int, int] = (0, 0, 0, 0)
    odds: list[TokenOdds] = field(default_factory=list)


@dataclass(frozen=True)
class Event:
    """What the reply has gained. The last also has the whole `reply`, and the `pieces` that it is joined from."""

    words: str
    reasoning: str | None = None
    odds: list[TokenOdds] = field(default_factory=list)
    reply: Reply | None = None
    pieces: list[Written] = field(default_factory=list)


def _before_stop(text: str, stops: list[str]) -> str | None:
    return min((text.partition(stop)[0] for stop in stops if stop in text), key=len, default=None)


def _sure_of_no_stop(text: str, stops: list[str]) -> str:
    begun = (size for stop in stops for size in range(1, min(len(stop), len(text) + 1)) if text.endswith(stop[:size]))
    return text[: len(text) - max(begun, default=0)]


class Piece:
    """A whole request, or one stretch of its long clip. It listens to its row."""

    def __init__(self, job: "Job", request: CheckedRequest) -> None:
        self.job, self.request, self.has_left, self.fail = job, request, job.has_left, job.fail
        self.heard: list[HeardClip] = []
        self.written: Written | None = None

    def finish(self, reply: Reply, row: Row | None = None) -> None:
        self.written = Written(self.request.start, self.request.start + self.request.seconds, reply)
        if row:
            tokens = len(row.request.marks)
            counts = (tokens, len(row.request.vectors), tokens - row.computed, len(row.reply))
            self.written = dataclasses.replace(self.written, counts=counts, odds=row.odds)
        self.job.collect()

    def _words_so_far(self, row: Row) -> str:
        preparer, request, prompt = self.job.preparer, row.request, row.request.prompt
        if preparer.chat.carries_tools and not prompt.tools:  # calls are read even then, so they are not words
            request = dataclasses.replace(request, prompt=dataclasses.replace(prompt, tools=[PROBE_TOOL]))
        return preparer.read_so_far(request, row.reply)

    def hear(self, row: Row) -> None:
        job, ask = self.job, self.job.ask
        is_watched = (ask.streams or ask.stops) and not (row.has_ended or self.request.is_piece)
        words = self._words_so_far(row) if is_watched else ""
        if row.has_ended or _before_stop(words, ask.stops) is not None:
            row.has_ended = True
            self.finish(job.preparer.read(row.request, row.reply, row.logprob), row)
        elif job.is_new(words):
            so_far = None if job.said else job.preparer.read(row.request, row.reply, row.logprob)
            job.tell(words, so_far.reasoning if so_far else None, row.odds)
        elif ask.streams and len(row.reply) == 1:
            job.send(Event(""))  # the response begins, though its first words may be far off


class Job:
    """Made on the server's loop. Whoever sets `is_over` ends it. `running` is its unfinished pieces, in order."""

    def __init__(self, preparer: Preparer, ask: Ask, is_over: threading.Event) -> None:
        self.preparer, self.ask, self._is_over, self._has_ended = preparer, ask, is_over, False
        self._loop, self._events = asyncio.get_running_loop(), asyncio.Queue[Event | Refusal]()
        self.running, self._written = deque[Piece](), list[Written]()
        self.next_request: CheckedRequest | None = next(ask.pieces)
        self.said, self._odds_told = "", 0

    def has_left(self) -> bool:
        return self._has_ended or self._is_over.is_set()

    async def next_event(self) -> Event:
        if isinstance(event := await self._events.get(), Refusal):
            raise event
        return event

    def send(self, event: Event | Refusal) -> None:
        with contextlib.suppress(RuntimeError):  # a forced exit has closed the loop
            self._loop.call_soon_threadsafe(self._events.put_nowait, event)

    def fail(self, error: Exception) -> None:
        if not self._has_ended:
            self._has_ended = True
            self.send(Refusal.of(error))

    def begin_piece(self, request: CheckedRequest) -> Piece:
        self.running.append(piece := Piece(self, request))
        self.next_request = next(self.ask.pieces, None)
        return piece

    def is_new(self, words: str) -> bool:
        return self.ask.streams and len(_sure_of_no_stop(words, self.ask.stops)) > len(self.said)

    def tell(self, words: str, reasoning: str | None, odds: list[TokenOdds]) -> None:
        """`words` and `odds` are the reply's so far."""
        sure = _sure_of_no_stop(words, self.ask.stops)
        self.send(Event(sure[len(self.said) :], reasoning, odds[self._odds_told :]))
        self.said, self._odds_told = sure, len(odds)

    def collect(self) -> None:
        """Takes the pieces that have ended, in order, and ends the job after the last."""
        while self.running and (written := self.running[0].written):
            self._written.append(written)
            self.running.popleft()
        is_done = not (self.running or self.next_request)
        if not self._written or not (is_done or self.ask.streams or self.ask.stops):
            return
        reply, odds = Reply.joined([one.reply for one in self._written]), [o for one in self._written for o in one.odds]
        if (words := _before_stop(reply.words, self.ask.stops)) is not None:
            reply, is_done = Reply(words, words, reply.reasoning, confidence=reply.confidence), True
        if is_done:
            # A client may keep no history that would tell a number which call it is at.
            calls = [call | {"id": f"call_{secrets.token_hex(12)}"} for call in reply.calls]
            new = reply.words[len(self.said.lstrip() if calls else self.said) :]
            reply, self._has_ended = dataclasses.replace(reply, calls=calls), True
            self.send(Event(new, None if self.said else reply.reasoning, odds[self._odds_told :], reply, self._written))
        elif self.is_new(reply.words):
            self.tell(reply.words, None if self.said else reply.reasoning, odds)
