"""A job's events as OpenAI's responses, whole or as server-sent events."""

import html
import json
import statistics
import time
import uuid
import zlib
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from fastapi.responses import JSONResponse, PlainTextResponse, Response

from ultravox.engine.generate.rows import TokenOdds
from ultravox.model.chat.chat_text import ChatText
from ultravox.model.chat.messages import without_breaks
from ultravox.model.chat.reply_reading import Reply
from ultravox.serving.jobs import Event, Job, Written
from ultravox.serving.refusals import Refusal
from ultravox.serving.request_forms import ChatRequest, TranscriptionRequest

Body = dict[str, Any]


def _counts(event: Event) -> list[int]:
    return [sum(own) for own in zip(*(piece.counts for piece in event.pieces), strict=True)]


def _usage(event: Event) -> Body:
    prompt, audio, cached, written = _counts(event)
    totals = {"prompt_tokens": prompt, "completion_tokens": written, "total_tokens": prompt + written}
    return totals | {"prompt_tokens_details": {"audio_tokens": audio, "cached_tokens": cached}}


def _verdict(reply: Reply) -> Body:
    """Our own fields of a message, which are known only at its end."""
    return {name: value for name, value in reply.message.items() if name in ("confidence", "withheld_calls", "notice")}


def _message(reply: Reply) -> Body:
    message = {name: value for name, value in reply.message.items() if value and name != "finish_reason"}
    return message | {"content": reply.words or (None if reply.calls else "")} | _verdict(reply)


def _token(chat: ChatText, token: int, logprob: float) -> Body:
    """A token that is only a part of a character has no bytes. JSON has no minus infinity."""
    text = without_breaks(chat.decode([token]))
    return {"token": text, "logprob": max(logprob, -9999.0), "bytes": None if "\ufffd" in text else list(text.encode())}


class ChatResponse:
    def __init__(self, model: str, form: ChatRequest, chat: ChatText) -> None:
        self._head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._form, self._chat, self._has_begun = form, chat, False

    def _logprobs(self, odds: list[TokenOdds]) -> Body | None:
        content = [
            _token(self._chat, one.token, one.logprob) | {"top_logprobs": [_token(self._chat, *top) for top in one.top]}
            for one in odds
        ]
        return {"content": content, "refusal": None} if self._form.logprobs else None

    def whole(self, event: Event, reply: Reply) -> Response:
        choice = {"index": 0, "message": _message(reply), "finish_reason": reply.finish_reason}
        choice |= {"logprobs": self._logprobs(event.odds)}
        return JSONResponse(self._head | {"object": "chat.completion", "choices": [choice], "usage": _usage(event)})

    def _chunk(self, delta: Body, reason: str | None = None, **more: Any) -> Body:
        choice = {"index": 0, "delta": delta, "finish_reason": reason, **more}
        return self._head | {"object": "chat.completion.chunk", "choices": [choice]}

    def chunks(self, event: Event) -> Iterator[Body]:
        if not self._has_begun:
            self._has_begun = True
            yield self._chunk({"role": "assistant", "content": ""})
        if event.reasoning:
            yield self._chunk({"reasoning_content": event.reasoning})
        if event.words or event.odds:
            yield self._chunk({"content": event.words}, logprobs=self._logprobs(event.odds))
        if event.reply:
            for index, call in enumerate(_message(event.reply).get("tool_calls", [])):
                yield self._chunk({"tool_calls": [{"index": index, **call}]})
            verdict = _verdict(event.reply)
            for index, call in enumerate(verdict.get("withheld_calls", [])):
                call["index"] = index  # OpenAI's client needs it to put a streamed list together
            yield self._chunk(verdict, event.reply.finish_reason)
            if self._form.stream_options.include_usage:
                yield self._chunk({}) | {"choices": [], "usage": _usage(event)}


def _clock(seconds: float, mark: str) -> str:
    whole, thousandths = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{mark}{thousandths:03}"


def _subtitles(pieces: list[Written], is_vtt: bool) -> str:
    """A cue's text stays on one line, and in WebVTT is escaped, so that it cannot be read as a time or a tag."""
    cues, mark = ["WEBVTT\n"] if is_vtt else [], "." if is_vtt else ","
    for number, piece in enumerate((piece for piece in pieces if piece.reply.words.strip()), 1):
        text = " ".join(piece.reply.words.split())
        text = html.escape(text, quote=False) if is_vtt else text.replace("-->", "->")
        cues.append(f"{number}\n{_clock(piece.start, mark)} --> {_clock(piece.end, mark)}\n{text}\n")
    return "\n".join(cues)


def _segment(number: int, piece: Written) -> Body:
    text, logprobs = piece.reply.words, [max(one.logprob, -9999.0) for one in piece.odds]
    return {
        "id": number,
        "start": round(piece.start, 3),
        "end": round(piece.end, 3),
        "text": text,
        "tokens": [one.token for one in piece.odds],
        "avg_logprob": statistics.fmean(logprobs) if logprobs else None,
        "compression_ratio": len(text.encode()) / len(zlib.compress(text.encode())),
        "finish_reason": piece.reply.finish_reason,
    }


class TranscriptionResponse:
    """`finish_reason` is ours: without it, a transcript that was cut off would pass for a whole one."""

    def __init__(self, form: TranscriptionRequest, chat: ChatText) -> None:
        self._form, self._chat = form, chat

    def _logprobs(self, odds: list[TokenOdds]) -> Body:
        return {"logprobs": [_token(self._chat, one.token, one.logprob) for one in odds]} if self._form.include else {}

    def _body(self, event: Event, reply: Reply) -> Body:
        prompt, _, _, written = _counts(event)
        usage = {"type": "tokens", "input_tokens": prompt, "output_tokens": written, "total_tokens": prompt + written}
        logprobs = self._logprobs([one for piece in event.pieces for one in piece.odds])
        return {
            "text": reply.words,
            "usage": usage,
            "finish_reason": reply.finish_reason,
            **_verdict(reply),
            **logprobs,
        }

    def whole(self, event: Event, reply: Reply) -> Response:
        kind, headers, body = (
            self._form.response_format,
            {"X-Finish-Reason": reply.finish_reason},
            self._body(event, reply),
        )
        if kind == "verbose_json":
            seconds, language = event.pieces[-1].end, self._form.language or "unknown"
            body |= {"task": "transcribe", "language": language, "duration": seconds}
            body |= {"usage": {"type": "duration", "seconds": seconds}}
            body |= {"segments": [_segment(*one) for one in enumerate(event.pieces)]}
        if kind.endswith("json"):
            return JSONResponse(body, headers=headers)
        text = reply.words + "\n" if kind == "text" else _subtitles(event.pieces, kind == "vtt")
        return PlainTextResponse(text, headers=headers, media_type="text/vtt" if kind == "vtt" else None)

    def chunks(self, event: Event) -> Iterator[Body]:
        if event.words:
            yield {"type": "transcript.text.delta", "delta": event.words, **self._logprobs(event.odds)}
        if event.reply:
            yield {"type": "transcript.text.done", **self._body(event, event.reply)}


def _sent(bodies: list[Body]) -> str:
    return "".join(f"data: {json.dumps(body)}\n\n" for body in bodies)


async def event_stream(job: Job, event: Event, chunks: Callable[[Event], Iterator[Body]]) -> AsyncIterator[str]:
    """`event` is the job's first."""
    try:
        yield _sent(list(chunks(event)))
        while event.reply is None:
            yield _sent(list(chunks(event := await job.next_event())))
    except Refusal as refusal:
        yield _sent([refusal.body])
    yield "data: [DONE]\n\n"
