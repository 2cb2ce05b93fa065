"""Published audio LLMs and the newer encoders on a GPU."""

import pytest

from tests import runs, tiny_models
from tests.audio_llms import FAMILIES, assert_matches_the_stock_forward, rows_for, tuning
from tests.training.objectives.exactness import LR, SGD


@pytest.mark.parametrize("name", [name for name in FAMILIES if "-" not in name])
def test_loss_and_gradients_are_the_stock_forwards(name, tmp_path):
    rows = rows_for(name, tmp_path)
    run = runs.train(tmp_path / "run", rows, **SGD, **tuning(name), device="cuda")
    assert_matches_the_stock_forward(run, rows, runs.figures(run), LR)


@pytest.mark.parametrize("name", ["qwen2_audio", "gemma4", "parakeet"])
def test_16_bits_follow_fp32_on_a_cpu(name, rows, tmp_path):
    hinted = {"hint_config": {"enabled": True, "drop_share": 1, "corrupt_share": 0}}
    keys = {"audio_model": tiny_models.encoder(name), **hinted} if name == "parakeet" else tuning(name)
    keys |= {"max_steps": 2, "batch_size": 4, "lr": 1e-3}
    exact = runs.train(tmp_path / "cpu", rows, **keys)
    fast = runs.train(tmp_path / "cuda", rows, **keys, data_type="bfloat16", device="cuda")
    assert runs.figures(fast) == pytest.approx(runs.figures(exact), rel=0.03)
