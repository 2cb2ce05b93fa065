"""Brings texts to the form in which they are compared. A row's texts go through together, so all get the same rules."""

import collections
import functools
import re
import unicodedata
from collections.abc import Callable, Sequence

import regex

from ultravox.evaluation.metrics.digit_strings import fewest_digits, keeping_leading_zeros, regrouped
from ultravox.evaluation.metrics.languages import letters_apart

ANSWER_NORMALISER = "apart from letter case, punctuation and how English numbers are written"

_DOTLESS_I = "\N{LATIN SMALL LETTER DOTLESS I}"
# What Whisper's normalisers leave out.
_ASIDES = (re.compile(r"[<\[][^>\]]*[>\]]"), re.compile(r"\([^)]+\)"))
_BRACKETS = re.compile(r"[<>\[\]()]")
# Invisible characters, and what Arabic and Hebrew may write or leave out: vowel points and the stretching stroke.
_OPTIONAL = regex.compile(r"[\p{Default_Ignorable_Code_Point}\u0640\u064b-\u0652\u0670]|(?=\p{Mn})\p{Hebrew}")
_SYMBOLS = regex.compile(r"[\p{S}\p{P}]")
_OTHER_SCRIPT = regex.compile(r"(?!\p{Latin}|\p{Common})\p{L}")
# Not inside a number, whether it is "1,200" or "one thousand, two hundred".
_CLAUSE_END = re.compile(r"[;!?\n]|[.:](?![0-9])|(?<!thousand)(?<!illion),(?![0-9])")


def lowered(texts: Sequence[str], language: str | None) -> list[str]:
    """Turkish pairs its four letters I otherwise. With no language, a dotless one shows that its rule applies."""
    texts = [unicodedata.normalize("NFC", text) for text in texts]
    if language in ("tr", "az") or (language is None and any(_DOTLESS_I in text for text in texts)):
        texts = [text.replace("I", _DOTLESS_I) for text in texts]
    return [text.lower().replace("i\N{COMBINING DOT ABOVE}", "i") for text in texts]


def _basic(text: str) -> str:
    """Whisper's own turns the vowel signs of Hindi or Thai into spaces, which hides errors and splits words."""
    text = unicodedata.normalize("NFKC", text.replace("\N{ZERO WIDTH SPACE}", " ")).lower()
    return " ".join(_SYMBOLS.sub(" ", _OPTIONAL.sub("", text)).split())


@functools.cache
def _english() -> Callable[[str], str]:
    from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

    return EnglishTextNormalizer({})


def _without_asides(reference: str, prediction: str) -> tuple[str, str]:
    """Words in brackets are not speech in a reference. In a reply they count, unless the reference has them so too."""
    free: collections.Counter[str] = collections.Counter()

    def dropped(aside: re.Match[str]) -> str:
        free.update(map(_basic, _BRACKETS.sub(" ", aside[0]).split()))
        return ""

    def counted(aside: re.Match[str]) -> str:
        kept = []
        for word in _BRACKETS.sub(" ", aside[0]).split():
            free[_basic(word)] -= 1
            kept += [word] if free[_basic(word)] < 0 else []
        return f" {' '.join(kept)} " if kept else ""

    for pattern in _ASIDES:
        reference = pattern.sub(dropped, reference)
    for pattern in _ASIDES:
        prediction = pattern.sub(counted, prediction)
    return reference, prediction


def as_transcripts(reference: str, prediction: str, language: str | None) -> tuple[str, str]:
    pair = _without_asides(*lowered([reference, prediction], language))
    if language != "en":
        return _basic(pair[0]), _basic(pair[1])
    wanted, given = (_english()(keeping_leading_zeros(text)) for text in pair)
    return wanted, regrouped(given, wanted, fewest_digits(*pair))


def transcript_normaliser_name(language: str | None) -> str:
    if language == "en":
        return "Whisper's English, without its spelling table"
    return "Whisper's basic, keeping combining marks"


@functools.cache
def _english_in_digits() -> Callable[[str], str]:
    from transformers.models.whisper.english_normalizer import EnglishNumberNormalizer, EnglishTextNormalizer

    class AllDigits(EnglishNumberNormalizer):
        """Whisper's own spells out a lone 1, so that 2.1 ends as the two words "2 one"."""

        def postprocess(self, text: str) -> str:
            return re.sub(r"\bone(s?)\b", r"1\1", super().postprocess(text))

    normaliser = EnglishTextNormalizer({})
    normaliser.standardize_numbers = AllDigits()
    return normaliser


def _with_numerals(text: str) -> str:
    """English with its numbers in digits, and a number's unit as a word of its own."""
    text = _BRACKETS.sub(" ", text.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'"))
    text = re.sub(r"(?<![\w.])[-\N{MINUS SIGN}](?=[0-9])", " minus ", keeping_leading_zeros(text))
    return re.sub(r"[$¢€£%]", r" \g<0> ", _english_in_digits()(text).replace("+", ""))


def as_answers(texts: Sequence[str], language: str | None) -> list[list[str]]:
    """Each text's words. With no language, texts that are all in the Latin script are read as English."""
    texts = lowered(texts, language)
    if language == "en" or (language is None and not any(map(_OTHER_SCRIPT.search, texts))):
        # Clause by clause, or "It is four. Four legs." would hold 44. The normaliser drops an answer such as "mm".
        texts = [" ".join(map(_with_numerals, _CLAUSE_END.split(text))).strip() or _basic(text) for text in texts]
    else:
        texts = [_basic(text) for text in texts]
    return [letters_apart(text).split() for text in texts]


def holds(words: list[str], phrase: list[str]) -> bool:
    """Only a text with no words holds an empty phrase."""
    return f" {' '.join(phrase)} " in f" {' '.join(words)} "
