"""Tiny models as the engine loads them, and tokens to give them."""

import torch

from tests import tiny_models
from ultravox import UltravoxConfig
from ultravox.engine.forward.runner import ModelRunner
from ultravox.engine.loading.loader import ModelLoader

IDS = torch.randint(3, 300, (2, 14), generator=torch.Generator().manual_seed(0))
IDS[1, :6] = IDS[0, :6]


def config_of(llm, **keys):
    keys = {"hidden_size": 16, "dtype": torch.float32} | keys
    return UltravoxConfig(audio_model_id=tiny_models.encoder(), text_model_id=llm, **keys)


def loaded(llm, teacher=None, **keys):
    loader = ModelLoader(config_of(llm, **keys), None, torch.device("cpu"))
    runner = ModelRunner(loader.model(), teacher)
    loader.finish(runner)
    return runner
