"""Writes the folders that transformers and vLLM load."""

import json
import shutil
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
from ultravox.publishing.hint_models import carry_hint_models
from ultravox.publishing.served_template import served_template

TOOL_PARSER_FILE = "vllm_tool_parser.py"
# vLLM knows this text model only under its sibling's name.
_VLLM_CLASSES = {"Gemma4UnifiedForCausalLM": "Gemma4ForCausalLM"}


def check_plain_whisper(config: UltravoxConfig, runtime: str) -> None:
    if config.audio_config.model_type != WHISPER:
        kind = config.audio_config.model_type
        raise InputError(f"{runtime} runs only Whisper encoders, and this model has a {kind} one. Use --format hf.")
    if config.audio_latency_block_size is not None:
        raise InputError(f"{runtime} would ignore this model's audio_latency_block_size. Use --format hf.")
    check_runtime(config, runtime, "Use --format hf, and `ultravox serve`.")


def check_vllm(config: UltravoxConfig) -> None:
    """vLLM's Ultravox gives its LLM only embeddings and plain positions."""
    check_plain_whisper(config, "vLLM")
    text = config.text_config.get_text_config()
    needs = {
        "per-layer embeddings": getattr(text, "hidden_size_per_layer_input", 0),
        "recurrent layers": "linear_attention" in (getattr(text, "layer_types", None) or []),
        "multimodal positions": "mrope_section" in (getattr(text, "rope_parameters", None) or {}),
    }
    if lacking := [name for name, is_needed in needs.items() if is_needed]:
        raise InputError(f"vLLM cannot give audio to an LLM with {lacking[0]}, as this one has. Use --format hf.")


def store_whole(model: UltravoxModel, role: str) -> None:
    setattr(model.config, f"{role}_id", None)
    setattr(model.config, f"{role}_revision", None)
    # These came in part from the LLM's own generation config, which will no longer be read.
    model.config.stop_token_ids = model.generation_config.eos_token_id


def write_hf(model: UltravoxModel, processor: UltravoxProcessor, folder: Path) -> None:
    for backbone in backbones_of(model.config):
        if backbone.source and Path(backbone.source).is_dir():  # nobody else has a folder on this machine
            store_whole(model, backbone.role)
    carry_hint_models(model.config, folder)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)


def write_vllm(model: UltravoxModel, processor: UltravoxProcessor, folder: Path) -> None:
    # Given a backbone's id, vLLM loads its newest revision, and over any tuned weights.
    for backbone in backbones_of(model.config):
        store_whole(model, backbone.role)
    # Of a multimodal LLM we may hold only the text model. Under the whole one's config, vLLM would expect its towers.
    built = type(model.language_model).__name__
    if model.config.text_config.model_type != model.language_model.config.model_type:
        model.config.text_config = model.language_model.config
        model.config.text_config.architectures = [_VLLM_CLASSES.get(built, built)]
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
    shutil.copyfile(Path(__file__).with_name(TOOL_PARSER_FILE), folder / TOOL_PARSER_FILE)
    # vLLM ignores do_sample, and samples at 1 unless told this. transformers refuses to write it.
    defaults = {"temperature": 0.0, "eos_token_id": sorted({*model.stop_ids, *processor.replies.writer.stop_ids})}
    file = folder / "generation_config.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()) | defaults, indent=2) + "\n")
