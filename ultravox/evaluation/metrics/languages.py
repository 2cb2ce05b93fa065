"""Reads a lang_id, and knows the scripts that are written without spaces between words."""

from typing import Any

import regex

from ultravox.model.input_errors import require

# Class SA is Thai, Lao, Khmer, Burmese and their kin. Japanese's mark for a long vowel belongs to no script.
UNSPACED_LETTER = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Bopomofo}\p{Yi}\p{Line_Break=SA}\u30fc]"
CHINESE = ("zh", "yue", "wuu", "nan", "hak")
UNSPACED_LANGUAGES = (*CHINESE, "ja", "th", "lo", "my", "km")
# Where Whisper's code for a language is not the standard one.
_WHISPERS_CODES = {"jv": "jw", "nb": "no", "fil": "tl"}


def language_of(args: dict[str, Any]) -> str | None:
    """Whisper's code for the language, whether lang_id is zh-CN, zho, cmn_Hans or Chinese."""
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    code = args.get("lang_id", "").strip().lower().replace("_", "-").split("-")[0]
    if regex.fullmatch("[a-z]{2,3}", code):
        code = require("langcodes", "Scoring").standardize_tag(code, macro=True)
    return (TO_LANGUAGE_CODE | _WHISPERS_CODES).get(code, code) or None


def letters_apart(text: str) -> str:
    """Makes each character of an unspaced script a word, and leaves the words of other scripts whole."""
    return " ".join(regex.sub(UNSPACED_LETTER, r" \g<0> ", text).split())


def scripts_apart(text: str) -> str:
    """Puts spaces around each stretch of an unspaced script."""
    return regex.sub(f"{UNSPACED_LETTER}+", r" \g<0> ", text)


def letters_together(text: str) -> str:
    """Drops the spaces beside an unspaced script, which only stand for punctuation."""
    return regex.sub(f"(?<={UNSPACED_LETTER}) | (?={UNSPACED_LETTER})", "", " ".join(text.split()))
