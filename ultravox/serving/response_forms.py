"""A job's events as OpenAI's responses, whole or as server-sent events."""

import json
import time
import uuid
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from ultravox.model.chat.reply_reading import Reply
from ultravox.serving.jobs import Event, Job, Usage
from ultravox.serving.refusals import Refusal

Body = dict[str, Any]


def _usage(usage: Usage) -> Body:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"audio_tokens": usage.audio_tokens, "cached_tokens": usage.cached_tokens},
    }


def _message(reply: Reply) -> tuple[Body, str]:
    """And the reason that it ended."""
    message = {name: value for name, value in reply.message.items() if value}
    reason = message.pop("finish_reason")
    return message | {"content": reply.words or (None if reply.calls else "")}, reason


class ChatResponse:
    def __init__(self, model: str, with_usage: bool) -> None:
        self._head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._with_usage, self._has_begun = with_usage, False

    def whole(self, reply: Reply, usage: Usage) -> Body:
        message, reason = _message(reply)
        choice = {"index": 0, "message": message, "finish_reason": reason, "logprobs": None}
        return self._head | {"object": "chat.completion", "choices": [choice], "usage": _usage(usage)}

    def _chunk(self, delta: Body, reason: str | None = None) -> Body:
        choice = {"index": 0, "delta": delta, "finish_reason": reason}
        return self._head | {"object": "chat.completion.chunk", "choices": [choice]}

    def chunks(self, event: Event) -> Iterator[Body]:
        if not self._has_begun:
            self._has_begun = True
            yield self._chunk({"role": "assistant", "content": ""})
        if event.reasoning:
            yield self._chunk({"reasoning_content": event.reasoning})
        if event.words:
            yield self._chunk({"content": event.words})
        if event.reply and event.usage:
            message, reason = _message(event.reply)
            for index, call in enumerate(message.get("tool_calls", [])):
                yield self._chunk({"tool_calls": [{"index": index, **call}]})
            yield self._chunk({}, reason)
            if self._with_usage:
                yield self._chunk({}) | {"choices": [], "usage": _usage(event.usage)}


def transcription(reply: Reply, usage: Usage) -> Body:
    """`finish_reason` is ours: without it, a transcript that was cut off would pass for a whole one."""
    counts = {"input_tokens": usage.prompt_tokens, "output_tokens": usage.completion_tokens}
    counted = {"type": "tokens", **counts, "total_tokens": sum(counts.values())}
    return {"text": reply.words, "usage": counted, "finish_reason": _message(reply)[1]}


def transcription_chunks(event: Event) -> Iterator[Body]:
    if event.words:
        yield {"type": "transcript.text.delta", "delta": event.words}
    if event.reply and event.usage:
        yield {"type": "transcript.text.done", **transcription(event.reply, event.usage)}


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
