"""The API's routes, and the demo's page."""

import asyncio
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, PlainTextResponse, Response, StreamingResponse
from fastapi.staticfiles import StaticFiles
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException

from ultravox.engine.generate.responder import Responder
from ultravox.model.audio.audio_files import with_header
from ultravox.model.chat.messages import AUDIO_PLACEHOLDER
from ultravox.serving.engine_thread import EngineThread
from ultravox.serving.gate import Gate
from ultravox.serving.intake import Ask, Intake
from ultravox.serving.jobs import Job
from ultravox.serving.opening import open_model
from ultravox.serving.refusals import Refusal
from ultravox.serving.request_forms import ChatRequest, TranscriptionRequest
from ultravox.serving.response_forms import ChatResponse, event_stream, transcription, transcription_chunks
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

    async def _answer(self, request: Request, ask: Ask, whole: Callable[..., Response], chunks: Any) -> Response:
        """The response waits for the first token, so that a failure before it still gets its status."""
        job = Job(self.responder.preparer, ask, request.state.is_over)
        self.engine.submit(job)
        first = await job.next_event()
        if not ask.streams:
            return whole(first.reply, first.usage)
        unbuffered = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return StreamingResponse(event_stream(job, first, chunks), headers=unbuffered, media_type="text/event-stream")

    async def chat(self, request: Request) -> Response:
        form = await asyncio.to_thread(ChatRequest.model_validate_json, await request.body())
        ask = await asyncio.to_thread(self._intake.chat, form)
        writer = ChatResponse(self._settings.model, bool(form.stream_options.include_usage))
        return await self._answer(request, ask, lambda *last: JSONResponse(writer.whole(*last)), writer.chunks)

    async def transcribe(self, request: Request) -> Response:
        async with request.form(max_files=1) as given:
            if not isinstance(upload := given.get("file"), UploadFile):
                raise Refusal("Upload the audio as the field 'file' of a multipart form.", param="file")
            file = with_header(await upload.read(), upload.filename or "")
            words = [*given.getlist("hot_words"), *given.getlist("hot_words[]")]
            fields = {name: value for name, value in given.items() if name not in ("file", "hot_words[]") and value}
        form = TranscriptionRequest.model_validate(
            fields | {"hot_words": words[0] if len(words) == 1 else words or None}
        )
        ask = await asyncio.to_thread(self._intake.transcription, form, file)

        def whole(*last: Any) -> Response:
            body = transcription(*last)
            return JSONResponse(body) if form.response_format == "json" else PlainTextResponse(body["text"] + "\n")

        response = await self._answer(request, ask, whole, transcription_chunks)
        # Applications send these as a matter of course, so refusing them would shut those out.
        unused = {"language": form.language, "prompt": AUDIO_PLACEHOLDER not in form.prompt and form.prompt}
        if names := [name for name, value in unused.items() if value]:
            response.headers["X-Ignored-Fields"] = ", ".join(names)
        return response

    async def models(self) -> Response:
        return JSONResponse({"object": "list", "data": [self._model]})

    async def model(self, name: str) -> Response:
        if name != self._settings.model:
            raise Refusal(f"This server's model is {self._settings.model}.", "model_not_found", "model", 404)
        return JSONResponse(self._model)

    async def health(self) -> Response:
        engine = self.engine
        load = {"running": len(engine.batch), "waiting": engine.waiting}
        return JSONResponse({"status": "ok", **load}) if engine.is_alive else JSONResponse({"status": "failed"}, 503)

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
        app.add_middleware(Gate, api_key, settings.max_body_mb, settings.max_running + settings.max_waiting)
        return app
