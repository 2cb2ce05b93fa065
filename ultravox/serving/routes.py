"""The API's routes, and the demo's page."""

import asyncio
import threading
import time
from pathlib import Path

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from fastapi.staticfiles import StaticFiles
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException

from ultravox.engine.generate.responder import Responder
from ultravox.model.audio.audio_files import with_header
from ultravox.model.chat.reply_reading import Reply
from ultravox.serving.access import Access
from ultravox.serving.engine_thread import EngineThread
from ultravox.serving.gate import Gate
from ultravox.serving.intake import Ask, Intake
from ultravox.serving.jobs import Job
from ultravox.serving.opening import open_model
from ultravox.serving.refusals import Refusal
from ultravox.serving.request_forms import ChatRequest, TranscriptionRequest
from ultravox.serving.response_forms import ChatResponse, TranscriptionResponse, event_stream
from ultravox.serving.settings import ServerSettings

# A longer prompt is read over several passes, so that running replies do not stall behind it.
_PROMPT_TOKENS_A_PASS = 512


class Service:
    """It answers while its `engine` runs."""

    def __init__(self, settings: ServerSettings) -> None:
        runner, processor, opening = open_model(settings)
        self.responder = Responder(
            runner, processor, settings.max_running, settings.max_context_tokens, _PROMPT_TOKENS_A_PASS
        )
        self._settings, self._intake = settings, Intake(self.responder.preparer, opening, settings)
        self.engine = EngineThread(self.responder, settings.max_running)
        self._model = {"id": settings.model, "object": "model", "created": int(time.time()), "owned_by": "ultravox"}

    async def _answer(self, request: Request, ask: Ask, writer: ChatResponse | TranscriptionResponse) -> Response:
        """The response waits for the first token, so that a failure before it still gets its status."""
        self.engine.submit(job := Job(self.responder.preparer, ask, request.state.is_over))
        first = await job.next_event()
        if first.reply and not ask.streams:
            response = writer.whole(first, first.reply)
        else:
            unbuffered = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            response = StreamingResponse(event_stream(job, first, writer.chunks), 200, unbuffered, "text/event-stream")
        if ask.ignored:
            response.headers["X-Ignored-Fields"] = ", ".join(ask.ignored)
        return response

    async def chat(self, request: Request) -> Response:
        form = await asyncio.to_thread(ChatRequest.model_validate_json, await request.body())
        ask = await asyncio.to_thread(self._intake.chat, form)
        return await self._answer(request, ask, ChatResponse(self._settings.model, form, self.responder.processor.chat))

    async def reply(self, form: ChatRequest) -> Reply:
        """For a caller that does not come over HTTP."""
        ask, is_over = await asyncio.to_thread(self._intake.chat, form), threading.Event()
        self.engine.submit(job := Job(self.responder.preparer, ask, is_over))
        try:
            while (reply := (await job.next_event()).reply) is None:
                pass
            return reply
        finally:
            is_over.set()

    async def transcribe(self, request: Request) -> Response:
        async with request.form(max_files=1) as given:
            if not isinstance(upload := given.get("file"), UploadFile):
                raise Refusal("Upload the audio as the field 'file' of a multipart form.", param="file")
            file = with_header(await upload.read(), upload.filename or "")
            form = TranscriptionRequest.of_form([(name, one) for name, one in given.multi_items() if name != "file"])
        ask = await asyncio.to_thread(self._intake.transcription, form, file)
        return await self._answer(request, ask, TranscriptionResponse(form, self.responder.processor.chat))

    async def models(self) -> Response:
        return JSONResponse({"object": "list", "data": [self._model]})

    async def model(self, name: str) -> Response:
        if name != self._settings.model:
            raise Refusal(f"This server's model is {self._settings.model}.", "model_not_found", "model", 404)
        return JSONResponse(self._model)

    async def health(self) -> Response:
        is_alive = self.engine.is_alive
        return (
            JSONResponse({"status": "ok", **self.engine.load}) if is_alive else JSONResponse({"status": "failed"}, 503)
        )

    def app(self, api_key: str | None = None, with_page: bool = False) -> FastAPI:
        settings = self._settings
        app = FastAPI(openapi_url=None)  # its pages of docs would load scripts from other hosts
        app.post("/v1/chat/completions")(self.chat)
        app.post("/v1/audio/transcriptions")(self.transcribe)
        app.get("/v1/models")(self.models)
        app.get("/v1/models/{name:path}")(self.model)
        app.get("/health")(self.health)
        if with_page:
            app.mount("/", StaticFiles(directory=Path(__file__).parent / "page", html=True))
        app.add_exception_handler(HTTPException, lambda _, error: Refusal.of(error).response)
        app.add_middleware(
            Gate,
            Access(api_key, settings.allowed_hosts),
            settings.max_body_mb,
            settings.max_running + settings.max_waiting,
        )
        return app
