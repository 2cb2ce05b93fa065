"""Estimates a run's peak memory per device, and finds the smallest change that makes it fit."""

import itertools
import math
import os
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from ultravox.data.catalog import resolve_entry
from ultravox.data.conversations import read_conversation
from ultravox.data.opening import local_files, open_sets
from ultravox.engine.forward.llm_families import all_packed
from ultravox.model.input_errors import InputError
from ultravox.model.listening.needs import side_modules
from ultravox.model.network.composite import UltravoxModel
from ultravox.model.network.encoders import FRAMES_PER_SECOND, WHISPER, encoded_seconds
from ultravox.model.weights.layer_lists import quantized_linears, repeated_layers
from ultravox.model.weights.quantized_layers import NF4, is_packed
from ultravox.training.objectives.losses import CHUNK_ELEMENTS
from ultravox.training.setup.feature_settings import QuantizationSettings
from ultravox.training.setup.model_sizes import count
from ultravox.training.setup.settings import TrainSettings

_CHARACTERS_PER_TOKEN = 4.2
_TOKENS_PER_SECOND = 3.5
_ASSUMED_SECONDS = 16.0
_PROMPT_TOKENS, _TURN_TOKENS = 40, 6
_SAMPLED_ROWS = 100
# The interpreter with its libraries on CPU; the context, library workspaces and NCCL's buffers on a GPU.
_RUNTIME_BYTES = {"cpu": 0.62e9, "cuda": 1.5e9}
# Memory that the allocator holds between live activations.
_FRAGMENTATION = {"cpu": 1.5, "cuda": 1.1}
_OPTIMIZER_STATES = {"sgd": 0, "adafactor": 0, "adagrad": 1, "rmsprop": 1}
_MAX_PROCESSES = 1024
# What asks for a change in each field of a layout.
_FLAGS = {
    "dtype_bytes": "--data_type bfloat16",
    "quantization": "--quantization_config.mode nf4",
    "shard_size": "--use_fsdp --fsdp_shard_size {}",
    "processes": "--num_processes {}",
    "checkpointing": "--gradient_checkpointing",
    "max_batch_tokens": "--max_batch_tokens {}",
}


@dataclass(frozen=True)
class RowShape:
    """The mean clip length and reply of a row, and how much rows vary, as a share of the mean."""

    seconds: float
    reply_tokens: float
    spread: float
    measured: bool


@dataclass(frozen=True)
class Layout:
    """The settings that trade memory for something else."""

    device: str
    dtype_bytes: int
    processes: int
    shard_size: int
    max_batch_tokens: int | None
    checkpointing: bool
    quantization: dict[str, Any] | None


def row_shape(settings: TrainSettings) -> RowShape:
    """From the headers of a sample of local rows. Hub data is not fetched: its clips are taken to be at the limit."""
    limit, rows = settings.train_dataset_args.max_audio_duration_secs, []
    entries = [resolve_entry(choice.name, settings.data_sets) for choice in settings.train_sets]
    if entries and all(local_files(entry) for entry in entries):
        args = settings.train_dataset_args
        for data_set in open_sets(settings.train_sets, settings.data_sets, args, "train", cache_dir=settings.cache_dir):
            for row in data_set.sample(_SAMPLED_ROWS):
                try:
                    conversation = read_conversation(row.record, row.entry)
                    seconds = sum(clip.stated_seconds() or 0 for clip in conversation.clips)
                except InputError:
                    continue  # training skips it too
                if conversation.reply and seconds <= row.max_seconds:
                    calls = "".join(str(call["function"]) for call in conversation.reply.get("tool_calls") or [])
                    rows.append((seconds, len(conversation.reply["content"] + calls) / _CHARACTERS_PER_TOKEN))
    seconds = limit or _ASSUMED_SECONDS
    lengths, replies = zip(*(rows or [(seconds, seconds * _TOKENS_PER_SECOND)]), strict=True)
    lengths = tuple(encoded_seconds(length, bool(settings.pad_audio_to_30s)) for length in lengths)
    mean = statistics.fmean(lengths)
    reply = min(statistics.fmean(replies), settings.max_response_tokens or math.inf) + 1
    return RowShape(mean, reply, statistics.pstdev(lengths) / (mean or 1), bool(rows))


class MemoryPlan:
    """`model` has its trained weights marked, and may be on the meta device."""

    def __init__(self, settings: TrainSettings, model: UltravoxModel, teacher: Any, shape: RowShape) -> None:
        self.settings, self.model, self.teacher, self.shape = settings, model, teacher, shape
        text = model.config.text_config.get_text_config()
        self.text: Any = text.per_layer_config[0] if text.is_heterogeneous else text  # Gemma 4's layers differ
        teachers = [teacher] if teacher else []
        self.trained, self.frozen = count(model, trained=True), count(model, *teachers, trained=False)
        self.frozen += count(model.multi_modal_projector) if settings.loss_config.teacher_hears_audio else 0
        layers = [
            layer for part in (model.language_model, model.audio_tower, *teachers) for layer in repeated_layers(part)
        ]
        self.in_layers, self.largest_layer = count(*layers), max(map(count, layers))
        try:
            self.linear_sizes = [layer.weight.numel() for layer in quantized_linears(model.language_model).values()]
        except InputError:
            self.linear_sizes = []  # this LLM cannot be quantized
        self.unsharded = count(*side_modules(model))  # each process holds these whole
        self.audio_tokens = shape.seconds * FRAMES_PER_SECOND / model.config.stack_factor
        self.row_tokens = self.audio_tokens + _TURN_TOKENS + shape.reply_tokens
        self.row_tokens += shape.seconds * _TOKENS_PER_SECOND if self.unsharded else 0  # Whisper's transcript

    def pass_rows(self, layout: Layout) -> float:
        """The largest pass, in rows of mean size. Over many steps some batch lies 2.5 deviations above the mean."""
        batch = self.settings.batch_size
        rows = batch + 2.5 * self.shape.spread * math.sqrt(batch)
        return min(rows, max(((layout.max_batch_tokens or math.inf) - _PROMPT_TOKENS) / self.row_tokens, 1.0))

    def _llm_activations(self, layout: Layout, tokens: float) -> float:
        text, size, lora = self.text, layout.dtype_bytes, self.settings.text_model_lora_config
        width, heads = text.hidden_size, text.num_attention_heads
        head_width = getattr(text, "head_dim", None) or width // heads
        queries, keys = heads * head_width, (getattr(text, "num_key_value_heads", None) or heads) * head_width
        inner = getattr(text, "moe_intermediate_size", None) or getattr(text, "intermediate_size", None) or 4 * width
        inner = max(inner) if isinstance(inner, list) else inner  # Gemma 3n gives one for each layer
        inner *= getattr(text, "num_experts_per_tok", None) or 1
        # Two fp32 norm inputs; attention's query, output, and keys and values with the prefix; three MLP tensors.
        per_token = 8 * width + size * (2 * queries + 2 * keys * (1 + _PROMPT_TOKENS / self.row_tokens) + 3 * inner)
        if lora.unfreeze_layers:
            per_token += size * (4 * width + queries + inner)
        elif lora.r:
            per_token += size * (2 * width + (inner if "down_proj" in lora.target_modules else 0))
        if layout.checkpointing:
            return tokens * (text.num_hidden_layers * size * width + 2 * per_token)
        return tokens * (text.num_hidden_layers + 1) * per_token

    def _encoder_activations(self, layout: Layout, frames: float) -> float:
        audio, size = self.model.config.audio_config, layout.dtype_bytes
        inner = audio.encoder_ffn_dim if audio.model_type == WHISPER else audio.intermediate_size
        per_layer = size * (8 * audio.hidden_size + 2 * inner)
        projector = 3 * 4 * (audio.hidden_size + self.model.config.hidden_size / self.model.config.stack_factor)
        if not self.settings.audio_model_lora_config.trains:
            return frames * projector  # the layers' own tensors are gone before the LLM's appear
        kept = size * audio.hidden_size if layout.checkpointing else per_layer
        return frames * (projector + audio.num_hidden_layers * kept + per_layer)

    def _bytes_saved(self, layout: Layout) -> float:
        """By holding the LLM's linear layers packed, with a scale for each group."""
        if not (packing := layout.quantization) or not is_packed(packing):
            return 0
        return sum(self.linear_sizes) * (layout.dtype_bytes * (1 - 1 / packing["group_size"]) - packing["bits"] / 8)

    def parts(self, layout: Layout) -> dict[str, float]:
        """Bytes per device, by part."""
        size, shards, rows = layout.dtype_bytes, layout.shard_size, self.pass_rows(layout)
        packed = all_packed(self.model.config.text_config, self.teacher and self.teacher.config)
        tokens = rows * self.row_tokens + _PROMPT_TOKENS * (1 if packed else rows)
        saved = self._bytes_saved(layout)
        weights = (self.frozen * size - saved + self.trained * 4) / shards + self.unsharded * size
        if layout.quantization:
            # One weight at a time is unpacked, or rounded through several float32 copies.
            weights += max(self.linear_sizes) * (size if saved else 16)
        if shards > 1:
            # The root's weights stay gathered. A layer is gathered while the next arrives, each through a buffer.
            layer = size * self.largest_layer - (0 if self.teacher else saved / self.text.num_hidden_layers)
            weights += size * (self.trained + self.frozen - self.in_layers) + 3 * layer
        activations = self._llm_activations(layout, tokens)
        activations += self._encoder_activations(layout, rows * self.shape.seconds * FRAMES_PER_SECOND)
        vocabulary = self.text.vocab_size
        logits = min(rows * self.shape.reply_tokens * vocabulary, CHUNK_ELEMENTS[layout.device])
        return {
            "weights": weights,
            "optimizer": 4 * self.trained * (1 + _OPTIMIZER_STATES.get(self.settings.optimizer, 2)) / shards,
            "activations": activations * _FRAGMENTATION[layout.device],
            "logits": 4 * logits * (6 if self.settings.distils else 3)
            + (0 if packed else 2 * size * tokens * vocabulary),
            "runtime": _RUNTIME_BYTES[layout.device],
        }

    def total(self, layout: Layout) -> float:
        return sum(self.parts(layout).values())

    def checkpoint_bytes(self) -> tuple[int, int]:
        """The saved model, and a checkpoint with its optimizer state."""
        saved = sum(tensor.numel() * tensor.element_size() for tensor in self.model.state_dict().values())
        return saved, saved + 4 * self.trained * _OPTIMIZER_STATES.get(self.settings.optimizer, 2)

    def _changes(self, layout: Layout) -> Iterator[Layout]:
        """Changes from the least to the most intrusive: first those that leave the result as it is."""
        sharded = replace(layout, shard_size=layout.processes)
        bases = [layout, sharded, halved := replace(sharded, dtype_bytes=2)]
        if self.linear_sizes and not (layout.quantization or self.settings.text_model_lora_config.unfreeze_layers):
            nf4 = QuantizationSettings(NF4)
            nf4.check()
            bases.append(replace(halved, quantization=nf4.stored()))
        while (processes := 2 * bases[-1].processes) <= _MAX_PROCESSES:
            bases.append(replace(halved, processes=processes, shard_size=processes))
        one_row, now = self.row_tokens + _PROMPT_TOKENS, self.pass_rows(layout) * self.row_tokens + _PROMPT_TOKENS
        limits = [layout.max_batch_tokens, *(2**power for power in range(20, 5, -1) if one_row <= 2**power < now)]
        for base, checkpointing, limit in itertools.product(bases, (layout.checkpointing, True), limits):
            yield replace(base, checkpointing=checkpointing, max_batch_tokens=limit)

    def advice(self, layout: Layout, budget: float) -> str:
        for changed in self._changes(layout):
            if changed != layout and (total := self.total(changed)) <= budget:
                old, new = vars(layout), vars(changed)
                flags = " ".join(flag.format(new[key]) for key, flag in _FLAGS.items() if new[key] != old[key])
                return f"The smallest change that should fit ({total / 1e9:.1f} GB): {flags}"
        return "No setting makes it fit: choose a smaller text_model, shorter clips, or a device with more memory."


def current_layout(plan: MemoryPlan, device: str, processes: int, machine_processes: int) -> Layout:
    settings = plan.settings
    shard_size = settings.fsdp_shard_size or (machine_processes if machine_processes > 1 else processes)
    return Layout(
        device="cpu" if device in ("cpu", "mps") else "cuda",
        dtype_bytes=getattr(torch, settings.data_type).itemsize,
        processes=processes,
        shard_size=shard_size if settings.backend in ("fsdp", "xla") else 1,
        max_batch_tokens=settings.pass_token_limit(device),
        checkpointing=settings.gradient_checkpointing,
        quantization=plan.model.config.text_model_quantization,
    )


def device_bytes(device: str, machine_processes: int) -> float:
    if device == "cuda":
        return torch.cuda.get_device_properties().total_memory
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / machine_processes
