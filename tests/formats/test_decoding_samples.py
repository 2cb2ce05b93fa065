"""Models that release 0.1.0 trained with hints, the CTC guide and tools give its replies, and resume with its losses.

Each sample holds its recipe, its rows, a checkpoint, the final model, the losses after that checkpoint, and the replies
to test.jsonl with each feature on and off. Some of hinted's clips were chosen because beams or the rescorer change
their hints. The samples lack only the copied code, and name their folder SAMPLE.
"""

import json
import shutil
from pathlib import Path

import pytest

from tests import doors, runs
from tests.recordings import read_rows
from ultravox import api
from ultravox.model.request import Preparer
from ultravox.training.checkpoints import sealing

STORED = Path(__file__).with_name("v1")
NAMES = ["hinted", "guided", "tools"]
TOKENS = 80
REPLIES = [
    pytest.param(name, line["options"], line["replies"], id="-".join([name, *line["options"]]))
    for name in NAMES
    for line in read_rows(STORED / name / "replies.jsonl")
]


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    folder = shutil.copytree(STORED, tmp_path_factory.mktemp("samples") / "v1")
    checkpoints = list(folder.glob("*/checkpoint-*"))
    assert list(map(sealing.find_damage, checkpoints)) == [None] * len(NAMES)
    for file in [*folder.rglob("*.json"), *folder.rglob("*.yaml")]:
        file.write_bytes(file.read_bytes().replace(b"SAMPLE", bytes(folder)))
    for checkpoint in checkpoints:
        (checkpoint / sealing.CONTENTS_FILE).unlink()
        sealing.seal(checkpoint.rename(checkpoint.with_suffix(".partial")))
    return folder


@pytest.fixture(autouse=True)
def without_new_values_as_context(monkeypatch):
    """A request's new values now reach Whisper, which the changelog lists. One row of the tools sample has some."""
    cue = Preparer._cue
    monkeypatch.setattr(Preparer, "_cue", lambda self, request, _values: cue(self, request, ()))


def default_replies(name):
    return read_rows(STORED / name / "replies.jsonl")[0]["replies"]


def evaluated(model, sample, folder, **options):
    lines = doors.from_evaluate(model, sample / "test.jsonl", folder, TOKENS, **options)
    return [doors.gist(line["message"]) for line in lines]


def resumed(sample, folder, **keys):
    (checkpoint,) = sample.glob("checkpoint-*")
    shutil.copytree(checkpoint, folder / checkpoint.name)
    api.train(config_path=[str(sample / "recipe.yaml")], output_dir=str(folder), resume=True, **keys)
    assert runs.figures(folder) == pytest.approx(json.loads((sample / "losses.json").read_text()), rel=0.01)
    return folder


@pytest.mark.parametrize(("name", "options", "replies"), REPLIES)
def test_evaluate_gives_the_releases_replies(name, options, replies, samples, tmp_path):
    assert (replies == default_replies(name)) == (not options), "each feature must show in the replies"
    assert evaluated(samples / name / "model", samples / name, tmp_path, **options) == replies


@pytest.mark.parametrize("model", [*(f"{name}/model" for name in NAMES), "tools/export"])
@pytest.mark.parametrize("batch_size", [1, 5])
def test_the_pipeline_gives_the_releases_replies(model, batch_size, samples):
    sample = (samples / model).parent
    replies = doors.from_pipeline(
        samples / model, doors.requests_of(sample / "test.jsonl"), TOKENS, batch_size=batch_size
    )
    assert replies == default_replies(sample.name)


@pytest.mark.parametrize("name", NAMES)
def test_a_checkpoint_resumes_with_the_releases_losses_and_ends_with_its_replies(name, samples, tmp_path):
    run = resumed(samples / name, tmp_path / "run")
    assert evaluated(run, samples / name, tmp_path / "scores") == default_replies(name)


def test_a_run_resumes_with_another_trust_which_its_model_then_has(samples, tmp_path):
    sample = samples / "hinted"
    run = resumed(sample, tmp_path / "run", hint_config={"trust": 0})
    (wanted,) = [line["replies"] for line in read_rows(sample / "replies.jsonl") if line["options"] == {"trust": 0}]
    assert evaluated(run, sample, tmp_path / "scores") == wanted


def test_a_run_does_not_resume_with_other_beams_which_change_its_training_hints(samples, tmp_path):
    with pytest.raises(api.InputError, match="beams"):
        resumed(samples / "hinted", tmp_path, hint_config={"beams": 2})
