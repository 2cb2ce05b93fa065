"""Scores a transcript on the names and terms that its row said might be spoken."""

from typing import Any

import numpy as np

from ultravox.evaluation.metrics.estimates import Answer, Measurement, ratio
from ultravox.evaluation.metrics.languages import language_of
from ultravox.evaluation.metrics.normalisers import as_answers, holds


def _counts(answer: Answer, language: str | None) -> list[int]:
    """The hot words that were said and written, those that were said, and those that were only written."""
    texts = [answer.reference, answer.prediction, *(answer.hot_words or [])]
    reference, prediction, *terms = as_answers(texts, language)
    distinct = [list(term) for term in set(map(tuple, terms)) if term]
    found = [(holds(reference, term), holds(prediction, term)) for term in distinct]
    return [found.count((True, True)), sum(said for said, _ in found), found.count((False, True))]


def hot_word_scores(answers: list[Answer], args: dict[str, Any]) -> tuple[dict[str, Measurement], dict[str, Any]]:
    """The recall, which is left out if no hot word was said, and the counts behind it."""
    counts = np.array([_counts(answer, language_of(args)) for answer in answers])
    _, said, invented = counts.sum(axis=0).tolist()
    recall = {"hot_word_recall": Measurement(counts, ratio, (), {})} if said else {}
    return recall, {"hot_words_said": said, "hot_words_invented": invented}
