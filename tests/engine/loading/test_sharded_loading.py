import pytest
import torch
from torch.torch_version import TorchVersion

from tests import tiny_models
from tests.engine.loaded_models import config_of
from ultravox.engine.loading.sharded_loading import load_shards
from ultravox.model.input_errors import InputError
from ultravox.model.weights.backbones import backbones_of


@pytest.mark.parametrize("mode", ["nf4", "int"])
def test_a_torch_that_cannot_shard_bytes_is_refused_by_its_version(mode, monkeypatch):
    config = config_of(tiny_models.llm(), text_model_quantization={"mode": mode, "bits": 4, "group_size": 32})
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.11.0"))
    with pytest.raises(InputError, match=r"sharded from torch 2\.12, and this is 2\.11\.0"):
        load_shards(backbones_of(config)[1], torch.float32, {}, None, torch.device("cpu"))
