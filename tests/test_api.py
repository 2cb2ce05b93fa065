import concurrent.futures

import pytest

from tests import runs, tiny_models
from tests.recordings import read_rows, spoken_rows, write_rows
from ultravox import api
from ultravox.preparing.settings import TASKS


def keys(**own):
    backbones = {"text_model": tiny_models.llm(), "audio_model": tiny_models.encoder(), "projector_hidden_size": 32}
    return backbones | {"max_steps": 2, "data_type": "float32", "device": "cpu", "cache_max_gb": 0, **own}


def test_the_steps_follow_each_other_in_one_process_and_return_their_results(tmp_path):
    listed = [row | {"speaker": index} for index, row in enumerate(spoken_rows(tmp_path, 20))]
    rows = write_rows(tmp_path / "rows.jsonl", listed)
    broken = write_rows(tmp_path / "broken.jsonl", [*listed, {"audio": "absent.wav", "text": "go"}])
    assert [row["line"] for row in api.check(**keys(input=broken, cache_dir=tmp_path / "cache"))] == [21]
    split = api.split(input=rows, output=tmp_path / "split")
    packed = api.pack(input=split / "train.jsonl", output=tmp_path / "packed")
    (tmp_path / "recipe.yaml").write_text("lr: 1e-2\nmax_steps: 9\neval_max_tokens: 2\n")
    shared = keys(config_path=tmp_path / "recipe.yaml", train_sets=(packed,), eval_sets=rows)
    first = api.train(**shared, output_dir=tmp_path / "first")
    with concurrent.futures.ThreadPoolExecutor(1) as thread:  # as some notebooks run their cells
        second = thread.submit(api.train, **shared, output_dir=tmp_path / "second").result()
    runs.assert_same_bits(first.output_dir, second.output_dir)
    assert first.metrics == read_rows(tmp_path / "first/metrics.jsonl") and first.metrics[0]["learning_rate"] == 0.01
    exported = api.export(model=first.output_dir, output_dir=tmp_path / "export")
    asked = {"eval_sets": rows, "eval_max_tokens": 2, "data_type": "float32", "device": "cpu"}
    scores = api.evaluate(model=exported, output_dir=tmp_path / "scores", **asked)
    assert scores[rows]["wer"] == first.scores[rows]["wer"] and scores[rows]["samples"] == 20


def test_mistakes_are_raised_from_this_process_and_from_ranks(tmp_path):
    with pytest.raises(api.InputError, match="Did you mean 'batch_size'"):
        api.train(batch_sise=2)
    with pytest.raises(api.InputError, match=r"^[^\n]*absent.jsonl does not exist"):
        api.train(**keys(train_sets=tmp_path / "absent.jsonl", output_dir=tmp_path / "run", use_fsdp=True))


def test_every_offered_name_exists_and_every_prepare_task_is_offered():
    assert all(callable(getattr(api, name)) for name in api.__all__)
    assert set(TASKS) <= set(api.__all__)
