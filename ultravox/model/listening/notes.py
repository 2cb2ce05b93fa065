"""The text that follows a clip in the prompt: the hot words that it may hold, and Whisper's transcript of it."""

import functools
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from ultravox.model.chat.chat_text import ChatText
from ultravox.model.chat.messages import AUDIO_PLACEHOLDER, TOKEN_BREAK, Message, as_literal, read_list, without_breaks
from ultravox.model.input_errors import InputError
from ultravox.model.listening.hint_config import HINT_FIELD
from ultravox.model.network.config import UltravoxConfig

MAX_HOT_WORDS, MAX_HOT_WORD_CHARACTERS = 100, 100
_HOT_WORDS_LABEL = "\nTerms: "
_MOST_WORDS_OF_A_VALUE = 8


def read_hot_words(given: Any) -> list[str]:
    """A list, or one text with a comma, a semicolon or a line break between the terms, as a spreadsheet's cell has."""
    if isinstance(given, str) and not given.lstrip().startswith("["):
        given = re.split(r"[,;\n\uff0c\uff1b\u3001]", given)
    terms = [] if given is None else read_list(given, "hot_words")
    if any(isinstance(term, bool) or not isinstance(term, str | int) for term in terms):
        raise InputError("'hot_words' must be a list of words or phrases.")
    terms = list(dict.fromkeys(filter(None, (" ".join(str(term).split()) for term in terms))))
    if len(terms) > MAX_HOT_WORDS or any(len(term) > MAX_HOT_WORD_CHARACTERS for term in terms):
        raise InputError(
            f"'hot_words' takes up to {MAX_HOT_WORDS} terms, each of up to {MAX_HOT_WORD_CHARACTERS} characters."
        )
    if any(unicodedata.category(character) == "Cs" for term in terms for character in term):
        raise InputError("'hot_words' holds half of a Unicode character.")
    return terms


def in_lower_case(text: str) -> str:
    """Without punctuation too, but for what stands inside a word or a number, as in don't and 3.5."""
    text = text.lower().replace("\u2019", "'")

    def stays(place: int) -> bool:
        before, mark, after = text[place - 1 : place], text[place], text[place + 1 : place + 2]
        if mark in "%&" or not unicodedata.category(mark).startswith("P"):
            return True
        return (before.isalnum() and after.isalnum()) if mark == "'" else (before.isdigit() and after.isdigit())

    return " ".join("".join(mark if stays(place) else " " for place, mark in enumerate(text)).split())


def as_written(config: UltravoxConfig, hint: str) -> str:
    return in_lower_case(hint) if config.hint_config and config.hint_config.lowercase else hint


@functools.lru_cache(maxsize=8)
def _spellings(values: tuple[str, ...]) -> dict[str, str]:
    """By their letters alone, as Whisper may join or split words. Of two alike, the one with capitals is kept."""
    return {in_lower_case(value).replace(" ", ""): value for value in sorted(values, key=str.islower, reverse=True)}


def spelt_as_listed(text: str, values: tuple[str, ...]) -> str:
    """A lower-case text with each of the values in it, the longest first, written as its tool lists it.

    The LLM can then copy a value that it never learnt, and tell the device Bedroom Lamp from a lamp in the Bedroom.
    """
    words, written, spellings = text.split(), [], _spellings(values)
    while words:
        sizes = range(min(len(words), _MOST_WORDS_OF_A_VALUE), 0, -1)
        size = next((size for size in sizes if "".join(words[:size]) in spellings), 1)
        written.append(spellings.get("".join(words[:size]), words[0]))
        del words[:size]
    return " ".join(written)


def check_hot_words(config: UltravoxConfig, terms: Sequence[str]) -> None:
    if terms and config.audio_llm:
        raise InputError(f"A {config.audio_llm} model has no place for hot_words. Write them into its prompt.")


def note_of(
    config: UltravoxConfig, hint: str | None, hot_words: Sequence[str] | None, values: tuple[str, ...] = ()
) -> str:
    """An empty hint says that Whisper heard nothing. With None, the model must go by the audio."""
    check_hot_words(config, terms := list(hot_words or []))
    if (own := config.hint_config) and own.lowercase:
        terms = [term.lower() for term in terms]
    listed = _HOT_WORDS_LABEL + ", ".join(terms) if terms else ""
    if not own or hint is None:
        return listed
    text = as_written(config, hint)
    return listed + own.template.replace(HINT_FIELD, spelt_as_listed(text, values) if own.tool_spelling else text)


def with_typed_as_hints(config: UltravoxConfig, turns: list[Message], values: tuple[str, ...]) -> list[Message]:
    """With `for_typed_turns`, a turn with no clip reads as the hint of one, so what text rows teach serves speech."""
    if not (config.hint_config and config.hint_config.for_typed_turns):
        return turns
    return [
        turn | {"content": TOKEN_BREAK + as_literal(note_of(config, without_breaks(text), None, values)) + TOKEN_BREAK}
        if turn["role"] == "user" and AUDIO_PLACEHOLDER not in (text := turn["content"])
        else turn
        for turn in turns
    ]


def is_muted(config: UltravoxConfig, hint: str | None) -> bool:
    """Whether the LLM gets no audio tokens for the clip. Unfamiliar noise then cannot pass for speech."""
    return hint == "" and bool(config.hint_config and config.hint_config.mute_if_empty)


def with_notes(chat: ChatText, text: str, clips: Sequence[tuple[str, bool]]) -> str:
    """Chat text that tokenizes as the prompt does. Each clip is its note, and whether it is muted."""
    first, *pieces = text.split(AUDIO_PLACEHOLDER)
    return first + "".join(
        (TOKEN_BREAK if is_out else AUDIO_PLACEHOLDER) + (note and chat.defuse_data(note) + TOKEN_BREAK) + piece
        for (note, is_out), piece in zip(clips, pieces, strict=True)
    )
