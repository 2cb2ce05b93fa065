"""A request on its way through the engine. The engine's thread writes its events, and the server's loop reads them."""

import asyncio
import contextlib
import dataclasses
import threading
from dataclasses import dataclass

from ultravox.data.tokenization import AUDIO_ID
from ultravox.engine.forward.listening import HeardClip, guided, joined_vectors, prompt_ids
from ultravox.engine.forward.runner import ModelRunner
from ultravox.engine.generate.open_rows import OpenRow
from ultravox.engine.generate.prompts import Prompts
from ultravox.model.audio.processor import UltravoxProcessor
from ultravox.model.chat.chat_text import PROBE_TOOL
from ultravox.model.chat.reply_reading import Prompt, Reply
from ultravox.serving.hearing import Clip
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

    def __init__(self, runner: ModelRunner, processor: UltravoxProcessor, ask: Ask, is_over: threading.Event) -> None:
        self._runner, self._processor, self._ask, self.has_left = runner, processor, ask, is_over.is_set
        self._loop, self._events = asyncio.get_running_loop(), asyncio.Queue[Event | Refusal]()
        self.clips = ask.clips
        self._prompt: Prompt
        self._said, self._has_sent_reasoning = "", False

    async def next_event(self) -> Event:
        if isinstance(event := await self._events.get(), Refusal):
            raise event
        return event

    def start(self, heard: dict[Clip, HeardClip]) -> OpenRow:
        """A hint is part of the prompt, so its tokens are known only once the clips have been heard."""
        runner, processor, ask = self._runner, self._processor, self._ask
        self._prompt, clips = processor.replies.prompt(ask.turns, ask.tools), [heard[clip] for clip in ask.clips]
        ids = prompt_ids(processor, self._prompt.text, clips)
        longest = min(ask.decoding.max_new_tokens, ask.limit.room_after(len(ids)))
        of_clips = (clip.mark for clip in ask.clips for _ in range(len(heard[clip].vectors)))
        marks = [next(of_clips) if token == AUDIO_ID else token for token in ids.tolist()]
        prompts = Prompts([ids], joined_vectors(runner, clips))
        decoding = dataclasses.replace(ask.decoding, max_new_tokens=longest)
        return OpenRow(runner, prompts, marks, guided(decoding, runner, processor, [(ask.turns, clips)]), self)

    def _send(self, event: Event | Refusal) -> None:
        with contextlib.suppress(RuntimeError):  # a forced exit has closed the loop
            self._loop.call_soon_threadsafe(self._events.put_nowait, event)

    def fail(self, error: Exception) -> None:
        self._send(Refusal.of(error))

    def _read(self, row: OpenRow) -> Reply:
        guard = self._ask.decoding.loop_guard_tokens or 0
        return self._processor.replies.read(row.reply, self._prompt, self._runner.model.stop_ids, guard)

    def _words_so_far(self, row: OpenRow) -> str:
        prompt, reader = self._prompt, self._processor.replies
        if reader.chat.carries_tools:  # calls are then read even where no tools were offered, so they are not words
            prompt = dataclasses.replace(prompt, tools=prompt.tools or [PROBE_TOOL])
        return reader.read_so_far(row.reply, prompt, self._ask.decoding.loop_guard_tokens or 0)

    def _finish(self, row: OpenRow) -> None:
        reply = self._read(row)
        if (words := _before_stop(reply.words, self._ask.stops)) is not None:
            reply = Reply(words, words, reply.reasoning)
        said = self._said.lstrip() if reply.calls else self._said
        usage = Usage(len(row.ids), len(row.heard), max(len(row.ids) - row.computed, 0), len(row.reply))
        self._send(Event(reply.words[len(said) :], None if self._has_sent_reasoning else reply.reasoning, reply, usage))

    def hear(self, row: OpenRow) -> None:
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
