"""Scores how often a model answers speech as its LLM answers the true transcript."""

from typing import Any

import numpy as np

from ultravox.evaluation.metrics.call_metrics import calls_of, faults_between
from ultravox.evaluation.metrics.estimates import Answer, Measurement, ratio
from ultravox.evaluation.metrics.languages import language_of
from ultravox.evaluation.metrics.normalisers import ANSWER_NORMALISER, as_answers
from ultravox.model.input_errors import require


def _compared(answer: Answer, args: dict[str, Any]) -> tuple[str, str]:
    """The LLM's words, and the model's."""
    texts = [message.get("content") or "" for message in (answer.from_text or {}, answer.message)]
    wanted, given = (" ".join(words[: args.get("first_words")]) for words in as_answers(texts, language_of(args)))
    return wanted, given


def _call_faults(answer: Answer) -> list[str]:
    return [str(fault) for fault in faults_between(calls_of(answer.from_text or {}), calls_of(answer.message))]


def agreement_counts(answers: list[Answer], args: dict[str, Any]) -> np.ndarray:
    """Whether each answer agrees, and whether there is a reply of the LLM for it to agree with."""
    asked = np.array([answer.from_text is not None for answer in answers])
    same = np.array([len(set(_compared(answer, args))) == 1 and not _call_faults(answer) for answer in answers])
    return np.stack([same & asked, asked], axis=1).astype(int)


def _shared_words(wanted: str, given: str) -> float:
    """From 0 to 1: the share of an alignment of the two texts in which they have the same word."""
    return (
        1 - require("jiwer", "Scoring").process_words(wanted, given).mer if wanted and given else float(wanted == given)
    )


def agreement(_name: str, answers: list[Answer], args: dict[str, Any]) -> Measurement:
    counts, pairs = agreement_counts(answers, args), [_compared(answer, args) for answer in answers]
    notes = [_call_faults(answer) for answer in answers]
    shares = [0.0 if faults else _shared_words(*pair) for pair, faults in zip(pairs, notes, strict=True)]
    words = f"first {args['first_words']} words" if "first_words" in args else "words"
    details = {"normalizer": f"the same calls and {words}, {ANSWER_NORMALISER}"}
    beside = {"word_agreement": Measurement(np.array([[share, 1] for share in shares]), ratio, (), {})}
    return Measurement(counts, ratio, [1 - share for share in shares], details, pairs, notes, beside)
