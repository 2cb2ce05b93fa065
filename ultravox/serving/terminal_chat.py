"""Talks to a model on the terminal: one turn, or a turn for each line of input."""

import sys

import numpy as np
import torch

from ultravox.data.clips import Clip
from ultravox.model.audio.waveforms import to_waveform
from ultravox.model.chat.messages import AUDIO_PLACEHOLDER, check_placeholders
from ultravox.model.input_errors import InputError
from ultravox.serving.chat_session import ChatSession, open_session
from ultravox.serving.reply_settings import InferSettings

_COMMANDS = (
    "`/audio FILE` adds a clip to the next turn, `/result TEXT` answers a call, `/reset` starts anew, and Ctrl-D ends."
)


def placed_prompt(text: str, clips: int) -> str | None:
    """Typed text, with its clips at the end unless it places them. With no text, None asks in the model's own way."""
    if not text.strip():
        return None
    return text if AUDIO_PLACEHOLDER in text else text + f" {AUDIO_PLACEHOLDER}" * clips


def user_turn(prompt: str | None, clips: list[str] | list[np.ndarray]) -> tuple[str | None, list[np.ndarray]]:
    if prompt is not None:
        check_placeholders(prompt.count(AUDIO_PLACEHOLDER), len(clips))
    return prompt, [to_waveform(clip, None) for clip in clips]


def _answer(
    session: ChatSession, turn: tuple[str | None, list[np.ndarray]], settings: InferSettings, role: str = "user"
) -> None:
    for piece in session.reply(*turn, role, **settings.generation_options):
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
                _answer(session, user_turn(None, clips), settings)
            return
        command, _, argument = line.partition(" ")
        try:
            if command == "/audio":
                file, limit = argument.strip().strip("'\""), settings.max_audio_duration_secs
                clips.append(Clip(file, channel=settings.channel).read(limit))
            elif command == "/result":
                _answer(session, (argument, []), settings, "tool")
            elif command == "/reset":
                session, clips = session.anew(), []
            elif line or clips:
                _answer(session, user_turn(placed_prompt(line, len(clips)), clips), settings)
                clips = []
        except InputError as error:
            if not sys.stdin.isatty():
                raise  # a script's later turns would make no sense
            print(f"error: {error}", file=sys.stderr)


def infer(settings: InferSettings) -> None:
    part = (settings.start, settings.end, settings.channel)
    clips = [Clip(file, *part).read(settings.max_audio_duration_secs) for file in settings.audio]
    first = user_turn(settings.prompt, clips) if settings.audio or settings.prompt else None
    session = open_session(settings)
    torch.manual_seed(torch.seed() if settings.seed is None else settings.seed)
    if first:
        _answer(session, first, settings)
    if settings.chat:
        _converse(session, settings)
