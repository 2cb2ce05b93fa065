"""Loads a model for any command: whole on one device, or sharded as it is read."""

from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from ultravox.engine.forward.llm_families import is_dense
from ultravox.engine.forward.runner import ModelRunner
from ultravox.engine.kernels.blocked_layers import block_projections, has_blocked_kernel
from ultravox.engine.loading.audio_check import check_audio_path
from ultravox.engine.loading.self_check import check_forwards
from ultravox.engine.loading.sharded_loading import install_shards, load_shards
from ultravox.engine.loading.sharding import assign, shard
from ultravox.model.network.composite import UltravoxModel, stored_backbone_weights
from ultravox.model.network.config import UltravoxConfig
from ultravox.model.network.encoders import WHISPER
from ultravox.model.weights.backbones import Backbone, backbones_of, open_checkpoint


class ModelLoader:
    """`source` is the checkpoint to lay over the backbones, if any. Call `model`, build a runner, then `finish`."""

    def __init__(
        self, config: UltravoxConfig, source: str | None, device: torch.device, mesh: DeviceMesh | None = None
    ) -> None:
        self.config, self.device, self.mesh = config, device, mesh
        self._checkpoint = open_checkpoint(source) if source else None
        self._shards: dict[str, torch.Tensor] = {}

    def backbone(self, backbone: Backbone, name: str) -> Any:
        """`name` is what the runner will call it."""
        dtype: Any = self.config.dtype
        stored = stored_backbone_weights(self._checkpoint or {}, backbone.attribute)
        # Other encoders are small, and often published without safetensors, so they are sharded once loaded.
        if self.mesh is None or (backbone.attribute == "audio_tower" and backbone.config.model_type != WHISPER):
            return backbone.load(dtype, stored, device_map={"": self.device})
        module, own = load_shards(backbone, dtype, stored, self.mesh, self.device)
        self._shards.update({f"{name}.{key}": tensor for key, tensor in own.items()})
        return module

    def model(self) -> UltravoxModel:
        """Its projector is in float32, as it was trained. Nothing else has a gradient."""
        backbones = (self.backbone(one, f"model.{one.attribute}") for one in backbones_of(self.config))
        model = UltravoxModel(self.config, *backbones).requires_grad_(False).eval()
        model.compute_dtype = model.dtype
        model.multi_modal_projector.to(self.device, torch.float32).requires_grad_()
        return model

    def finish(self, runner: ModelRunner, new_adapters: tuple[str, ...] = ()) -> dict[str, Any]:
        """Shard the runner, fill in the checkpoint's tensors, and check it. They are returned lazy, by plain name."""
        loaded = {} if self._checkpoint is None else runner.model.claim_checkpoint(self._checkpoint, new_adapters)
        if self.mesh is not None:
            shard(runner, self.mesh)
            install_shards(runner, self._shards, self.device)
        tensors = runner.model.tensors_by_plain_name()
        for name, stored in loaded.items():
            assign(tensors[name], stored)
        check_forwards(runner)
        check_audio_path(runner)
        return loaded


def load_runner(
    config: UltravoxConfig, source: str, device: torch.device, mesh: DeviceMesh | None = None
) -> ModelRunner:
    """A saved model, to answer with."""
    loader = ModelLoader(config, source, device, mesh)
    runner = ModelRunner(loader.model())
    loader.finish(runner)
    is_plain = mesh is None and is_dense(config.text_config) and not config.text_model_quantization
    if is_plain and has_blocked_kernel(device, runner.model.dtype):
        block_projections(runner.model.language_model, runner.model.dtype)
    return runner
