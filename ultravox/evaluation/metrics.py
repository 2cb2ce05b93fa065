"""Scores predictions against references. Each result names the normaliser or signature that it used."""

from collections.abc import Callable
from typing import Any

from ultravox.cli.value_checks import one_of
from ultravox.data.settings import EvalConfig
from ultravox.model.input_errors import InputError, require

Scores = dict[str, Any]

# Written without spaces between words, so scored by character.
_UNSPACED = ("zh", "ja", "th", "lo", "my", "km", "yue")


def _normaliser(language: str | None) -> tuple[Callable[[str], str], str]:
    from transformers.models.whisper.english_normalizer import BasicTextNormalizer, EnglishTextNormalizer

    if language == "en":
        return EnglishTextNormalizer({}), "Whisper's English, without its spelling table"
    return BasicTextNormalizer(), "Whisper's basic"


def _error_rate(name: str, references: list[str], predictions: list[str], language: str | None) -> Scores:
    jiwer, (normalise, described) = require("jiwer", "Scoring"), _normaliser(language)
    by_character = name == "wer" and language in _UNSPACED

    def rate(prepare: Callable[[str], str]) -> float:
        words = ([prepare(text).split() for text in texts] for texts in (references, predictions))
        wanted, given = ([" ".join("".join(row) if by_character else row) for row in rows] for rows in words)
        return float(getattr(jiwer, name)(wanted, given))

    unit = ", with each character a word" if by_character else ""
    return {name: rate(normalise), f"{name}_raw": rate(str.lower), "normalizer": described + unit}


def _translation(name: str, references: list[str], predictions: list[str], language: str | None) -> Scores:
    sacrebleu = require("sacrebleu", "Scoring")
    tokenizer = "zh" if language == "zh" else "char" if language in _UNSPACED else "13a"
    metric = sacrebleu.BLEU(tokenize=tokenizer) if name == "bleu" else sacrebleu.CHRF()
    return {name: float(metric.corpus_score(predictions, [references]).score), "signature": str(metric.get_signature())}


def _match(name: str, references: list[str], predictions: list[str], _language: str | None) -> Scores:
    wanted, given = ([" ".join(text.casefold().split()) for text in texts] for texts in (references, predictions))
    hits = [a == b if name == "exact_match" else a in b for a, b in zip(wanted, given, strict=True)]
    return {name: sum(hits) / len(hits), "normalizer": "letter case and spacing"}


_METRICS = {
    "wer": _error_rate,
    "cer": _error_rate,
    "bleu": _translation,
    "chrf": _translation,
    "exact_match": _match,
    "partial_match": _match,
}


def check_metric(config: EvalConfig | None) -> str:
    """The metric's name."""
    config = config or EvalConfig()
    if unknown := config.args.keys() - {"lang_id"}:
        raise InputError(f"eval_config.args takes only lang_id, not '{min(unknown)}'.")
    if not isinstance(config.args.get("lang_id", ""), str):
        raise InputError("eval_config.args.lang_id must be text. YAML reads a bare no as false, so write 'no'.")
    return one_of("eval_config.metric", config.metric, _METRICS)


def score(config: EvalConfig | None, references: list[str], predictions: list[str]) -> Scores:
    name, language = check_metric(config), (config or EvalConfig()).args.get("lang_id")
    return _METRICS[name](name, references, predictions, language and language.lower().replace("_", "-").split("-")[0])
