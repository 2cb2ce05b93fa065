import json

import numpy as np
import pytest
import soundfile

from tests import runs
from tests.recordings import noise, read_rows, spoken_rows, write_rows
from ultravox import prepare
from ultravox.data.data_set import SkippedRow
from ultravox.data.skip_log import SkipLog
from ultravox.model.input_errors import InputError


def broken_manifest(folder, count):
    """Returns the manifest, and a word of the reason for each broken line."""
    good = spoken_rows(folder, 20)
    (folder / "cut.wav").write_bytes((folder / "4.wav").read_bytes()[:9000])
    (folder / "nothing.wav").write_bytes(b"")
    soundfile.write(folder / "empty.wav", np.zeros(0), 16000)
    soundfile.write(folder / "long.flac", noise(6 * 16000), 16000)
    faults = {
        "does not exist": {"audio": "absent.wav"},
        "truncated": {"audio": "cut.wav"},
        "not audio": {"audio": "nothing.wav"},
        "is empty": {"audio": "empty.wav"},
        "limit is 5 s": {"audio": "long.flac"},
        "no text": {"text": " "},
        "6026 tokens": {"text": "go " * 3000},
        "no channel 1": {"channel": 1},
        "ends before": {"start": 30, "end": 31},
        "not valid JSON": None,
    }
    lines, reasons = [json.dumps(good[index % 20]) for index in range(count)], {}
    for place, (reason, change) in enumerate(faults.items()):
        line = 3 + place * (count // 10)
        lines[line - 1], reasons[line] = json.dumps(good[0] | change) if change else '{"audio": "0.wav", ', reason
    (folder / "rows.jsonl").write_text("\n".join(lines))
    return str(folder / "rows.jsonl"), reasons


def assert_lists_exactly(path, manifest, reasons):
    skipped = read_rows(path)
    assert sorted(row["line"] for row in skipped) == sorted(reasons)
    assert all(row["file"] == manifest and reasons[row["line"]] in row["reason"] for row in skipped), skipped


def test_two_ranks_finish_with_a_twentieth_of_the_rows_broken_and_check_agrees(tmp_path):
    manifest, reasons = broken_manifest(tmp_path, 200)
    keys = {"train_dataset_args": {"max_audio_duration_secs": 5}, "cache_dir": tmp_path / "cache", "cache_max_gb": 1}
    words = runs.flags(tmp_path / "run", manifest, **keys, **runs.KL, use_fsdp=True, max_steps=0, num_epochs=2)
    runs.train_on_ranks([words])
    assert_lists_exactly(tmp_path / "run/skipped.jsonl", manifest, reasons)
    assert runs.figures(tmp_path / "run", "samples")[-1] == 2 * 190
    prepare.main(["check", *words, "--output", str(tmp_path / "found.jsonl")])
    assert_lists_exactly(tmp_path / "found.jsonl", manifest, reasons)


def test_a_set_that_is_plainly_broken_is_refused_before_any_weights_load(tmp_path, monkeypatch):
    monkeypatch.delattr("ultravox.training.run.load_root")
    with pytest.raises(
        InputError, match=r"over max_skipped_share .* line 3: The audio file .*absent.wav does not exist"
    ):
        runs.train(tmp_path / "run", broken_manifest(tmp_path, 30)[0])


def test_the_run_stops_once_too_many_rows_fail_to_decode(tmp_path):
    rows = [
        row | ({"start": 9, "end": 10} if index % 4 == 0 else {}) for index, row in enumerate(spoken_rows(tmp_path, 20))
    ]
    with pytest.raises(InputError, match=r"over max_skipped_share.*skipped.jsonl"):
        runs.train(tmp_path / "run", write_rows(tmp_path / "rows.jsonl", rows))
    assert (tmp_path / f"run/checkpoint-{runs.logged_steps(tmp_path / 'run')[-1]}").is_dir()
    resumed = runs.train(tmp_path / "run", tmp_path / "rows.jsonl", max_skipped_share=0.5, resume=True)
    assert runs.logged_steps(resumed) == [1, 2, 3, 4]


def test_a_named_sets_validation_skips_do_not_count_against_its_training_rows(tmp_path):
    skips = SkipLog(tmp_path, writes=True, max_share=0.1, training_rows=20)
    skips.add([SkippedRow("both", "validation.parquet", line, "bad") for line in range(5)], "validation")
    skips.add([SkippedRow("both", "train.parquet", line, "bad") for line in range(2)])
    resumed = SkipLog(tmp_path, writes=True, max_share=0.1, training_rows=20)
    resumed.keep_earlier()
    skips.check(20)
    resumed.add([SkippedRow("both", "validation.parquet", 0, "bad")])  # now training has lost it too
    with pytest.raises(InputError, match="3 of 20 rows"):
        resumed.check(20)
    assert [row["use"] for row in read_rows(skips.path)].count("train") == 3 and len(read_rows(skips.path)) == 7
