import pytest
import torch

from tests import runs
from tests.training.objectives.exactness import SGD
from ultravox import api

RATES = {"projector_lr": 0.1, "audio_model_lr": 0.2, "text_model_lr": 0.4}
PARTS = {"multi_modal_projector": 0.1, "audio_tower": 0.2, "language_model": 0.4}


def test_each_part_moves_at_its_own_rate(rows, tmp_path):
    def after_a_step(name, **rates):
        return runs.weights(runs.train(tmp_path / name, rows, **SGD | {"max_steps": 1} | rates, **runs.LORA))

    start, alike, own = after_a_step("start", lr=0), after_a_step("alike", lr=1), after_a_step("own", lr=1, **RATES)
    assert {name.partition(".")[0] for name in own if not own[name].equal(start[name])} == PARTS.keys()
    for name, weight in own.items():
        torch.testing.assert_close(weight - start[name], PARTS[name.partition(".")[0]] * (alike[name] - start[name]))


def test_the_rates_follow_the_schedule_through_a_resume(rows, tmp_path):
    keys = runs.LORA | {key: rate / 20 for key, rate in RATES.items()} | {"save_steps": 2}
    whole = runs.train(tmp_path / "whole", rows, **keys)
    runs.assert_same_bits(whole, runs.train(runs.cut_back(whole, tmp_path / "cut", 2), rows, **keys, resume=True))
    assert runs.figures(whole, "learning_rate")[::2] == pytest.approx([0.01, 0.005])


def test_a_rate_for_a_frozen_part_is_refused(rows, tmp_path):
    with pytest.raises(api.InputError, match="audio_model_lr is set, but nothing there trains"):
        runs.train(tmp_path, rows, audio_model_lr=0.1)
