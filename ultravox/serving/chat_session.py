"""A conversation with a model. Each clip is heard once, and the tokens of earlier turns are read once."""

import json
import queue
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from ultravox.engine.generate.responder import Responder, answering, drain
from ultravox.engine.generate.rows import Row
from ultravox.model.chat.messages import Message
from ultravox.model.chat.reply_reading import Reply
from ultravox.model.request import CheckedRequest, Request


def _with_json_calls(reply: Reply) -> str:
    calls = (json.dumps(call["function"], ensure_ascii=False) for call in reply.calls)
    return "\n".join(filter(None, [reply.words, *calls]))


class _Tokens:
    """Takes a reply from the engine's thread to the caller's, a token at a time."""

    def __init__(self) -> None:
        self.rows: queue.SimpleQueue[tuple[Row, list[int]] | None] = queue.SimpleQueue()
        self.is_abandoned = False

    def has_left(self) -> bool:
        return self.is_abandoned

    def hear(self, row: Row) -> None:
        self.rows.put((row, list(row.reply)))

    def fail(self, error: Exception) -> None:
        raise error


class ChatSession:
    """`opening` has all that stays the same in every turn. `last_reply` is the latest finished turn's."""

    def __init__(self, responder: Responder, opening: Request) -> None:
        self.responder, self.opening, self.so_far = responder, opening, opening
        self.last_reply: Reply | None = None

    def _write(self, request: CheckedRequest, tokens: _Tokens) -> Reply:
        with answering(self.responder.runner):
            row = Row(self.responder.prepare([request])[0], tokens)
            drain(self.responder.scheduler, [row])
        return self.responder.preparer.read(row.request, row.reply)

    def reply(self, prompt: str | None, waveforms: list[np.ndarray], *turns: Message) -> Iterator[str]:
        """The reply, a piece at a time. Where there are tools, that is its words and then a line of JSON for each call.

        `turns`, such as a tool's result, come before the prompt. A turn that fails or is abandoned leaves the
        conversation as it was.
        """
        earlier, preparer, tokens, said = self.so_far, self.responder.preparer, _Tokens(), ""
        asked = replace(earlier, turns=[*earlier.turns, *turns], waveforms=[*earlier.waveforms, *waveforms])
        request = preparer.check(replace(asked, prompt=prompt))
        with ThreadPoolExecutor(1) as worker:
            writing = worker.submit(self._write, request, tokens)
            writing.add_done_callback(lambda _: tokens.rows.put(None))
            try:
                for row, ids in iter(tokens.rows.get, None):
                    if len(sure := preparer.read_so_far(row.request, ids)) > len(said):
                        yield sure[len(said) :]
                        said = sure
            finally:
                tokens.is_abandoned = True
        self.last_reply = reply = writing.result()
        options = replace(asked.options, seed=(*self.opening.options.seed, len(request.prompt.turns)))
        self.so_far = replace(asked, turns=[*request.prompt.turns, reply.turn], options=options)
        has_calls = request.prompt.tools and reply.calls
        whole, said = (_with_json_calls(reply), said.lstrip()) if has_calls else (reply.text, said)
        if rest := whole[len(said) :]:
            yield rest
