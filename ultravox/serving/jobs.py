"""A request on its way through the engine. The engine's thread writes its events, and the server's loop reads them."""

import asyncio
import contextlib
import dataclasses
import secrets
import threading
from dataclasses import dataclass

from ultravox.engine.generate.rows import Row
from ultravox.model.chat.chat_text import PROBE_TOOL
from ultravox.model.chat.reply_reading import Reply
from ultravox.model.request import Preparer
from ultravox.serving.intake import Ask
from ultravox.serving.refusals import Refusal


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    audio_tokens: int
    cached_tokens: int
    completion_tokens: int


@dataclass(frozen=True)
class Event:
    """What the reply has gained. The last also has the whole `reply`, and its `usage`."""

    words: str
    reasoning: str | None = None
    reply: Reply | None = None
    usage: Usage | None = None


def _before_stop(text: str, stops: list[str]) -> str | None:
    return min((text.partition(stop)[0] for stop in stops if stop in text), key=len, default=None)


def _sure_of_no_stop(text: str, stops: list[str]) -> str:
    begun = (size for stop in stops for size in range(1, min(len(stop), len(text) + 1)) if text.endswith(stop[:size]))
    return text[: len(text) - max(begun, default=0)]


class Job:
    """Made on the server's loop. Whoever sets `is_over` ends it."""

    def __init__(self, preparer: Preparer, ask: Ask, is_over: threading.Event) -> None:
        self._preparer, self._ask, self.request, self.has_left = preparer, ask, ask.request, is_over.is_set
        self._loop, self._events = asyncio.get_running_loop(), asyncio.Queue[Event | Refusal]()
        self._said, self._has_sent_reasoning = "", False

    async def next_event(self) -> Event:
        if isinstance(event := await self._events.get(), Refusal):
            raise event
        return event

    def _send(self, event: Event | Refusal) -> None:
        with contextlib.suppress(RuntimeError):  # a forced exit has closed the loop
            self._loop.call_soon_threadsafe(self._events.put_nowait, event)

    def fail(self, error: Exception) -> None:
        self._send(Refusal.of(error))

    def _read(self, row: Row) -> Reply:
        return self._preparer.read(row.request, row.reply)

    def _words_so_far(self, row: Row) -> str:
        request, prompt = row.request, row.request.prompt
        if self._preparer.chat.carries_tools and not prompt.tools:  # calls are read even then, so they are not words
            request = dataclasses.replace(request, prompt=dataclasses.replace(prompt, tools=[PROBE_TOOL]))
        return self._preparer.read_so_far(request, row.reply)

    def _finish(self, row: Row) -> None:
        reply = self._read(row)
        if (words := _before_stop(reply.words, self._ask.stops)) is not None:
            reply = Reply(words, words, reply.reasoning)
        said = self._said.lstrip() if reply.calls else self._said
        # A client may keep no history that would tell a number which call it is at.
        reply = dataclasses.replace(
            reply, calls=[call | {"id": f"call_{secrets.token_hex(12)}"} for call in reply.calls]
        )
        tokens = len(row.request.marks)
        usage = Usage(tokens, len(row.request.vectors), tokens - row.computed, len(row.reply))
        self._send(Event(reply.words[len(said) :], None if self._has_sent_reasoning else reply.reasoning, reply, usage))

    def hear(self, row: Row) -> None:
        ask = self._ask
        words = self._words_so_far(row) if (ask.streams or ask.stops) and not row.has_ended else ""
        if row.has_ended or _before_stop(words, ask.stops) is not None:
            row.has_ended = True
            self._finish(row)
        elif ask.streams and (new := _sure_of_no_stop(words, ask.stops)[len(self._said) :]):
            self._send(Event(new, None if self._has_sent_reasoning else self._read(row).reasoning))
            self._said, self._has_sent_reasoning = self._said + new, True
        elif ask.streams and len(row.reply) == 1:
            self._send(Event(""))  # the response begins, though its first words may be far off
