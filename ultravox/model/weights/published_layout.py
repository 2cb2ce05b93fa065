"""Finds our three parts in the folder of a published audio LLM."""

import json
import re
from pathlib import Path
from typing import Any

from safetensors import safe_open
from transformers.utils import cached_file

from ultravox.model.input_errors import InputError

# Beside the stock files of an export, what our commands need to ask it as its run did.
DEFAULTS_FILE = "ultravox_defaults.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_ADAPTER_OPTIONS = ("use_rslora", "use_dora", "rank_pattern", "alpha_pattern", "modules_to_save", "layers_to_transform")
_HEAD = re.compile(r"^(?:model\.)?(?:language_model\.)?lm_head\.")
# Versions of transformers have stored the decoder under each of these.
_STORED_DECODER = re.compile(r"^(?:model\.)?language_model\.(?:model\.)*")


def name_in_composite(family: Any, stored_name: str) -> str | None:
    """None for a tensor of a part that we do not run, such as a vision tower."""
    places = {
        re.compile(rf"^(?:model\.)?{family.prefix}\."): "audio_tower.",
        re.compile(rf"^(?:model\.)?{family.projector_name}\."): "multi_modal_projector.stock.",
        _HEAD: "language_model.lm_head.",
        _STORED_DECODER: "language_model.model.",
    }
    return next((old.sub(new, stored_name) for old, new in places.items() if old.match(stored_name)), None)


def optional_json(source: str, name: str, **hub_options: Any) -> dict[str, Any]:
    file = cached_file(source, name, _raise_exceptions_for_missing_entries=False, **hub_options)
    try:
        return json.loads(Path(file).read_bytes()) if file else {}
    except ValueError as error:
        raise InputError(f"{file} is not valid JSON: {error}.") from error


def published_lora(source: str, **hub_options: Any) -> dict[str, Any] | None:
    """Granite Speech 3 comes with an adapter on its LLM, without which it does not understand speech."""
    if not (adapter := optional_json(source, ADAPTER_CONFIG, **hub_options)):
        return None
    unread = [key for key in _ADAPTER_OPTIONS if adapter.get(key)]
    if unread or adapter.get("peft_type") != "LORA" or isinstance(adapter["target_modules"], str):
        raise InputError(f"'{source}' has an adapter that is not plain LoRA on named layers. Merge it with peft first.")
    return {"r": adapter["r"], "lora_alpha": adapter["lora_alpha"], "target_modules": sorted(adapter["target_modules"])}


def published_adapters(family: Any, source: str, **hub_options: Any) -> dict[str, Any]:
    """Its lazy tensors, under the names that a checkpoint of ours gives them."""
    handle, found = safe_open(cached_file(source, ADAPTER_WEIGHTS, **hub_options), framework="pt"), {}
    for stored in handle.keys():  # noqa: SIM118
        name = name_in_composite(family, stored.removeprefix("base_model.model.")) or stored
        found[re.sub(r"(\.lora_[AB])\.weight$", r"\1.default.weight", name)] = handle.get_slice(stored)
    return found
