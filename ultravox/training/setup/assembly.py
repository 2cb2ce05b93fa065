"""Loads the weights and builds the training root: whole on one device, or sharded as it loads."""

import copy
import logging
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from ultravox.engine.loading.loader import ModelLoader
from ultravox.engine.loading.sharding import assign, build_mesh, held_share, release_gathered
from ultravox.model.network.composite import PROJECTOR
from ultravox.model.weights.backbones import Backbone, backbones_of
from ultravox.model.weights.lora_adapters import is_adapter, plain_name
from ultravox.runtime.ranks import Ranks
from ultravox.training.objectives.alignment import Aligner
from ultravox.training.objectives.root import TrainingRoot
from ultravox.training.objectives.xla_root import XlaRoot
from ultravox.training.setup.model_setup import ModelSetup
from ultravox.training.setup.preparation import Preparation
from ultravox.training.setup.settings import TrainSettings
from ultravox.training.setup.trainable import first_value, mark_trainable
from ultravox.training.setup.xla_backend import shard_on_xla

log = logging.getLogger(__name__)


def assemble(
    settings: TrainSettings,
    setup: ModelSetup,
    device: torch.device,
    mesh: DeviceMesh | None = None,
    root_class: type[TrainingRoot] = TrainingRoot,
) -> tuple[TrainingRoot, dict[str, Any]]:
    """The root, and the lazy tensors that model_load_dir laid over the backbones."""
    loader, teacher = ModelLoader(setup.config, setup.load_dir, device, mesh), teacher_backbone(settings, setup)
    model = loader.model()
    mark_trainable(model, settings)
    root = root_class(model, teacher and loader.backbone(teacher, "teacher"), settings.loss_config.kl_temperature)
    if settings.loss_config.teacher_hears_audio:
        root.teacher_projector = copy.deepcopy(model.multi_modal_projector).requires_grad_(False)
    if not root.packs_tokens and root_class is TrainingRoot:
        kinds = " or ".join(dict.fromkeys(llm.config.model_type for llm in root.llms))
        log.info("This '%s' LLM trains on the plain padded forward, which is slower.", kinds)
    # Compiled layers already keep their products and recompute the rest.
    if settings.gradient_checkpointing and not (settings.keep_products and settings.torch_compile):
        root.recompute_layers(settings.keep_products)
    loaded = loader.finish(root, setup.new_adapters)
    set_starting_values(root, loaded, settings.seed)
    frozen_copies = {PROJECTOR: root.teacher_projector, "language_model": None if setup.teacher else root.teacher}
    for prefix, module in frozen_copies.items():
        for name, weight in module.named_parameters(prefix, remove_duplicate=False) if module else []:
            if plain_name(name) in loaded:
                assign(weight, loaded[plain_name(name)])
    return root, loaded


def load_root(settings: TrainSettings, prepared: Preparation, ranks: Ranks) -> tuple[TrainingRoot, dict[str, Any]]:
    """`assemble`, on the run's backend."""
    if settings.backend == "xla":
        root, loaded = assemble(settings, prepared.setup, torch.device("cpu"), root_class=XlaRoot)
        shard_on_xla(root, ranks.device, settings.batch_size)
        return root, loaded
    mesh = build_mesh(ranks, settings.fsdp_shard_size) if prepared.runner.sharded else None
    root, loaded = assemble(settings, prepared.setup, ranks.device, mesh)
    if vocabulary := prepared.maker.vocabulary:
        # Before a checkpoint is restored, so that embeddings that train give a resumed run the same targets.
        table = root.model.get_input_embeddings()

        def embed(ids: torch.Tensor) -> torch.Tensor:
            return table(ids.to(ranks.device)).to(root.model.dtype)

        with torch.no_grad():
            root.aligner = root.gathered(lambda: Aligner(embed, len(table.weight), vocabulary))
        release_gathered(root)
    if mesh is not None:
        shares = ranks.gather(held_share(root))
        log.info("The ranks hold from %.2f%% to %.2f%% of the weights each.", 100 * min(shares), 100 * max(shares))
    if root.model.config.hint_config:
        _ = root.model.hint_decoder  # so that a Whisper with no decoder is refused before any work
    if settings.torch_compile:
        root.compile_layers()
    return root, loaded


def teacher_backbone(settings: TrainSettings, setup: ModelSetup) -> Backbone | None:
    """The LLM that is loaded only to teach: teacher_model, or a copy of one whose own weights train."""
    needs_copy = settings.distils and settings.text_model_lora_config.unfreeze_layers
    return setup.teacher or (backbones_of(setup.config)[1] if needs_copy else None)


def set_starting_values(root: TrainingRoot, loaded: dict[str, Any], seed: int) -> None:
    for name, weight in root.model.tensors_by_plain_name().items():
        if name not in loaded and (name.startswith(PROJECTOR) or is_adapter(name)):
            assign(weight, first_value(name, weight.shape, seed, root.model.config.norm_init))
