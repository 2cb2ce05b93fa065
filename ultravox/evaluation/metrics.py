"""Scores predictions against references."""

from typing import Any


def word_error_rate(references: list[str], predictions: list[str]) -> dict[str, Any]:
    """Errors over all reference words, counted on lower-cased words with no other normalisation."""
    import jiwer

    wanted, given = ([" ".join(text.lower().split()) for text in texts] for texts in (references, predictions))
    return {"wer": float(jiwer.wer(wanted, given)), "normalizer": "lower case"}
