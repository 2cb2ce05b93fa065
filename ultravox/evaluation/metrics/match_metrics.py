"""Metrics by which a reply is right or wrong: text, multiple choice and JSON."""

import json
import re
import unicodedata
from collections.abc import Iterator
from typing import Any

from ultravox.evaluation.metrics.estimates import Answer, Measurement
from ultravox.evaluation.metrics.languages import language_of, scripts_apart
from ultravox.evaluation.metrics.normalisers import ANSWER_NORMALISER, as_answers, holds, lowered
from ultravox.model.input_errors import InputError

_DEFAULT_CHOICES = ["A", "B", "C", "D", "E"]


def text_match(name: str, answers: list[Answer], args: dict[str, Any]) -> Measurement:
    pairs = [lowered([one.reference, one.prediction], language_of(args)) for one in answers]
    pairs = [[" ".join(text.casefold().split()) for text in pair] for pair in pairs]
    # Every text contains an empty reference, but only silence is right for it.
    hits = [wanted in given if wanted and name == "partial_match" else wanted == given for wanted, given in pairs]
    return Measurement.of_hits(hits, {"normalizer": "letter case and spacing"})


def alternatives(reference: str) -> list[str]:
    """A reference may be a JSON list of right answers, or have a bar between them."""
    listed = next(json_values(reference), None) if reference.startswith("[") and reference.endswith("]") else None
    parts = [str(item) for item in listed] if isinstance(listed, list) else reference.split("|")
    return [part for part in parts if part.strip()] or [""]


def _holds_answer(answer: Answer, language: str | None) -> bool:
    pairs = (as_answers([answer.prediction, one], language) for one in alternatives(answer.reference))
    return any(holds(reply, wanted) for reply, wanted in pairs)


def answer_match(_name: str, answers: list[Answer], args: dict[str, Any]) -> Measurement:
    hits = [_holds_answer(answer, language_of(args)) for answer in answers]
    return Measurement.of_hits(hits, {"normalizer": f"whole words, {ANSWER_NORMALISER}"})


def chosen(text: str, choices: list[str]) -> str | None:
    """The choice that a reply states as its answer, begins with, or alone mentions."""
    text = scripts_apart(unicodedata.normalize("NFKC", text))
    spellings = {scripts_apart(unicodedata.normalize("NFKC", choice)).strip(): choice for choice in choices}
    by_spelling = {spelling.casefold(): choice for spelling, choice in spellings.items()}
    any_choice = "|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))
    # A lone letter before another word is "a" or "I" as often as it is a choice.
    as_word = r"(?![aAI] (?!is\b|or\b|and\b|because\b)[a-z])"
    stated = re.findall(rf"(?i:answer|choice|option)(?: is|:)[\s:*(\"']*{as_word}((?i:{any_choice}))(?!\w)", text)
    leading = re.findall(rf"^[\s*(\[\"']*((?i:{any_choice}))[*\"']*(?:[.,:!)\]](?!\w)|\s*$|\n)", text)
    mentioned = {
        found.casefold()
        for found in re.findall(rf"(?<![\w']){as_word}((?i:{any_choice}))(?![\w'])", text)
        if len(found) > 1 or found in spellings
    }
    found = stated[-1:] or leading or (list(mentioned) if len(mentioned) == 1 else [])
    return by_spelling.get(found[0].casefold()) if found else None


def multiple_choice(_name: str, answers: list[Answer], args: dict[str, Any]) -> Measurement:
    choices = [str(choice) for choice in args.get("choices") or _DEFAULT_CHOICES]
    wanted = [chosen(answer.reference, choices) for answer in answers]
    given = [chosen(answer.prediction, choices) for answer in answers]
    if None in wanted:
        raise InputError(
            f"The reference {answers[wanted.index(None)].reference!r:.60} is none of {', '.join(choices)}. "
            "List the choices in eval_config.args.choices."
        )
    details = {"unanswered": given.count(None), "normalizer": f"the choice among {', '.join(choices)}"}
    return Measurement.of_hits([a == b for a, b in zip(wanted, given, strict=True)], details)


def _number(text: str) -> float | int:
    return int(number) if (number := float(text)).is_integer() else number


def json_values(text: str) -> Iterator[Any]:
    """The objects and arrays in a reply, whatever prose, fences or tags surround them."""
    decoder, position, opening = json.JSONDecoder(parse_float=_number), 0, re.compile(r"[{\[]")
    while match := opening.search(text, position):
        try:
            value, position = decoder.raw_decode(text, match.start())
            yield value
        except (ValueError, RecursionError):
            position = match.end()


def canonical(value: Any) -> str:
    """As text, since Python would take true to equal 1."""
    return json.dumps(value, sort_keys=True, ensure_ascii=False)


def json_match(_name: str, answers: list[Answer], _args: dict[str, Any]) -> Measurement:
    wanted = [next(json_values(answer.reference), None) for answer in answers]
    given = [next(json_values(answer.prediction), None) for answer in answers]
    if None in wanted:
        raise InputError(f"The reference {answers[wanted.index(None)].reference!r:.60} holds no JSON object or array.")
    details = {"unanswered": given.count(None), "normalizer": "the first JSON object or array, in any key order"}
    return Measurement.of_hits([canonical(a) == canonical(b) for a, b in zip(wanted, given, strict=True)], details)
