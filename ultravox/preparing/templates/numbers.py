"""The numbers of a range, as people say them and as Whisper writes them."""

import functools
import itertools
import logging
from dataclasses import dataclass
from typing import Any

from ultravox.model.input_errors import InputError, require
from ultravox.preparing.templates.grammar import Draw, Part

log = logging.getLogger(__name__)

MAX_RANGE_NUMBERS = 100_000
_FRACTIONS = {None: 1, "halves": 2, "tenths": 10}
# Whisper writes most numbers in digits, but often spells out the smallest.
_SMALL, _SMALL_IN_WORDS, _OTHERS_IN_WORDS = 10, 0.5, 0.1


def is_on(switch: Any) -> bool:
    return str(switch).lower() in ("true", "yes", "on", "1")


@functools.cache
def _speller(language: str) -> Any:
    try:
        return require("hassil", "Expanding").numbers.get_rbnf_engine(language[:2].lower() + language[2:])
    except ValueError:
        log.warning("Numbers cannot be spelled in the language '%s', so the sentences have only digits.", language)
        return None


def _plain(number: float) -> float:
    return int(number) if number == int(number) else round(number, 9)


@dataclass(frozen=True)
class NumberRange:
    """Each whole number is followed by its fractions, which makes `parts` in all."""

    wholes: range
    parts: int
    multiplier: float
    speller: Any
    has_digits: bool

    @classmethod
    def read(cls, given: dict[str, Any], language: str, place: str) -> "NumberRange":
        try:
            low, high, step = (int(str(value)) for value in (given["from"], given["to"], given.get("step", 1)))
            wholes, parts = range(low, high + 1, step), _FRACTIONS[given.get("fractions")]
            multiplier = float(given.get("multiplier", 1))
            if not (wholes and step > 0 and abs(multiplier) < float("inf")):
                raise ValueError
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"{place} needs a range of whole numbers such as {{from: 1, to: 10, step: 1}}. It may add a "
                f"`multiplier`, and `fractions` as halves or tenths. It has {given!r:.100}."
            ) from error
        if wholes[MAX_RANGE_NUMBERS // parts :]:
            raise InputError(f"{place} has over {MAX_RANGE_NUMBERS} numbers. Narrow it, or give it a step.")
        speller = _speller(str(given.get("words_language", language))) if is_on(given.get("words", True)) else None
        return cls(wholes, parts, multiplier, speller, is_on(given.get("digits", True)))

    def _saying(self, number: float) -> Part:
        def say(draw: Draw) -> str:
            in_words = (_SMALL_IN_WORDS if abs(number) <= _SMALL else _OTHERS_IN_WORDS) if self.has_digits else 1
            if not self.speller or draw.rng.random() >= in_words:
                return str(number)
            return str(self.speller.format_number(number).text).replace("-", " ").replace("\xad", "")

        return Part(say)

    def values(self) -> list[tuple[Part, Any]]:
        """What is said, and what it means."""
        numbers = [_plain(whole + part / self.parts) for whole in self.wholes for part in range(self.parts)]
        return [(self._saying(number), _plain(number * self.multiplier)) for number in numbers]

    def summed_weights(self) -> list[float]:
        """People say small numbers more than large ones, round ones more than others, and fractions seldom."""
        weights = []
        for whole in self.wholes:
            steps = abs(whole) / self.wholes.step
            weight = (4 if steps % 10 == 0 else 3 if steps % 5 == 0 else 1) / (steps + 20) / (1 if whole else 4)
            weights += [weight, *(weight / 8 / (self.parts - 1) for _ in range(self.parts - 1))]
        return list(itertools.accumulate(weights))

    def for_hassil(self) -> dict[str, Any]:
        bounds = {"from": self.wholes.start, "to": self.wholes[-1], "step": self.wholes.step}
        fractions = next(name for name, parts in _FRACTIONS.items() if parts == self.parts)
        return {"range": bounds | {"fractions": fractions, "words": bool(self.speller)}}
