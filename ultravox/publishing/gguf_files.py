"""Writes llama.cpp's two files: the LLM, and an mmproj with the encoder and the projector."""

import logging
from pathlib import Path
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ultravox.data.tokenization import ChatTokenizer
from ultravox.engine.forward.llm_families import FAMILIES
from ultravox.model.audio.processor import UltravoxProcessor
from ultravox.model.input_errors import InputError, require
from ultravox.model.network.composite import UltravoxModel
from ultravox.model.weights.quantized_layers import IntLinear
from ultravox.publishing.folders import check_plain_whisper
from ultravox.publishing.gguf_vocabulary import add_vocabulary, splitter_name
from ultravox.publishing.gguf_widening import runnable_width, widened_tensors

log = logging.getLogger(__name__)

LLM_FILE, ENCODER_FILE = "model.gguf", "mmproj.gguf"
_ARCHITECTURES = {"llama": "LLAMA", "mistral": "LLAMA", "qwen2": "QWEN2", "qwen3": "QWEN3"}
_BLOCK_SIZE = 32


def check_gguf(processor: UltravoxProcessor, packing: dict[str, Any] | None) -> None:
    require("gguf", "--format gguf")
    config, text = processor.config, processor.config.text_config
    check_plain_whisper(config, "llama.cpp")
    if config.num_projector_layers:
        raise InputError(
            "llama.cpp cannot run a transformer projector (num_projector_layers). Use --format hf or vllm."
        )
    if not config.projector_ln_mid:
        raise InputError("llama.cpp runs only projectors with projector_ln_mid, which this one lacks. Use --format hf.")
    if text.model_type not in _ARCHITECTURES:
        known = ", ".join(_ARCHITECTURES)
        raise InputError(f"The GGUF writer takes {known} LLMs, not {text.model_type}. Use --format hf or vllm.")
    if any(FAMILIES[text.model_type].windows(text)):
        raise InputError("llama.cpp would ignore this LLM's sliding window. Use --format hf or vllm.")
    if (rope := text.rope_parameters["rope_type"]) not in ("default", "llama3") or text.hidden_act != "silu":
        raise InputError(
            f"The GGUF writer does not take {rope} rotary embeddings with {text.hidden_act}. Use --format hf."
        )
    widths = (text.hidden_size, text.intermediate_size, text.num_attention_heads * _head_width(text))
    if packing and (packing["group_size"] != _BLOCK_SIZE or any(width % _BLOCK_SIZE for width in widths)):
        raise InputError(f"GGUF packs whole groups of {_BLOCK_SIZE} weights. Use that group_size, or --format hf.")
    splitter_name(processor.tokenizer)
    if (width := runnable_width(config)) != config.audio_config.d_model:
        log.info(
            "The encoder is widened to %d channels, as llama.cpp aborts on its own width; see docs/export.md.", width
        )


def _head_width(text: Any) -> int:
    return getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads


def _add_floats(writer: Any, name: str, tensor: torch.Tensor, exact: bool = False) -> None:
    writer.add_tensor(
        name, tensor.to(torch.float32 if exact or tensor.ndim == 1 else torch.float16).contiguous().numpy()
    )


def _add_blocks(gguf: Any, writer: Any, name: str, integers: torch.Tensor, scales: torch.Tensor, bits: int) -> None:
    """Q4_0 and Q8_0 are the same symmetric groups as ours: each is a float16 scale, then its integers."""
    groups = integers.unflatten(1, (-1, _BLOCK_SIZE)).contiguous().view(torch.uint8)
    if bits == 4:
        low, high = (groups + 8).chunk(2, dim=2)
        groups = low | high << 4
    blocks = torch.cat([scales.half()[..., None].contiguous().view(torch.uint8), groups], dim=2).flatten(1)
    writer.add_tensor(name, blocks.numpy(), raw_dtype=gguf.GGMLQuantizationType[f"Q{bits}_0"])


def _finish(writer: Any) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_llm_tensors(gguf: Any, writer: Any, llm: Any, architecture: Any, exact: bool) -> None:
    text, names = llm.config, gguf.get_tensor_name_map(architecture, llm.config.num_hidden_layers)
    for name, weight in llm.named_parameters():  # a tied head is left out, as llama.cpp expects
        owner, _, kind = name.rpartition(".")
        layer, stored_name, rows = (
            llm.get_submodule(owner),
            f"{names.get_name(owner)}.{kind}",
            torch.arange(len(weight)),
        )
        if architecture.name == "LLAMA" and owner.endswith(("q_proj", "k_proj")):
            # llama.cpp rotates neighbouring features of a Llama's head, where transformers pairs its two halves.
            rows = rows.view(-1, 2, _head_width(text) // 2).transpose(1, 2).flatten()
        if isinstance(layer, IntLinear) and kind == "weight":
            _add_blocks(gguf, writer, stored_name, layer.integers(weight)[rows], layer.scales[rows], layer.bits)
        elif kind != "scales":
            _add_floats(writer, stored_name, weight[rows], exact)
    if text.rope_parameters["rope_type"] == "llama3":
        unscaled = text.rope_parameters["rope_theta"] ** -(torch.arange(0, _head_width(text), 2) / _head_width(text))
        _add_floats(writer, "rope_freqs.weight", unscaled / ROPE_INIT_FUNCTIONS["llama3"](text)[0])


def _write_llm(gguf: Any, model: UltravoxModel, processor: UltravoxProcessor, path: Path) -> None:
    text, packing = model.language_model.config, model.config.text_model_quantization
    architecture = gguf.MODEL_ARCH[_ARCHITECTURES[text.model_type]]
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture], use_temp_file=True)
    floats = "ALL_F32" if model.config.needs_float32 else "MOSTLY_F16"
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_Q{packing['bits']}_0" if packing else floats])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_vocab_size(text.vocab_size)
    writer.add_block_count(text.num_hidden_layers)
    writer.add_context_length(text.max_position_embeddings)
    writer.add_embedding_length(text.hidden_size)
    writer.add_feed_forward_length(text.intermediate_size)
    writer.add_head_count(text.num_attention_heads)
    writer.add_head_count_kv(text.num_key_value_heads)
    for add_width in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
        add_width(_head_width(text))
    writer.add_rope_freq_base(float(text.rope_parameters["rope_theta"]))
    writer.add_layer_norm_rms_eps(text.rms_norm_eps)
    writer.add_sampling_temp(0.0)  # llama.cpp samples at 0.8 otherwise
    add_vocabulary(writer, processor, text.vocab_size, ChatTokenizer(processor.chat).end_of_turn_id)
    _add_llm_tensors(gguf, writer, model.language_model, architecture, model.config.needs_float32)
    _finish(writer)


def _write_encoder(gguf: Any, model: UltravoxModel, path: Path) -> None:
    audio, writer = model.config.audio_config, gguf.GGUFWriter(path, "clip", use_temp_file=True)
    width = runnable_width(model.config)
    writer.add_type(gguf.GGUFType.MMPROJ)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_clip_has_audio_encoder(True)
    writer.add_clip_projector_type(gguf.VisionProjectorType.ULTRAVOX)
    writer.add_audio_projection_dim(model.language_model.config.hidden_size)
    writer.add_audio_embedding_length(width)
    writer.add_audio_feed_forward_length(audio.encoder_ffn_dim)
    writer.add_audio_block_count(audio.encoder_layers)
    writer.add_audio_head_count(audio.encoder_attention_heads * width // audio.d_model)
    writer.add_audio_attention_layernorm_eps(model.audio_tower.layer_norm.eps * audio.d_model / width)
    writer.add_audio_num_mel_bins(audio.num_mel_bins)
    writer.add_audio_stack_factor(model.config.stack_factor)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, max(audio.encoder_layers, 3))
    for name, weight in widened_tensors(model, width).items():
        is_conv_bias = ".conv" in name and name.endswith(".bias")
        stored_name = names.get_name(
            name if name.startswith("audio_tower") else f"audio.{name}", try_suffixes=(".weight", ".bias")
        )
        exact = is_conv_bias or "positions" in name or (model.config.needs_float32 and weight.ndim == 2)
        _add_floats(writer, stored_name, weight[:, None] if is_conv_bias else weight, exact)
    _finish(writer)


def write_gguf(model: UltravoxModel, processor: UltravoxProcessor, folder: Path) -> None:
    gguf = require("gguf", "--format gguf")
    folder.mkdir(parents=True, exist_ok=True)
    _write_llm(gguf, model, processor, folder / LLM_FILE)
    _write_encoder(gguf, model, folder / ENCODER_FILE)
