"""Writes the folders that transformers and vLLM load."""

import json
from pathlib import Path

from transformers.core_model_loading import revert_weight_conversion

from ultravox.model.audio.processor import UltravoxProcessor
from ultravox.model.chat.messages import AUDIO_PLACEHOLDER
from ultravox.model.input_errors import InputError
from ultravox.model.listening.needs import check_runtime
from ultravox.model.network.composite import UltravoxModel
from ultravox.model.network.config import UltravoxConfig
from ultravox.model.network.encoders import WHISPER
from ultravox.model.weights.backbones import backbones_of
from ultravox.publishing.served_template import served_template


def check_plain_whisper(config: UltravoxConfig, runtime: str) -> None:
    if config.audio_config.model_type != WHISPER:
        kind = config.audio_config.model_type
        raise InputError(f"{runtime} runs only Whisper encoders, and this model has a {kind} one. Use --format hf.")
    if config.audio_latency_block_size is not None:
        raise InputError(f"{runtime} would ignore this model's audio_latency_block_size. Use --format hf.")
    check_runtime(config, runtime, "Use --format hf, and `ultravox serve`.")


def store_whole(model: UltravoxModel, role: str) -> None:
    setattr(model.config, f"{role}_id", None)
    setattr(model.config, f"{role}_revision", None)
    # These came in part from the LLM's own generation config, which will no longer be read.
    model.config.stop_token_ids = model.generation_config.eos_token_id


def _store_local_backbones(model: UltravoxModel) -> None:
    """Nobody else has a folder on this machine."""
    for backbone in backbones_of(model.config):
        if backbone.source and Path(backbone.source).is_dir():
            store_whole(model, backbone.role)


def write_hf(model: UltravoxModel, processor: UltravoxProcessor, folder: Path) -> None:
    _store_local_backbones(model)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)


def write_vllm(model: UltravoxModel, processor: UltravoxProcessor, folder: Path) -> None:
    _store_local_backbones(model)
    for backbone in backbones_of(model.config):
        # vLLM loads a backbone's id after the checkpoint, which would undo its tuning.
        if any(name.startswith(backbone.attribute) for name in model.brought_names):
            store_whole(model, backbone.role)
    tokenizer = processor.tokenizer
    tokenizer.add_tokens([AUDIO_PLACEHOLDER], special_tokens=True)
    tokenizer.chat_template = served_template(processor)
    model.config.audio_token_index = tokenizer.convert_tokens_to_ids(AUDIO_PLACEHOLDER)
    state, prefix = model.state_dict(), "language_model."
    own = {name.removeprefix(prefix): state.pop(name) for name in list(state) if name.startswith(prefix)}
    # vLLM reads the names that an LLM is published under, some of which transformers changes in memory.
    state |= {prefix + name: t.contiguous() for name, t in revert_weight_conversion(model.language_model, own).items()}
    model.save_pretrained(folder, state_dict=state)
    processor.save_pretrained(folder)
    # vLLM ignores do_sample, and samples at 1 unless told this. transformers refuses to write it.
    file = folder / "generation_config.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()) | {"temperature": 0.0}, indent=2) + "\n")
