"""A conversation with a model. Each clip is heard once, and the tokens of earlier turns are read once."""

import json
import queue
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from ultravox.engine.generate.responder import Responder, answering, drain
from ultravox.engine.generate.rows import Row
from ultravox.model.chat.messages import Message, with_transcripts
from ultravox.model.chat.reply_reading import Reply
from ultravox.model.limits import Audio
from ultravox.model.request import CheckedRequest, Request, with_defaults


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
        return self.responder.preparer.read(row.request, row.reply, row.logprob)

    def _stream(self, request: CheckedRequest, sure: list[str]) -> Generator[str, None, Reply]:
        """Yields the reply's words as they become sure, and notes them in `sure`."""
        tokens = _Tokens()
        with ThreadPoolExecutor(1) as worker:
            writing = worker.submit(self._write, request, tokens)
            writing.add_done_callback(lambda _: tokens.rows.put(None))
            try:
                for row, ids in iter(tokens.rows.get, None):
                    so_far = "" if request.is_piece else self.responder.preparer.read_so_far(row.request, ids)
                    if new := so_far[sum(map(len, sure)) :]:
                        sure.append(new)
                        yield new
            finally:
                tokens.is_abandoned = True
        return writing.result()

    def reply(self, prompt: str | None, waveforms: Sequence[Audio], *turns: Message) -> Iterator[str]:
        """The reply, a few words at a time. Where there are tools, a line of JSON for each call follows its words.

        `turns`, such as a tool's result, come before the prompt. A turn that fails or is abandoned leaves the
        conversation as it was.
        """
        earlier, preparer, written, sure = self.so_far, self.responder.preparer, list[Reply](), list[str]()
        asked = replace(earlier, turns=[*earlier.turns, *turns], waveforms=[*earlier.waveforms, *waveforms])
        history, tools = with_defaults(preparer.config, replace(asked, prompt=prompt))
        for request in preparer.check(replace(asked, prompt=prompt)):
            written.append((yield from self._stream(request, sure)))
            if request.is_piece and (new := Reply.joined([Reply.in_words(""), *written]).words[sum(map(len, sure)) :]):
                sure.append(new)
                yield new
        self.last_reply = reply = Reply.joined(written)
        if len(written) > 1:  # the clips are too long for any later turn to hear, and the reply says what they held
            asked = replace(asked, waveforms=earlier.waveforms)
            history[-1:] = with_transcripts(history[-1:], [""] * len(waveforms))
        options = replace(asked.options, seed=(*self.opening.options.seed, len(history)))
        self.so_far, said = replace(asked, turns=[*history, reply.turn], options=options), "".join(sure)
        whole, said = (_with_json_calls(reply), said.lstrip()) if tools and reply.calls else (reply.text, said)
        if rest := whole[len(said) :]:
            yield rest
