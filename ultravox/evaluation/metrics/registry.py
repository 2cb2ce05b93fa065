"""The metrics that an eval_config can name, and their arguments."""

from collections.abc import Callable, Iterable
from typing import Any

from ultravox.cli.typed_values import convert
from ultravox.cli.value_checks import one_of
from ultravox.data.settings import EvalConfig
from ultravox.evaluation.metrics.agreement import agreement, agreement_counts
from ultravox.evaluation.metrics.call_metrics import call_match
from ultravox.evaluation.metrics.estimates import Answer, Measurement, ratio
from ultravox.evaluation.metrics.hot_words import hot_word_scores
from ultravox.evaluation.metrics.judge import check_judge, judge
from ultravox.evaluation.metrics.match_metrics import answer_match, json_match, multiple_choice, text_match
from ultravox.evaluation.metrics.stated_answers import stated_answer
from ultravox.evaluation.metrics.text_metrics import error_rate, translation
from ultravox.model.input_errors import InputError

TRANSCRIPT_METRICS = ("wer", "cer")

_METRICS: dict[str, Callable[[str, list[Answer], dict[str, Any]], Measurement]] = {
    "wer": error_rate,
    "cer": error_rate,
    "bleu": translation,
    "chrf": translation,
    "exact_match": text_match,
    "partial_match": text_match,
    "answer_match": answer_match,
    "stated_answer": stated_answer,
    "agreement": agreement,
    "multiple_choice": multiple_choice,
    "json_match": json_match,
    "tool_call_match": call_match,
    "argument_recall": call_match,
    "judge": judge,
}
_ARGUMENTS: dict[str, dict[str, Any]] = {
    "multiple_choice": {"choices": list[str]},
    "bleu": {"tokenize": str},
    "agreement": {"first_words": int},
    "judge": {"model": str, "server_url": str, "criterion": str, "max_tokens": int, "options": dict[str, Any]},
}


def read_metric(config: EvalConfig | None) -> tuple[str, dict[str, Any]]:
    """The metric's name and its checked arguments."""
    config = config or EvalConfig()
    name = one_of("eval_config.metric", config.metric, _METRICS)
    types, args = {"lang_id": str, **_ARGUMENTS.get(name, {})}, {}
    for key, value in config.args.items():
        if key not in types:
            raise InputError(f"eval_config.args of {name} takes only {', '.join(types)}, not '{key}'.")
        if any(isinstance(item, bool) for item in (value if isinstance(value, list) else [value])):
            raise InputError(f"eval_config.args.{key} must be text. YAML reads a bare no as false, so write 'no'.")
        if value is not None:
            args[key] = convert(value, types[key], f"eval_config.args.{key}")
    for key in ("first_words", "max_tokens"):
        if args.get(key, 1) < 1:
            raise InputError(f"eval_config.args.{key} must be at least 1.")
    if "tokenize" in args:
        args["tokenize"] = one_of("eval_config.args.tokenize", args["tokenize"], ("13a", "zh", "char", "intl", "none"))
    if name == "judge":
        check_judge(args)
    return name, args


def metric_for(config: EvalConfig | None, answers: Iterable[Answer]) -> EvalConfig:
    """A set that names no metric is scored on its calls if it is about calls."""
    return config or (EvalConfig("tool_call_match") if any(one.is_about_calls for one in answers) else EvalConfig())


def measure(config: EvalConfig | None, answers: list[Answer]) -> tuple[dict[str, Any], Measurement]:
    """The scores, which name the normaliser or signature used, and the measurement behind them."""
    name, args = read_metric(config)
    measurement = _METRICS[name](name, answers, args)
    if name in TRANSCRIPT_METRICS and any(answer.hot_words for answer in answers):
        measurement = measurement.adding(*hot_word_scores(answers, args))
    if name not in (*TRANSCRIPT_METRICS, "agreement") and any(answer.from_text for answer in answers):
        measurement = measurement.adding({"agreement": Measurement(agreement_counts(answers, args), ratio, (), {})}, {})
    return measurement.scores(name), measurement
