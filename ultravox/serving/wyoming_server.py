"""Speaks Wyoming, Home Assistant's protocol: audio gets its transcript and its intents, and text gets its intents."""

import asyncio
import base64
import contextlib
import io
import json
import logging
import socket
import threading
import time
import wave
from collections.abc import Iterator
from typing import Any

from wyoming import info
from wyoming.asr import Transcript
from wyoming.audio import AudioChunk, AudioStart, AudioStop
from wyoming.error import Error
from wyoming.event import Event, Eventable, async_read_event, async_write_event
from wyoming.intent import Entity, Intent, IntentsStart, IntentsStop, NotRecognized, Recognize

from ultravox.model.chat.messages import as_literal
from ultravox.model.chat.reply_reading import Reply
from ultravox.model.input_errors import InputError
from ultravox.serving.refusals import Refusal
from ultravox.serving.request_forms import ChatRequest
from ultravox.serving.routes import Service
from ultravox.serving.settings import ServerSettings

log = logging.getLogger(__name__)

_IDLE_SECONDS = 30
# Home Assistant takes a clip's transcript, and at once sends it back on a new connection to ask for its intent.
_REMEMBERED_SECONDS = 10


def _intent_events(reply: Reply) -> list[Eventable]:
    """An intent has no text, as Home Assistant would run that as a template."""
    context = {"confidence": reply.confidence} | ({"notice": reply.notice} if reply.notice else {})
    intents: list[Eventable] = [
        Intent(function["name"], [Entity(*item) for item in json.loads(function["arguments"]).items()], None, context)
        for function in (call["function"] for call in reply.message["tool_calls"])
    ]
    if not intents:
        return [NotRecognized(reply.words or None, context)]
    return [IntentsStart(), *intents, IntentsStop()] if intents[1:] else intents


def _as_part(chunks: list[AudioChunk]) -> dict[str, Any]:
    if len(formats := {(chunk.channels, chunk.width, chunk.rate) for chunk in chunks}) > 1:
        raise Refusal("The chunks of one clip must all have the same rate, width and channels.")
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((*formats.pop(), 0, "NONE", ""))
        writer.writeframes(b"".join(chunk.audio for chunk in chunks))
    return {"type": "input_audio", "input_audio": {"data": base64.b64encode(file.getvalue()).decode()}}


class _BoundedReader:
    """The library would read an event of whatever length its header states."""

    def __init__(self, reader: asyncio.StreamReader, max_body_mb: float) -> None:
        self._reader, self._max_body_mb, self.taken = reader, max_body_mb, 0

    def _take(self, size: int) -> None:
        self.taken += size
        if self.taken > self._max_body_mb * 2**20:
            message = f"The request is larger than {self._max_body_mb:g} MiB, the server's max_body_mb."
            raise OverflowError(message)  # as the library takes a ValueError for the connection's end

    async def readline(self) -> bytes:
        self._take(len(line := await self._reader.readline()))
        return line

    async def readexactly(self, size: int) -> bytes:
        self._take(size)
        return await self._reader.readexactly(size)


class WyomingServer:
    def __init__(self, service: Service, settings: ServerSettings) -> None:
        config, model = service.responder.preparer.config, service.responder.runner.model
        if not config.hint_config or settings.hints is False or not (config.default_tools or settings.tools):
            raise InputError(
                "wyoming_port needs a model with tools, and with hints to transcribe by, as configs/commands.yaml has."
            )
        languages = model.hint_decoder.languages
        about = ("ultravox", info.Attribution("ultravox", ""), True, "Turns speech into intents", None)
        self._info = info.Info(
            asr=[info.AsrProgram(*about, [info.AsrModel(*about, languages)])],
            intent=[info.IntentProgram(*about, [info.IntentModel(*about, languages)])],
        )
        self._service, self._settings, self._connections = service, settings, 0
        self._heard: dict[str, tuple[float, Reply]] = {}

    async def _ask(self, content: Any) -> Reply:
        return await self._service.reply(
            ChatRequest.model_validate({"messages": [{"role": "user", "content": content}]})
        )

    async def _to_audio(self, chunks: list[AudioChunk]) -> list[Eventable]:
        has_samples = any(chunk.audio for chunk in chunks)
        reply = await self._ask([_as_part(chunks)]) if has_samples else Reply.in_words("")
        self._heard = {text: one for text, one in self._heard.items() if one[0] > time.monotonic()}
        self._heard[text := (reply.hint or "").strip()] = time.monotonic() + _REMEMBERED_SECONDS, reply
        return [Transcript(text), *_intent_events(reply)]

    async def _to_text(self, text: str) -> list[Eventable]:
        """The reply to the audio stands, as the model heard more than its transcript."""
        until, reply = self._heard.pop(text := text.strip(), (0.0, Reply.in_words("")))
        return _intent_events(await self._ask(as_literal(text)) if text and until <= time.monotonic() else reply)

    async def _answer(self, event: Event, chunks: list[AudioChunk]) -> list[Eventable]:
        """The protocol has a server pass over the events that it has no use for."""
        if info.Describe.is_type(event.type):
            return [self._info]
        if Transcript.is_type(event.type) or Recognize.is_type(event.type):
            return await self._to_text(Recognize.from_event(event).text)
        if AudioChunk.is_type(event.type):
            chunks.append(AudioChunk.from_event(event))
        elif AudioStart.is_type(event.type) or AudioStop.is_type(event.type):
            whole, chunks[:] = list(chunks), []
            return await self._to_audio(whole) if AudioStop.is_type(event.type) else []
        return []

    async def _converse(self, reader: Any, writer: asyncio.StreamWriter) -> None:
        if self._connections > (places := self._settings.max_running + self._settings.max_waiting):
            raise Refusal(f"The server has {places} connections, its max_running and max_waiting.", "queue_full")
        chunks: list[AudioChunk] = []
        try:
            while event := await asyncio.wait_for(async_read_event(reader), _IDLE_SECONDS):
                for answer in await self._answer(event, chunks):
                    await asyncio.wait_for(async_write_event(answer.event(), writer), _IDLE_SECONDS)
                    reader.taken = reader.taken if chunks else 0
        except OverflowError as error:
            raise Refusal(str(error), "request_too_large") from error
        except (AttributeError, KeyError, TypeError, wave.Error) as error:
            raise Refusal(f"An event lacks a field, or has one of the wrong kind: {error}") from error

    async def _connected(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._connections += 1
        try:
            await self._converse(_BoundedReader(reader, self._settings.max_body_mb), writer)
        except (OSError, EOFError, asyncio.CancelledError):
            pass  # the client has left or fallen silent, or the server is closing
        except Exception as error:
            refusal = Refusal.of(error)
            with contextlib.suppress(OSError):
                await async_write_event(Error(str(refusal), refusal.code).event(), writer)
        finally:
            self._connections -= 1
            writer.close()

    async def _serve(self, listener: socket.socket, is_closed: threading.Event) -> None:
        server = await asyncio.start_server(self._connected, sock=listener)
        await asyncio.to_thread(is_closed.wait)
        server.close()

    @contextlib.contextmanager
    def running(self, listener: socket.socket) -> Iterator[None]:
        is_closed = threading.Event()
        thread = threading.Thread(target=asyncio.run, args=(self._serve(listener, is_closed),), name="wyoming")
        thread.start()
        log.info("Speaking Wyoming at %s, port %d.", *listener.getsockname()[:2])
        try:
            yield
        finally:
            is_closed.set()
            thread.join()
