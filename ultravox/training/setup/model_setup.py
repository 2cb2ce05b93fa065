"""Works out the model that a run's settings describe, from configs alone."""

import copy
import logging
from dataclasses import dataclass
from typing import Any

import torch

from ultravox.data.tokenization import ChatTokenizer
from ultravox.model.audio.processor import UltravoxProcessor
from ultravox.model.chat.chat_text import read_template
from ultravox.model.input_errors import InputError
from ultravox.model.network.config import DECODING_KEYS, UltravoxConfig
from ultravox.model.network.encoders import check_encoder
from ultravox.model.weights.backbones import Backbone, backbones_of
from ultravox.model.weights.lora_adapters import DEFAULT_ALPHA, DEFAULT_TARGETS, default_targets, has_lora
from ultravox.model.weights.model_files import current_revision, portable_id
from ultravox.model.weights.wandb_artifacts import local_source
from ultravox.training.setup.hint_setup import set_up_hints
from ultravox.training.setup.quantization import set_up_quantization
from ultravox.training.setup.recipe_settings import LoraSettings
from ultravox.training.setup.settings import TrainSettings
from ultravox.training.setup.teachers import check_vocabulary, set_up_teacher

log = logging.getLogger(__name__)

_TOKENS_PER_SECOND = 6.25
_ROLES = ("audio_model", "text_model")
# Each shape setting, with its name in config.json and its value in a new model.
_SHAPE = {
    "projector_hidden_size": ("hidden_size", 4096),
    "stack_factor": ("stack_factor", 1),  # until the encoder is known
    "projector_ln_mid": ("projector_ln_mid", True),
    "num_projector_layers": ("num_projector_layers", 0),
    "audio_latency_block_size": ("audio_latency_block_size", None),
}


@dataclass(frozen=True)
class ModelSetup:
    """`new_adapters` names the backbones whose LoRA starts fresh rather than from `load_dir`."""

    config: UltravoxConfig
    load_dir: str | None
    new_adapters: tuple[str, ...]
    teacher: Backbone | None


def _refuse_conflict(key: str, given: Any, loaded: Any) -> None:
    if given is not None and given != loaded:
        raise InputError(f"{key} is {given}, but the model in model_load_dir has {loaded}. Remove {key}.")


def _loaded_config(settings: TrainSettings, load_dir: str) -> UltravoxConfig:
    config = UltravoxConfig.read(load_dir)
    if config.audio_llm:
        _check_audio_llm(settings, config.audio_llm)
    for role in _ROLES:
        given = getattr(settings, role)
        _refuse_conflict(role, given and portable_id(given), getattr(config, f"{role}_id"))
    if settings.alignment_config.steps and settings.stack_factor not in (None, config.stack_factor):
        # A recipe chooses it for its warm start, which a loaded projector does not get.
        log.warning("stack_factor is %d, as the projector comes from model_load_dir.", config.stack_factor)
        settings.stack_factor = None
    for key, (stored_key, _) in _SHAPE.items():
        _refuse_conflict(key, getattr(settings, key), getattr(config, stored_key))
    return config


def _new_config(settings: TrainSettings) -> UltravoxConfig:
    values: dict[str, Any] = {f"{role}_id": portable_id(getattr(settings, role)) for role in _ROLES}
    for key, (stored_key, default) in _SHAPE.items():
        values[stored_key] = default if getattr(settings, key) is None else getattr(settings, key)
    config = UltravoxConfig(**values)
    if settings.stack_factor is None:
        config.stack_factor = round(config.encoder.frames_per_second / _TOKENS_PER_SECOND)
    return config


def _check_audio_llm(settings: TrainSettings, family: str) -> None:
    """Its export is of the stock class, with the original's processor and template."""
    own_network = ("projector_hidden_size", "projector_ln_mid", "num_projector_layers", "audio_latency_block_size")
    refused = {key: getattr(settings, key) for key in (*own_network, "pad_audio_to_30s", "chat_template", "ctc_guide")}
    refused |= {"max_dropped_frames": settings.max_dropped_frames, "hint_config": settings.hint_config.enabled}
    refused |= {
        "alignment_config": settings.alignment_config.steps,
        "hot_words_config": settings.hot_words_config.share,
    }
    if given := [key for key, value in refused.items() if value]:
        raise InputError(f"A {family} model cannot have {' or '.join(given)}, as it keeps its own network and prompt.")


def _lora_config(key: str, wanted: LoraSettings, loaded: dict[str, Any] | None, backbone: Backbone) -> dict[str, Any]:
    if loaded and has_lora(loaded):
        alpha, targets = loaded.get("lora_alpha", DEFAULT_ALPHA), loaded.get("target_modules") or DEFAULT_TARGETS
        _refuse_conflict(f"{key}.r", wanted.r or None, loaded["r"])
        _refuse_conflict(f"{key}.lora_alpha", wanted.lora_alpha, alpha)
        _refuse_conflict(f"{key}.target_modules", sorted(wanted.target_modules) or None, sorted(targets))
        rank = loaded["r"]
    else:
        alpha = DEFAULT_ALPHA if wanted.lora_alpha is None else wanted.lora_alpha
        rank, targets = wanted.r, wanted.target_modules or DEFAULT_TARGETS
        if rank and not wanted.target_modules:
            with torch.device("meta"):
                targets = default_targets(backbone.build(torch.float32))
    if wanted.r:
        wanted.lora_alpha, wanted.target_modules = alpha, list(targets)
    return {"r": rank, "lora_alpha": alpha, "target_modules": list(targets), "unfreeze_layers": wanted.unfreeze_layers}


def set_up_model(settings: TrainSettings, dtype: torch.dtype) -> ModelSetup:
    """Also fills in the settings that were left to the defaults or to model_load_dir."""
    settings.model_load_dir = settings.model_load_dir and portable_id(settings.model_load_dir)
    load_dir = settings.model_load_dir and local_source(settings.model_load_dir)
    config = _loaded_config(settings, load_dir) if load_dir else _new_config(settings)
    config.dtype = dtype
    for key in ("pad_audio_to_30s", *DECODING_KEYS):  # unlike its shape, a model may change these
        if getattr(settings, key) is not None:
            setattr(config, key, getattr(settings, key))
        setattr(settings, key, getattr(config, key))
    set_up_quantization(settings, config, load_dir)
    teacher, new_adapters = set_up_teacher(settings, config), []
    check_encoder(config)
    for backbone in backbones_of(config):
        role, attribute = backbone.role, backbone.attribute
        key, source = f"{role}_lora_config", getattr(config, f"{role}_id")
        if not has_lora(getattr(config, key)):
            new_adapters.append(attribute)
        setattr(config, key, _lora_config(key, getattr(settings, key), getattr(config, key), backbone))
        setattr(settings, role, source)
        if source and not getattr(config, f"{role}_revision"):
            setattr(config, f"{role}_revision", current_revision(source, role))
    for key, (stored_key, _) in {} if config.audio_llm else _SHAPE.items():
        setattr(settings, key, getattr(config, stored_key))
    settings.chat_template_kwargs = {**(config.chat_template_kwargs or {}), **settings.chat_template_kwargs}
    config.chat_template_kwargs = copy.deepcopy(settings.chat_template_kwargs)
    set_up_hints(settings.hint_config, config)
    _ = backbones_of(config)[1].model_class  # refuses an LLM that is not causal
    return ModelSetup(config, load_dir, tuple(new_adapters), teacher)


def set_up_processor(settings: TrainSettings, setup: ModelSetup) -> tuple[UltravoxProcessor, ChatTokenizer]:
    config = setup.config
    parts = (
        UltravoxProcessor.from_pretrained(setup.load_dir) if setup.load_dir else UltravoxProcessor.from_config(config)
    )
    if settings.chat_template:
        parts.tokenizer.chat_template = settings.chat_template = read_template(settings.chat_template)
    processor = UltravoxProcessor(parts.audio_processor, parts.tokenizer, config)
    tokenizer = ChatTokenizer(processor.chat, settings.loss_mask_type, settings.max_response_tokens)
    config.stop_token_ids = list(dict.fromkeys([*tokenizer.writer.stop_ids, *(config.stop_token_ids or [])]))
    if setup.teacher:
        check_vocabulary(setup.teacher, processor.tokenizer.get_vocab())
    return processor, tokenizer
