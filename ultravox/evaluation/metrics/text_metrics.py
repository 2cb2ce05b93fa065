"""Metrics that compare wording: error rates through jiwer, and BLEU and chrF through sacrebleu."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import regex

from ultravox.evaluation.metrics.estimates import Answer, Measurement, ratio
from ultravox.evaluation.metrics.languages import (
    CHINESE,
    UNSPACED_LANGUAGES,
    UNSPACED_LETTER,
    language_of,
    letters_apart,
    letters_together,
)
from ultravox.evaluation.metrics.normalisers import as_transcripts, lowered, transcript_normaliser_name
from ultravox.model.input_errors import require


def _edits(align: Callable[..., Any], pairs: Sequence[Sequence[str]]) -> np.ndarray:
    """Each pair's errors, and the length of its reference."""
    edits = (align(*pair) for pair in pairs)
    return np.array(
        [[e.substitutions + e.deletions + e.insertions, e.substitutions + e.deletions + e.hits] for e in edits]
    )


def _words(text: str, language: str | None) -> str:
    return " ".join("".join(text.split())) if language in UNSPACED_LANGUAGES else letters_apart(text)


def _characters(text: str, language: str | None) -> str:
    """The normaliser leaves a space for each punctuation mark, which unspaced text must not count."""
    return "".join(text.split()) if language in UNSPACED_LANGUAGES else letters_together(text)


def error_rate(name: str, answers: list[Answer], args: dict[str, Any]) -> Measurement:
    jiwer, language = require("jiwer", "Scoring"), language_of(args)
    normal = [as_transcripts(answer.reference, answer.prediction, language) for answer in answers]
    raw = [lowered([answer.reference, answer.prediction], language) for answer in answers]
    align, units = (jiwer.process_words, _words) if name == "wer" else (jiwer.process_characters, _characters)
    pairs = [(units(a, language), units(b, language)) for a, b in normal]
    raw_pairs = [[_words(text, language) if name == "wer" else " ".join(text.split()) for text in pair] for pair in raw]
    counts, described = _edits(align, pairs), transcript_normaliser_name(language)
    if name == "wer" and language in UNSPACED_LANGUAGES:
        described += ", with each character a word"
    elif name == "wer" and any(regex.search(UNSPACED_LETTER, a + b) for a, b in pairs):
        described += ", with each character of an unspaced script a word"
    on_silence = [len(_words(given, language).split()) for wanted, given in normal if not wanted.strip()]
    details = {
        f"{name}_raw": ratio(_edits(align, raw_pairs).sum(axis=0)),
        "normalizer": described,
        "silent_rows": len(on_silence),
        "words_on_silence": sum(on_silence),
    }
    return Measurement(counts, ratio, counts[:, 0].tolist(), details, pairs)


def _bleu_tokenizer(language: str | None, references: list[str]) -> str:
    """With no language, that of the script which most of the references' letters are in."""
    if language is not None:
        return "zh" if language in CHINESE else "char" if language in UNSPACED_LANGUAGES else "13a"
    text = "".join(references)
    letters, unspaced, han = (len(regex.findall(kind, text)) for kind in (r"[\p{L}\p{M}]", UNSPACED_LETTER, r"\p{Han}"))
    return "13a" if 2 * unspaced <= letters else "zh" if han > 0.9 * unspaced else "char"


def translation(name: str, answers: list[Answer], args: dict[str, Any]) -> Measurement:
    sacrebleu = require("sacrebleu", "Scoring")
    predictions, references = [answer.prediction for answer in answers], [answer.reference for answer in answers]
    tokenizer, note = args.get("tokenize") or _bleu_tokenizer(language_of(args), references), ""
    metric = sacrebleu.BLEU(tokenize=tokenizer) if name == "bleu" else sacrebleu.CHRF()
    is_mixed = tokenizer == "13a" and "tokenize" not in args and regex.search(UNSPACED_LETTER, "".join(references))
    if name == "bleu" and is_mixed:
        predictions, references = ([letters_apart(text) for text in texts] for texts in (predictions, references))
        note = ", with each character of an unspaced script a word"
    # The two halves of corpus_score, which sacrebleu's own bootstrap also calls apart.
    counts = np.array(metric._extract_corpus_statistics(predictions, [references]))
    # A sentence's BLEU is often 0, so chrF ranks the rows for both.
    faults = [100 - sacrebleu.sentence_chrf(answer.prediction, [answer.reference]).score for answer in answers]

    def from_totals(totals: np.ndarray) -> float:
        return float(metric._compute_score_from_stats(totals.tolist()).score)

    return Measurement(counts, from_totals, faults, {"signature": f"{metric.get_signature()}{note}"})
