"""Adds LoRA in place, and translates between our tensor names and PEFT's in a checkpoint."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from ultravox.model.input_errors import InputError, first_line, require

DEFAULT_ALPHA = 8
DEFAULT_TARGETS = ("k_proj", "q_proj", "linear_k", "linear_q")
_W2V_BERT_NAMES = {"k_proj": "linear_k", "q_proj": "linear_q"}
# Where queries and keys come from, in LLMs that have no such pair: latent attention, then fused projections.
_OTHER_TARGETS = (
    ("q_b_proj", "kv_b_proj"),
    ("q_proj", "kv_b_proj"),
    ("qkv_proj",),
    ("query_key_value",),
    ("c_attn",),
    ("Wqkv",),
)
_ENCODERS_TARGETS = {
    # WavLM's attention reads its projections' weights and never calls them, so an adapter there would do nothing.
    "wavlm": ("intermediate_dense", "output_dense"),
    "granite_speech_encoder": ("to_q", "to_kv"),
    "gemma4_audio": ("q_proj.linear", "k_proj.linear"),
}
_PEFT_WRAPPER = "base_model.model."


def has_lora(lora_config: dict[str, Any] | None) -> bool:
    return bool(lora_config and lora_config.get("r"))


def default_targets(backbone: Any) -> tuple[str, ...]:
    """For new adapters: the layers that make queries and keys. A saved model names its own, or has DEFAULT_TARGETS."""
    if backbone.config.model_type in _ENCODERS_TARGETS:
        return _ENCODERS_TARGETS[backbone.config.model_type]
    names = {name.rpartition(".")[2] for name, _ in backbone.named_modules()}
    if names >= _W2V_BERT_NAMES.keys():
        return DEFAULT_TARGETS
    return next((targets for targets in _OTHER_TARGETS if names.issuperset(targets)), DEFAULT_TARGETS)


def matching_targets(backbone: nn.Module, targets: list[str], role: str) -> list[str]:
    names = ["." + name for name, _ in backbone.named_modules()]
    found = [target for target in targets if any(name.endswith("." + target) for name in names)]
    # The default list spells the q and k projections in two ways, of which a model has one.
    unmatched = [
        target
        for target in targets
        if target not in found and target not in _W2V_BERT_NAMES.values() and _W2V_BERT_NAMES.get(target) not in found
    ]
    if unmatched or not found:
        linear = {name.rpartition(".")[2] for name, module in backbone.named_modules() if isinstance(module, nn.Linear)}
        raise InputError(
            f"{role}_lora_config.target_modules: {', '.join(unmatched or targets)} matches no module. "
            f"The linear layers of {role} are: {', '.join(sorted(linear))}."
        )
    return found


def add_lora(backbone: nn.Module, lora_config: dict[str, Any], role: str) -> None:
    peft = require("peft", "LoRA")
    targets = matching_targets(backbone, list(lora_config.get("target_modules") or DEFAULT_TARGETS), role)
    settings = peft.LoraConfig(
        r=lora_config["r"], lora_alpha=lora_config.get("lora_alpha", DEFAULT_ALPHA), target_modules=targets
    )
    try:
        peft.inject_adapter_in_model(settings, backbone)
    except ValueError as error:
        raise InputError(f"{role}_lora_config.target_modules cannot be used: {first_line(error)}") from error


@contextlib.contextmanager
def as_loaded(layers: list[Any]) -> Iterator[None]:
    """Turns adapters and rounding off. peft's own switch also flips requires_grad, which FSDP reads once."""
    for layer in layers:
        layer._disable_adapters = True
    try:
        yield
    finally:
        for layer in layers:
            layer._disable_adapters = False


def is_adapter(name: str) -> bool:
    return ".lora_" in name


def plain_name(name: str) -> str:
    """The name that a tensor has whether or not its backbone carries adapters."""
    return name.replace(_PEFT_WRAPPER, "", 1).replace(".base_layer.", ".")


def peft_name(name: str) -> str:
    backbone, _, rest = name.partition(".")
    return f"{backbone}.{_PEFT_WRAPPER}{rest}"
