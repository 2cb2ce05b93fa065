"""Talks to a model on the terminal: one turn, or a turn for each line of input."""

import sys

import numpy as np

from ultravox.data.clips import Clip
from ultravox.engine.generate.responder import Responder
from ultravox.model.chat.messages import Message, read_message
from ultravox.model.input_errors import InputError
from ultravox.serving.chat_session import ChatSession
from ultravox.serving.opening import open_model
from ultravox.serving.reply_settings import InferSettings

_COMMANDS = (
    "`/audio FILE` adds a clip to the next turn, `/result TEXT` answers a call, `/reset` starts anew, and Ctrl-D ends."
)


def _answer(session: ChatSession, prompt: str | None, clips: list[np.ndarray], *turns: Message) -> None:
    for piece in session.reply(prompt, clips, *turns):
        print(piece, end="", flush=True)
    print(flush=True)
    if session.last_reply and session.last_reply.was_cut:
        print("The reply was cut off, by max_new_tokens or as a loop.", file=sys.stderr)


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
                file, limit = argument.strip().strip("'\""), settings.max_audio_duration_secs
                clips.append(Clip(file, channel=settings.channel).read(limit))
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


def infer(settings: InferSettings) -> None:
    part = (settings.start, settings.end, settings.channel)
    clips = [Clip(file, *part).read(settings.max_audio_duration_secs) for file in settings.audio]
    runner, processor, opening = open_model(settings)
    session = ChatSession(Responder(runner, processor, 1, processor.config.context_length or sys.maxsize), opening)
    if settings.audio or settings.prompt:
        _answer(session, settings.prompt, clips)
    if settings.chat:
        _converse(session, settings)
