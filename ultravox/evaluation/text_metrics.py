"""Metrics that compare wording: error rates through jiwer, and BLEU and chrF through sacrebleu."""

import unicodedata
from collections.abc import Callable
from typing import Any

import numpy as np

from ultravox.evaluation.estimates import Answer, Measurement, ratio
from ultravox.model.input_errors import require

# Written without spaces between words, so scored by character.
_UNSPACED = ("zh", "cmn", "yue", "ja", "th", "lo", "my", "km")


def language_of(args: dict[str, Any]) -> str | None:
    return args["lang_id"].lower().replace("_", "-").split("-")[0] if args.get("lang_id") else None


def _without_symbols(text: str) -> str:
    return "".join(" " if unicodedata.category(one)[0] in "SP" else one for one in unicodedata.normalize("NFKC", text))


def _normaliser(language: str | None) -> tuple[Callable[[str], str], str]:
    from transformers.models.whisper.english_normalizer import BasicTextNormalizer, EnglishTextNormalizer

    class KeepingMarks(BasicTextNormalizer):
        """Whisper's own turns the vowel signs of Hindi or Thai into spaces, which hides errors and splits words."""

        def __init__(self) -> None:
            super().__init__()
            self.clean = _without_symbols

    if language == "en":
        return EnglishTextNormalizer({}), "Whisper's English, without its spelling table"
    return KeepingMarks(), "Whisper's basic, keeping combining marks"


def error_rate(name: str, answers: list[Answer], args: dict[str, Any]) -> Measurement:
    jiwer, (normalise, described) = require("jiwer", "Scoring"), _normaliser(language_of(args))
    unspaced = language_of(args) in _UNSPACED
    by_character = name == "wer" and unspaced
    align = jiwer.process_words if name == "wer" else jiwer.process_characters

    def compare(prepare: Callable[[str], str]) -> tuple[np.ndarray, list[tuple[str, str]]]:
        def spaced(text: str) -> str:
            words = prepare(text).split()
            return " ".join("".join(words) if by_character else words)

        pairs = [(spaced(answer.reference), spaced(answer.prediction)) for answer in answers]
        edits = (align(*pair) for pair in pairs)
        counts = [[e.substitutions + e.deletions + e.insertions, e.substitutions + e.deletions + e.hits] for e in edits]
        return np.array(counts), pairs

    # The normaliser leaves a space for each punctuation mark, which would count as a character.
    counts, pairs = compare((lambda text: normalise(text).replace(" ", "")) if unspaced else normalise)
    unit = ", with each character a word" if by_character else ""
    details = {f"{name}_raw": ratio(compare(str.lower)[0].sum(axis=0)), "normalizer": described + unit}
    return Measurement(counts, ratio, counts[:, 0].tolist(), details, pairs)


def translation(name: str, answers: list[Answer], args: dict[str, Any]) -> Measurement:
    sacrebleu, language = require("sacrebleu", "Scoring"), language_of(args)
    tokenizer = "zh" if language in ("zh", "cmn", "yue") else "char" if language in _UNSPACED else "13a"
    metric = sacrebleu.BLEU(tokenize=tokenizer) if name == "bleu" else sacrebleu.CHRF()
    predictions, references = [answer.prediction for answer in answers], [answer.reference for answer in answers]
    # The two halves of corpus_score, which sacrebleu's own bootstrap also calls apart.
    counts = np.array(metric._extract_corpus_statistics(predictions, [references]))
    # A sentence's BLEU is often 0, so chrF ranks the rows for both.
    faults = [100 - sacrebleu.sentence_chrf(answer.prediction, [answer.reference]).score for answer in answers]

    def from_totals(totals: np.ndarray) -> float:
        return float(metric._compute_score_from_stats(totals.tolist()).score)

    return Measurement(counts, from_totals, faults, {"signature": str(metric.get_signature())})
