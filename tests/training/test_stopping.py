"""SIGTERM in each phase of a run, and the resumed run that goes on from there."""

import json
import signal

import pytest

from tests import runs
from tests.recordings import manifest
from ultravox.evaluation.answering import Answerer
from ultravox.runtime.stopping import Stopped
from ultravox.training.cache.store import FrozenCache
from ultravox.training.objectives.validation import Validator
from ultravox.training.setup import assembly
from ultravox.training.step import StepRunner


@pytest.fixture
def stop(monkeypatch):
    """Trains, with SIGTERM raised in a function's nth call. Returns how often that was called."""

    def run(owner, name, nth, *arguments, **keys):
        original, calls = getattr(owner, name), []

        def signalled(*given, **options):
            calls.append(given)
            if len(calls) == nth:
                signal.raise_signal(signal.SIGTERM)
            return original(*given, **options)

        with monkeypatch.context() as patch, pytest.raises(Stopped):
            patch.setattr(owner, name, signalled)
            runs.train(*arguments, **keys)
        return len(calls)

    return run


def test_loading_stops_at_once_and_leaves_the_folder_free(stop, rows, tmp_path):
    stop(assembly, "mark_trainable", 1, tmp_path, rows)
    assert runs.logged_steps(runs.train(tmp_path, rows)) == [1, 2, 3, 4]


def test_the_survey_for_the_cache_stops_promptly(stop, tmp_path):
    rows = json.dumps({"name": manifest(tmp_path / "data", 200), "weight": 2})
    keys = {"cache_max_gb": 1, "cache_dir": tmp_path / "cache", "max_steps": 0}
    assert stop(FrozenCache, "clip_key", 1, tmp_path / "run", rows, **keys) <= 64


def test_a_stopped_validation_is_made_up_for(stop, rows, tmp_path):
    keys = {"val_sets": rows, "val_steps": 2}
    stop(Validator, "_loss", 2, tmp_path / "run", rows, **keys)
    assert len(runs.figures(tmp_path / "run", "val_loss")) == 1 and (tmp_path / "run/checkpoint-2").exists()
    resumed = runs.train(tmp_path / "run", rows, **keys, resume=True)
    straight = runs.train(tmp_path / "straight", rows, **keys)
    runs.assert_same_bits(resumed, straight)
    assert runs.figures(resumed, "val_loss") == runs.figures(straight, "val_loss")


def test_final_scoring_goes_on_with_no_checkpoint_and_no_more_training(stop, rows, tmp_path, monkeypatch, log):
    keys = {"eval_sets": rows, "eval_batch_size": 4, "eval_max_tokens": 2, "save_steps": 0}
    stop(Answerer, "_batch", 3, tmp_path, rows, **keys)
    trained = runs.weights(tmp_path)
    monkeypatch.delattr(StepRunner, "step")
    runs.train(tmp_path, rows, **keys, resume=True)
    assert "after 8 of 20 rows" in log.text and runs.logged_steps(tmp_path) == [1, 2, 3, 4]
    assert json.loads((tmp_path / "results.json").read_text())[rows]["samples"] == 20
    assert all(tensor.equal(trained[name]) for name, tensor in runs.weights(tmp_path).items())
