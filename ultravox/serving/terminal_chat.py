"""Talks to a model on the terminal: one turn, or a turn for each line of input."""

import functools
import math
import sys
from collections.abc import Sequence

import numpy as np

from ultravox.data.clips import Clip
from ultravox.data.settings import LONGEST_CLIP_SECONDS
from ultravox.engine.generate.responder import Responder
from ultravox.model.audio.waveforms import BLOCK_SECONDS, stream_audio
from ultravox.model.chat.messages import Message, read_message
from ultravox.model.input_errors import InputError
from ultravox.model.limits import Audio
from ultravox.serving.chat_session import ChatSession
from ultravox.serving.opening import open_model
from ultravox.serving.reply_settings import InferSettings

_COMMANDS = (
    "`/audio FILE` adds a clip to the next turn, `/result TEXT` answers a call, `/reset` starts anew, and Ctrl-D ends."
)


def _answer(session: ChatSession, prompt: str | None, clips: Sequence[Audio], *turns: Message) -> None:
    for piece in session.reply(prompt, clips, *turns):
        print(piece, end="", flush=True)
    print(flush=True)
    if reply := session.last_reply:
        cut = "The reply was cut off, by max_new_tokens or as a loop." if reply.was_cut else ""
        print(*filter(None, [f"Confidence: {reply.confidence}.", reply.notice, cut]), file=sys.stderr)


def _converse(session: ChatSession, settings: InferSettings) -> None:
    clips: list[np.ndarray] = []
    if sys.stdin.isatty():
        print(_COMMANDS, file=sys.stderr)
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "").strip()
        except EOFError:
            if clips:
                _answer(session, None, clips)
            return
        command, _, argument = line.partition(" ")
        try:
            if command == "/audio":
                file, limit = argument.strip().strip("'\""), settings.max_audio_duration_secs or LONGEST_CLIP_SECONDS
                clips.append(Clip(file, channel=settings.channel, track=settings.audio_track).read(limit))
            elif command == "/result":
                _answer(session, None, [], read_message({"role": "tool", "content": argument}))
            elif command == "/reset":
                session, clips = ChatSession(session.responder, session.opening), []
            elif line or clips:
                _answer(session, line or None, clips)
                clips = []
        except InputError as error:
            if not sys.stdin.isatty():
                raise  # a script's later turns would make no sense
            print(f"error: {error}", file=sys.stderr)


def _audio(file: str, settings: InferSettings) -> Audio:
    """A file is read as it is needed, except in a chat, during which it may be recorded over."""
    clip, limit = (
        Clip(file, settings.start, settings.end, settings.channel, settings.audio_track),
        settings.max_audio_duration_secs,
    )
    if settings.chat:
        return clip.read(limit or LONGEST_CLIP_SECONDS)
    clip.check_header(limit := limit or math.inf)
    return functools.partial(stream_audio, file, clip.start, clip.end, clip.channel, limit, BLOCK_SECONDS, clip.track)


def infer(settings: InferSettings) -> None:
    clips = [_audio(file, settings) for file in settings.audio]
    runner, processor, opening = open_model(settings)
    session = ChatSession(Responder(runner, processor, 1, processor.config.context_length or sys.maxsize), opening)
    if settings.audio or settings.prompt:
        _answer(session, settings.prompt, clips)
    if settings.chat:
        _converse(session, settings)
