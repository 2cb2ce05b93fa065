"""The catalog's sets for scoring, on local stand-ins with their columns, and the original's recipes."""

import json

import pytest
import yaml

from tests import runs, tiny_models
from tests.data.formats import embedded, write_repository
from tests.mock_servers import chat_server
from tests.recordings import read_rows, spoken_rows
from ultravox import api
from ultravox.data.catalog import resolve_entry
from ultravox.data.conversations import read_conversation
from ultravox.data.opening import open_sets
from ultravox.data.settings import DatasetArgs, EvalConfig, SetChoice, SetEntry
from ultravox.evaluation.metrics.estimates import Answer
from ultravox.evaluation.metrics.registry import measure
from ultravox.model.input_errors import InputError

CLIP, WRITE = "<|audio|>", "Write down exactly what is said in English, and nothing else: <|audio|>"
SUBJECTS = "law engineering other biology business economics health philosophy psychology history chemistry physics"
ASKED, HEARD = {"prompt": "go", "reference": "B"}, {"instruction": "Who?", "answer": "B"}
# Each set's splits and columns, then the user's turn, the transcript, the reference and the metric that they give.
SETS = {
    "voicebench-openbookqa": ("test", ASKED, CLIP, "go", "B", "multiple_choice"),
    "voicebench-mmsu": (SUBJECTS, ASKED, CLIP, "go", "B", "multiple_choice"),
    "voicebench-bbh": ("test", ASKED, CLIP, "go", "B", "stated_answer"),
    "voicebench-sd-qa": ("usa", ASKED, CLIP, "go", "B", "judge"),
    "bigbenchaudio": ("train", {"transcript": "go", "official_answer": "7"}, CLIP, "go", "7", "judge"),
    "boolq": (
        "validation",
        {"passage": "Up.", "question": "go", "answer": False},
        f"Up.\n\n{CLIP}",
        "go",
        "False",
        "exact_match",
    ),
    "audiobench-cn-college-listen-mcq": (
        "test",
        HEARD | {"choices": "A B"},
        f"{CLIP}\n\nWho?\nA B",
        None,
        "B",
        "judge",
    ),
    "audiobench-dream-tts-mcq": ("test", HEARD | {"choices": ["A", "B"]}, f"{CLIP}\n\nWho?\nA\nB", None, "B", "judge"),
    "audiobench-slue-p2-sqa5": ("test", HEARD, f"{CLIP}\n\nWho?", None, "B", "judge"),
    "audiobench-public-sg-speech-qa": ("test", HEARD, f"{CLIP}\n\nWho?", None, "B", "judge"),
    "ami-ihm-transcription": (
        "test",
        {"text": "GO UP", "begin_time": 70.0, "end_time": 71.0},
        WRITE,
        "Go up",
        "Go up",
        "wer",
    ),
    "voxpopuli-en": ("validation", {"raw_text": "Go up."}, WRITE, "Go up.", "Go up.", "wer"),
}


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    folder, entries = tmp_path_factory.mktemp("public"), []
    audio = embedded(folder, spoken_rows(folder, 1))[0]["audio"]
    for name, (splits, columns, *_) in SETS.items():
        shards = {split: [[{"audio": audio, **columns}]] for split in splits.split()}
        write_repository(folder / name, resolve_entry(name, []).subset or "default", shards)
        entries.append({"name": name, "base": name, "path": str(folder / name)})
    return {"data_sets": entries, "cache_dir": str(folder / "cache")}


@pytest.mark.parametrize("name", SETS)
def test_a_public_set_asks_its_question_and_has_its_reference(name, stand_ins):
    splits, _, turn, transcript, reference, metric = SETS[name]
    entries = [SetEntry(**entry) for entry in stand_ins["data_sets"]]
    (data_set,) = open_sets([SetChoice(name)], entries, DatasetArgs(), "test", cache_dir=stand_ins["cache_dir"])
    found = read_conversation(data_set.row(0).record, data_set.entry)
    assert (data_set.size, data_set.entry.eval_config.metric) == (len(splits.split()), metric)
    assert [message["content"] for message in found.messages] == [turn, reference]
    assert found.transcripts == (transcript and [transcript])
    assert [(clip.start, clip.end) for clip in found.clips] == [(0, None)]


def test_every_public_set_is_scored_with_one_judge_named_for_all(overfitted, stand_ins, tmp_path):
    requests, keys = [], {"model": overfitted[0], "eval_sets": list(SETS), "output_dir": tmp_path, **stand_ins}
    keys |= {"eval_max_tokens": 2, "data_type": "float32"}
    with pytest.raises(InputError, match=r"--eval_judge\.server_url"):
        api.evaluate(**keys)
    with chat_server(lambda request, _headers: requests.append(request) or "Yes") as url:
        judge = {"model": "big", "server_url": f"{url}/v1", "options": {"temperature": None, "seed": 3}}
        results = api.evaluate(**keys, eval_judge=judge)
    assert [(next(iter(one)), one["skipped"]) for one in results.values()] == [(row[-1], 0) for row in SETS.values()]
    assert [one["judge"] for one in results.values() if "judge" in one] == [1] * len(requests) == [1] * 6
    assert all((one["model"], one["seed"], "temperature" in one) == ("big", 3, False) for one in requests)


def test_a_judge_whose_reasoning_is_cut_off_gives_no_score():
    with chat_server(lambda *_: "<think>Is it yes") as url, pytest.raises(InputError, match=r"eval_judge\.max_tokens"):
        measure(EvalConfig("judge", {"model": "big", "server_url": f"{url}/v1"}), [Answer("up", "up")])


def recipe(folder, **keys):
    backbones = {"text_model": tiny_models.llm(), "audio_model": tiny_models.encoder(), "projector_hidden_size": 32}
    (folder / "recipe.yaml").write_text(yaml.safe_dump(backbones | {"train_sets": ["x.jsonl"]} | keys))
    return [str(runs.ROOT / "configs/base.yaml"), str(folder / "recipe.yaml")]


def test_a_recipe_of_the_original_trains_and_is_scored(rows, tmp_path, log):
    keys = {"bf16_training": True, "logs_dir": "logs", "val_dataset_args": {"batch_size": 2, "max_samples": 2}}
    keys |= {"train_sets": [{"name": rows, "weight": 2}], "eval_sets": [{"name": rows}], "num_epochs": 0}
    keys |= {"eval_dataset_args": {"max_samples": 2}, "eval_max_tokens": 3, "output_dir": str(tmp_path / "run")}
    files = recipe(tmp_path, **keys)
    result = api.train(config_path=files, max_steps=1, num_workers=0, cache_max_gb=0, device="cpu")
    assert json.loads((result.output_dir / "config.json").read_text())["dtype"] == "bfloat16"
    assert runs.logged_steps(result.output_dir) == [1]
    assert "logs_dir is unused" in log.text and "val_dataset_args.batch_size is unused" in log.text
    scores = api.evaluate(config_path=files, model=result.output_dir, output_dir=tmp_path / "scores", eval_max_tokens=1)
    cut = [row["message"]["finish_reason"] == "length" for row in read_rows(tmp_path / "scores/predictions.jsonl")]
    assert scores[rows]["cut_off"] == sum(cut) == 2
    assert "2 of the replies reached eval_max_tokens" in log.text


def test_our_own_key_wins_over_the_originals(tmp_path, log):
    settings = api.train_settings({"config_path": recipe(tmp_path, bf16_training=True), "data_type": "float32"})
    assert settings.data_type == "float32" and "bf16_training is unused, as data_type is float32" in log.text
    files = recipe(tmp_path, bf16_training=False, train_on_inputs=True, loss_config={"loss_function": "ce"})
    settings = api.train_settings({"config_path": files})
    assert (settings.data_type, settings.loss_mask_type) == ("auto", "all")
    with pytest.raises(InputError, match="bf16_training must be true or false"):
        api.train_settings({"config_path": recipe(tmp_path, bf16_training="fast")})
