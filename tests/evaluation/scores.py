"""Runs `evaluate`, or one of its metrics."""

from tests.recordings import read_rows
from ultravox import evaluate
from ultravox.data.settings import EvalConfig
from ultravox.evaluation.metrics.estimates import Answer
from ultravox.evaluation.metrics.registry import measure


def words(model, manifest, folder, *flags):
    given = ["--model", model, "--eval_sets", manifest, "--output_dir", folder, "--data_type", "float32"]
    return [str(word) for word in (*given, "--eval_max_tokens", 9, *flags)]


def predicted(model, manifest, folder, *flags):
    evaluate.main(words(model, manifest, folder, *flags))
    return read_rows(folder / "predictions.jsonl")


def scored(metric, pairs, **args):
    return measure(EvalConfig(metric, args), [Answer(*pair) for pair in pairs])[0]
