"""Writes a tuned audio LLM as a copy of the published folder, with the same files and tensor names, and no code."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from safetensors.torch import load_file, save_file

from ultravox.model.input_errors import InputError
from ultravox.model.network.composite import UltravoxModel
from ultravox.model.network.config import ASKING_KEYS, UltravoxConfig
from ultravox.model.weights.model_files import hub_revision, open_weights, weight_files
from ultravox.model.weights.published_layout import DEFAULTS_FILE, name_in_composite
from ultravox.publishing.settings import ExportSettings

# What a tokenizer or a processor reads. A folder may also hold logs, code, adapters and other copies of the weights.
_COPIED = ["*processor_config.json", "tokenizer*", "chat_template.*", "generation_config.json", "tekken.json"]
_COPIED += ["vocab.*", "merges.txt", "added_tokens.json", "special_tokens_map.json", "LICENSE*", "NOTICE*"]
# vLLM reads Voxtral only from Mistral's own files, which are published beside transformers'.
_MISTRAL_WEIGHTS, _MISTRAL_CONFIG = "consolidated.safetensors", "params.json"


def _published(config: UltravoxConfig, *patterns: str) -> list[Path]:
    folder = Path(source := str(config.text_model_id))
    if not folder.is_dir():
        revision = hub_revision(config.text_model_revision)
        folder = Path(huggingface_hub.snapshot_download(source, revision=revision, allow_patterns=list(patterns)))
    return [file for pattern in patterns for file in folder.glob(pattern) if file.is_file()]


def _needs_mistrals_files(config: UltravoxConfig, export_format: str) -> bool:
    return config.audio_llm == "voxtral" and export_format == "vllm"


def check_stock(settings: ExportSettings, config: UltravoxConfig) -> None:
    if settings.quantize or settings.format == "gguf":
        wanted = "--quantize" if settings.quantize else "--format gguf"
        raise InputError(
            f"A {config.audio_llm} model is exported as its stock class, without {wanted}. Its own runtime's tools "
            "convert that folder."
        )
    if (
        _needs_mistrals_files(config, settings.format)
        and len(_published(config, _MISTRAL_WEIGHTS, _MISTRAL_CONFIG)) < 2
    ):
        raise InputError(
            f"vLLM reads Voxtral only from {_MISTRAL_WEIGHTS} and {_MISTRAL_CONFIG}, which '{config.text_model_id}' "
            "lacks. Use --format hf."
        )


def _changed(model: UltravoxModel, stored: dict[str, Any], dtype: torch.dtype) -> Iterator[tuple[str, torch.Tensor]]:
    """By the published names."""
    tensors = model.tensors_by_plain_name()
    for name, published in stored.items():
        ours = tensors.get(name_in_composite(model.config.encoder, name) or "")
        if ours is not None and not torch.equal(ours, published[...].to(ours.dtype)):
            yield name, ours.detach().to(dtype, copy=True).contiguous()


def _with_dtype(described: dict[str, Any], dtype: str) -> dict[str, Any]:
    own = {key: dtype if key in ("dtype", "torch_dtype") else value for key, value in described.items()}
    return {key: value for key, value in own.items() if key != "_name_or_path"}


def _interleaved(weight: torch.Tensor, heads: int) -> torch.Tensor:
    """Mistral's files keep the two halves of a rotated head in turn, where transformers' keep them apart."""
    return weight.unflatten(0, (heads, 2, -1)).transpose(1, 2).reshape(weight.shape).contiguous()


def _write_mistrals_files(model: UltravoxModel, changed: dict[str, torch.Tensor], folder: Path) -> None:
    """A tensor's place and order of rows are found from its published values, so they cannot be wrong in silence."""
    config, (weights, described) = model.config, _published(model.config, _MISTRAL_WEIGHTS, _MISTRAL_CONFIG)
    theirs, text = load_file(weights), config.text_config
    stored = open_weights(str(config.text_model_id), revision=hub_revision(config.text_model_revision))
    head_counts = {text.num_attention_heads, text.num_key_value_heads, config.audio_config.num_attention_heads}
    placed: dict[str, torch.Tensor] = {}
    for name, tuned in changed.items():
        before = stored[name][...]
        orders = [(before, tuned)] + [
            (_interleaved(before, heads), _interleaved(tuned, heads))
            for heads in head_counts
            if (".q_proj." in name or ".k_proj." in name) and len(before) % (2 * heads) == 0
        ]
        found = {key: new for old, new in orders for key, own in theirs.items() if own.equal(old.to(own.dtype))}
        if len(found) != 1:
            raise InputError(f"{name} has no one place in the published {_MISTRAL_WEIGHTS}. Use --format hf.")
        placed |= found
    save_file(theirs | placed, folder / _MISTRAL_WEIGHTS, {"format": "pt"})
    shutil.copyfile(described, folder / _MISTRAL_CONFIG)


def write_stock(model: UltravoxModel, folder: Path, export_format: str) -> None:
    """`model` is merged. Tensors that did not change keep their published bytes."""
    config, dtype = model.config, model.dtype
    source, hub_options = str(config.text_model_id), {"revision": hub_revision(config.text_model_revision)}
    changed, places, size = dict(_changed(model, open_weights(source, **hub_options), dtype)), dict[str, str](), 0
    for file in map(Path, weight_files(source, **hub_options)):
        tensors = {name: changed.get(name, tensor) for name, tensor in load_file(file).items()}
        save_file(tensors, folder / file.name, {"format": "pt"})
        places |= dict.fromkeys(tensors, file.name)
        size += sum(tensor.nbytes for tensor in tensors.values())
    for file in _published(config, *_COPIED):
        shutil.copyfile(file, folder / file.name)
    (file,), name = _published(config, "config.json"), str(dtype).removeprefix("torch.")
    described = json.loads(file.read_bytes(), object_hook=lambda part: _with_dtype(part, name)) | {"dtype": name}
    if config.audio_llm == "granite_speech":
        described["has_lora_adapter"] = False  # it has been merged
    own = config.to_dict()
    written = {"config.json": described, DEFAULTS_FILE: {key: own[key] for key in ASKING_KEYS}}
    if not (folder / "model.safetensors").exists():
        written["model.safetensors.index.json"] = {"metadata": {"total_size": size}, "weight_map": places}
    for name, content in written.items():
        (folder / name).write_text(json.dumps(content, indent=2) + "\n")
    if _needs_mistrals_files(config, export_format):
        _write_mistrals_files(model, changed, folder)
