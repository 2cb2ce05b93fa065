"""Scores a reply that reasons aloud by the answer that it states."""

import re
from typing import Any

from ultravox.evaluation.metrics.estimates import Answer, Measurement
from ultravox.evaluation.metrics.languages import language_of
from ultravox.evaluation.metrics.match_metrics import alternatives, chosen
from ultravox.evaluation.metrics.normalisers import ANSWER_NORMALISER, as_answers

_ANNOUNCEMENT = re.compile(
    r"\banswer\b[*_]*(?:\s+(?:is|would be)\b|\s*:)[\s:*_]*|\\boxed\{(?:\\text\{)?", re.IGNORECASE
)
_SENTENCE_END = re.compile(r"[.!?](?:\s|$)|[\n}]")
_REASON = re.compile(r"[,;:](?![0-9])|\s[(-]|\b(?:because|since)\b")
_LETTERS = list("ABCDEFGHIJKLMNOPQRSTUVWXYZ")


def _statement(reply: str) -> str:
    """The sentence that follows the last "the answer is", or else the reply's first."""
    return _SENTENCE_END.split(_ANNOUNCEMENT.split(reply)[-1].strip(), maxsplit=1)[0]


def _states(statement: str, reference: str, language: str | None) -> bool:
    if letter := re.fullmatch(r"\s*\(?([A-Za-z])\)?\.?\s*", reference):
        return chosen(statement, _LETTERS) == letter[1].upper()
    wanted, *readings = as_answers([reference, statement, _REASON.split(statement, maxsplit=1)[0]], language)
    return wanted in readings


def stated_answer(_name: str, answers: list[Answer], args: dict[str, Any]) -> Measurement:
    statements = [_statement(answer.prediction) for answer in answers]
    hits = [
        any(_states(statement, one, language_of(args)) for one in alternatives(answer.reference))
        for answer, statement in zip(answers, statements, strict=True)
    ]
    details = {
        "unstated": sum(not _ANNOUNCEMENT.search(answer.prediction) for answer in answers),
        "normalizer": f"the stated answer, {ANSWER_NORMALISER}",
    }
    return Measurement.of_hits(hits, details)
