"""A log file shows that a long phase is getting on."""

import itertools
import re

import pytest

from tests import runs, tiny_models
from ultravox import api
from ultravox.runtime import progress


@pytest.mark.parametrize("rank", ["0", "1"])
def test_the_first_rank_logs_a_line_each_half_minute_with_the_time_left(rank, log, monkeypatch):
    monkeypatch.setenv("RANK", rank)
    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": itertools.count(0, 10).__next__}))
    assert list(progress.tracked(range(7), "Caching", 7, "group")) == list(range(7))
    lines = ["Caching, group 3 of 7: 00:40 left.", "Caching, group 6 of 7: 00:10 left."]
    assert log.messages == (lines if rank == "0" else [])


def test_every_long_phase_writes_lines(rows, tmp_path, log, monkeypatch):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    keys = runs.KL | {"cache_max_gb": 1, "cache_dir": tmp_path, "alignment_config": {"steps": 1}, "eval_max_tokens": 1}
    runs.train(tmp_path / "run", rows, **keys, val_sets=rows, eval_sets=rows, val_steps=4)
    api.split(input=rows, output=tmp_path / "parts", group_by="audio")
    api.check(input=rows, text_model=tiny_models.llm(), audio_model=tiny_models.encoder(), cache_dir=tmp_path)
    lines = (re.fullmatch(r"(.*), \w+ \d+ of \d+: .* left\.", line) for line in log.messages)
    assert {line[1].replace(rows, "SET") for line in lines if line} >= {
        *("Opening the data", "Surveying the data", "Checking the data", "Checking SET", "Looking in the cache"),
        *("Caching the teacher", "Caching frames", "Warm start", "Validating on SET", "Training", "Answering SET"),
        *("Splitting", "Checking", "Surveying SET"),
    }
