"""Compares a step of a run with the plain reference's."""

import pytest
import torch

from tests import runs, tiny_models
from tests.reference import loss_and_gradients
from ultravox.model.weights.lora_adapters import plain_name

LR = 0.5
SGD = {"optimizer": "sgd", "lr": LR, "lr_scheduler": "constant", "max_grad_norm": 0, "max_steps": 2, "save_steps": 1}


def case_options(folder, family, loss, adapters, cache):
    options = {"text_model": tiny_models.llm(family), "loss_config": {"loss_function": loss}}
    if adapters == "lora":
        targets = [] if family in ("gpt_neox", "phi3") else ["q_proj", "k_proj", "v_proj"]  # theirs are fused
        options["text_model_lora_config"] = {"r": 2, "target_modules": targets}
    return options | ({"cache_dir": folder / "cache", "cache_max_gb": 1} if cache == "cache" else {})


def assert_matches_reference(folder, manifest, options):
    distil = options.get("loss_config", {}).get("loss_function") == "kl"
    loss, gradients = loss_and_gradients(folder / "checkpoint-1", manifest, distil)
    assert runs.figures(folder)[1] == pytest.approx(loss, rel=1e-5, abs=1e-6)
    before, after = runs.weights(folder / "checkpoint-1"), runs.weights(folder)
    for name in after:
        wanted = gradients[plain_name(name)]
        if "vision_tower" in name:
            continue  # adapters there match the targets, and no input reaches them
        assert wanted.any() or "k_proj.bias" in name, name
        torch.testing.assert_close(
            (before[name] - after[name]) / LR, wanted, rtol=1e-3, atol=2e-6 + 1e-4 * wanted.abs().max()
        )
