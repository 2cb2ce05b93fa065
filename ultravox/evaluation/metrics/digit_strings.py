"""Lets a PIN or a telephone number match however its digits are grouped.

Whisper's normaliser joins digits that are spelt out, and leaves written ones as they are grouped.
"""

import itertools
import re

from ultravox.model.input_errors import require

_DIGIT_NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_DIGIT_NAME = f"(?:oh|{'|'.join(_DIGIT_NAMES)})"
_SPELT_PAIR = re.compile(rf"\b{_DIGIT_NAME}\W+{_DIGIT_NAME}\b", re.IGNORECASE)
_LEADING_ZERO = re.compile(r"(?<![\w.:])(?<![0-9],)0[0-9]{2,}\b")


def keeping_leading_zeros(text: str) -> str:
    """Spells out 007, which the normaliser would read as 7."""
    return _LEADING_ZERO.sub(lambda match: " ".join(_DIGIT_NAMES[int(digit)] for digit in match[0]), text)


def fewest_digits(*texts: str) -> int:
    """The length from which numerals in a row are one string: "4 2" is "four two", but it is not "forty-two"."""
    return 2 if any(map(_SPELT_PAIR.search, texts)) else 3


def _stretches(text: str) -> list[tuple[bool, list[str]]]:
    """The words in runs, each marked with whether it is numerals."""
    words = ["1" if word == "one" else word for word in text.split()]
    return [(numerals, list(run)) for numerals, run in itertools.groupby(words, str.isdecimal)]


def _grouped_as(run: list[str], model: list[str]) -> list[str]:
    digits, ends = "".join(run), list(itertools.accumulate(map(len, model)))
    if len(model) == 1:
        return run if model[0] in run else [digits]  # "12 1969" is not a faulty 1969
    if ends[-1] == len(model):
        return list(digits)
    return [digits[start:end] for start, end in itertools.pairwise([0, *ends])] if ends[-1] == len(digits) else run


def _nearest(run: list[str], models: list[list[str]]) -> list[str] | None:
    """The model that the fewest edits make of `run`, if they change at most half of its digits."""
    rates = [require("jiwer", "Scoring").cer("".join(model), "".join(run)) for model in models]
    return models[rates.index(min(rates))] if min(rates, default=1) <= 0.5 else None


def regrouped(prediction: str, reference: str, fewest: int) -> str:
    """Groups each string of digits as the one most like it in the reference is. Both texts are normalised."""
    wanted = [run for numerals, run in _stretches(reference) if numerals]
    models = [run for run in wanted if len("".join(run)) >= fewest]
    words: list[str] = []
    for numerals, run in _stretches(prediction):
        model = _nearest(run, models) if numerals and run not in wanted else None
        words += _grouped_as(run, model) if model else run
    return " ".join("one" if word == "1" else word for word in words)
