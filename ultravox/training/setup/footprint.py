"""A pass's peak memory on one device, from the model's shapes. `plan` prints it, and FSDP spends what it leaves.

Each term counts the tensors that are alive at the peak. tests/gpu/test_rehearsals.py holds their sum to a rehearsal's.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ultravox.engine.forward.llm_families import all_packed, head_width, is_dense
from ultravox.engine.forward.runner import ModelRunner, is_fixed, trains
from ultravox.model.input_errors import InputError
from ultravox.model.listening.needs import side_modules
from ultravox.model.network.composite import UltravoxModel
from ultravox.model.network.encoders import WHISPER
from ultravox.model.weights.layer_lists import quantized_linears, repeated_layers
from ultravox.model.weights.quantized_layers import is_packed
from ultravox.runtime.ranks import Ranks
from ultravox.training.batching.batches import PassSize
from ultravox.training.objectives.losses import chunk_tokens
from ultravox.training.setup.assembly import teacher_backbone
from ultravox.training.setup.model_setup import ModelSetup
from ultravox.training.setup.model_sizes import count, empty_model
from ultravox.training.setup.settings import TrainSettings
from ultravox.training.setup.trainable import mark_trainable

# The interpreter with its libraries on CPU; the context, library workspaces and NCCL's buffers on a GPU.
_RUNTIME_BYTES = {"cpu": 0.62e9, "cuda": 1.5e9}
# What the allocator holds between live activations, as a share of them.
_FRAGMENTATION = {"cpu": 0.5, "cuda": 0.1}
# For the small tensors that no term names.
_MARGIN = 1.02
# Layers stay gathered only while the whole estimate is under this share of a GPU.
_SHARE_TO_FILL = 0.8
_OPTIMIZER_STATES = {"sgd": 0, "adafactor": 0, "adagrad": 1, "rmsprop": 1}
OVERHEAD = "overhead"


@dataclass(frozen=True)
class Layout:
    """The settings that trade memory for something else."""

    device: str
    dtype_bytes: int
    processes: int
    shard_size: int
    max_batch_tokens: int | None
    checkpointing: bool
    keep_products: bool
    compiled: bool
    quantization: dict[str, Any] | None

    @classmethod
    def of(cls, settings: TrainSettings, model: UltravoxModel, device: str, processes: int, local: int) -> "Layout":
        """`local` is the processes of one machine."""
        shard_size = settings.fsdp_shard_size or (local if local > 1 else processes)
        return cls(
            device="cpu" if device in ("cpu", "mps") else "cuda",
            dtype_bytes=getattr(torch, settings.data_type).itemsize,
            processes=processes,
            shard_size=shard_size if settings.backend in ("fsdp", "xla") else 1,
            max_batch_tokens=settings.pass_token_limit(device),
            checkpointing=settings.gradient_checkpointing,
            keep_products=settings.keep_products,
            compiled=bool(settings.torch_compile),
            quantization=model.config.text_model_quantization,
        )


@dataclass(frozen=True)
class Widths:
    """An LLM layer's values for one token."""

    hidden: int
    heads: int
    queries: int
    keys: int
    inner: int
    layers: int
    normalises_heads: bool
    norms: int
    suits_flash: bool

    @classmethod
    def of(cls, llm: Any) -> "Widths":
        text = llm.config.get_text_config()
        text = text.per_layer_config[0] if text.is_heterogeneous else text  # Gemma 4's layers differ
        heads, hidden = text.num_attention_heads, text.hidden_size
        inner = getattr(text, "moe_intermediate_size", None) or getattr(text, "intermediate_size", None) or 4 * hidden
        inner = max(inner) if isinstance(inner, list) else inner  # Gemma 3n gives one for each layer
        layers = repeated_layers(llm.get_decoder())
        return cls(
            hidden=hidden,
            heads=heads,
            queries=heads * head_width(text),
            keys=(getattr(text, "num_key_value_heads", None) or heads) * head_width(text),
            inner=inner * (getattr(text, "num_experts_per_tok", None) or 1),
            layers=len(layers),
            normalises_heads=any(name.endswith("q_norm") for name, _ in layers[0].named_modules()),
            norms=sum("norm" in name for name, _ in layers[0].named_children()),
            suits_flash=head_width(text) <= 256 and not getattr(text, "attn_logit_softcapping", None),
        )

    @property
    def attention(self) -> int:
        """Its queries, keys, values and output."""
        return 2 * (self.queries + self.keys)

    @property
    def normalised(self) -> int:
        return self.norms * self.hidden + self.normalises_heads * (self.queries + self.keys)


def _layers_by_use(model: UltravoxModel, teacher: Any) -> list[nn.Module]:
    """The most useful to keep gathered come first: the LLM's last layer is the first that the backward pass needs."""
    decoders = [llm.get_decoder() for llm in (model.language_model, teacher) if llm is not None]
    return [layer for part in (*decoders, model.audio_tower) for layer in reversed(repeated_layers(part))]


class Footprint:
    """It builds the run's model and teacher on the meta device."""

    def __init__(self, settings: TrainSettings, setup: ModelSetup) -> None:
        model, teaching = empty_model(setup.config), teacher_backbone(settings, setup)
        mark_trainable(model, settings)
        with torch.device("meta"):
            teacher = teaching and teaching.build(model.dtype)
        self.settings, self.model, self.teacher, llm = settings, model, teacher, model.language_model
        self.widths, self.teacher_widths = Widths.of(llm), Widths.of(teacher or llm)
        self.is_packed = all_packed(model.config.text_config, teacher and teacher.config)
        self.keeps_openings = self.is_packed and teacher is None and is_fixed(model)
        self.head_trains = trains(llm.get_output_embeddings())
        teachers = [teacher] if teacher else []
        self.trained, self.all = count(model, trained=True), count(model, *teachers)
        self.all += count(model.multi_modal_projector) if settings.loss_config.teacher_hears_audio else 0
        self.layers = _layers_by_use(model, teacher)
        self._layer_counts = list(map(count, self.layers))
        self._trained_in_layer = max(count(layer, trained=True) for layer in self.layers)
        self.trained_in_root = self.trained - count(*self.layers, trained=True)
        try:
            linears = list(quantized_linears(llm).values())
        except InputError:
            linears = []  # this LLM cannot be quantized
        self.linear_sizes = [layer.in_features * layer.out_features for layer in linears]
        self._unsharded = count(*side_modules(model))
        adapted: list[Any] = [one for one in self.layers[0].modules() if hasattr(one, "lora_A")]
        self._adapter_inputs = sum(one.in_features for one in adapted)

    def _saved_by_packing(self, layout: Layout) -> float:
        """By holding the LLM's linear layers packed, with a scale for each group."""
        if not (packing := layout.quantization) or not is_packed(packing):
            return 0
        return sum(self.linear_sizes) * (layout.dtype_bytes * (1 - 1 / packing["group_size"]) - packing["bits"] / 8)

    def layer_bytes(self, layout: Layout) -> list[float]:
        """Of each of `layers`, gathered."""
        saved, own = self._saved_by_packing(layout) / self.widths.layers, self.widths.layers
        return [layout.dtype_bytes * size - saved * (place < own) for place, size in enumerate(self._layer_counts)]

    def root_bytes(self, layout: Layout) -> float:
        """Of what lies outside the layers, gathered."""
        outside = self.all - sum(self._layer_counts) - self.trained_in_root
        return layout.dtype_bytes * outside + 4 * self.trained_in_root

    def _weights(self, layout: Layout) -> float:
        size = layout.dtype_bytes
        held = (self.all - self.trained) * size + 4 * self.trained - self._saved_by_packing(layout)
        return held / layout.shard_size + self._unsharded * size

    def _optimizer(self, layout: Layout) -> float:
        """With the gradients, of which DDP has a second copy."""
        copies = 1 + _OPTIMIZER_STATES.get(self.settings.optimizer, 2) + (layout.shard_size == 1 < layout.processes)
        return 4 * self.trained * copies / layout.shard_size

    def _kept_by_layer(self, layout: Layout, size: PassSize, checkpointing: bool, compiled: bool) -> float:
        """For one of the LLM's layers, from its forward to its backward pass."""
        widths, each, lora = self.widths, layout.dtype_bytes, self.settings.text_model_lora_config
        if checkpointing and not layout.keep_products:
            return size.tokens * each * widths.hidden
        if compiled:
            kept: float = each * (widths.attention + widths.normalised + 2 * widths.inner)
        elif checkpointing:
            kept = each * (widths.attention + 3 * widths.hidden + 2 * widths.inner + self._adapter_inputs)
        else:
            kept = each * (widths.attention + 3 * widths.inner + self._adapter_inputs) + 4 * widths.normalised
        if lora.unfreeze_layers and not checkpointing:
            kept += each * (2 * widths.normalised + widths.inner)
            kept += (
                each * self._trained_in_layer / max(size.tokens, 1) * (layout.shard_size == 1 and each < 4)
            )  # their casts
        # Without the flash kernel, each row has its own copy of a prefix, and a GPU keeps the scores too.
        if layout.device == "cuda" and each == 2 and (widths.suits_flash or not self.is_packed):
            return size.tokens * kept
        scores = 8 * widths.heads * size.tokens * size.keys / max(size.rows, 1) if layout.device == "cuda" else 0
        return size.tokens * kept + each * 2 * widths.keys * size.keys + scores

    def _in_a_layer(self, layout: Layout, widths: Widths, tokens: int, keys: int, backward: bool) -> float:
        """What comes and goes as one layer runs."""
        each = layout.dtype_bytes
        unpacked = (
            max(self.linear_sizes) * (each if is_packed(layout.quantization) else 16) if layout.quantization else 0
        )
        attention = each * (
            tokens * (widths.attention + 2 * widths.hidden) + keys * widths.keys * (6 if backward else 2)
        )
        return unpacked + max(attention, each * tokens * ((4 if backward else 3) * widths.inner + 4 * widths.hidden))

    def _encoder(self, layout: Layout, size: PassSize) -> tuple[float, float]:
        """What it and the projector keep for the backward pass, and what comes and goes."""
        config, each = self.model.config, layout.dtype_bytes
        audio, width = config.audio_config, config.audio_config.hidden_size
        inner = config.encoder.inner_width
        kept = size.audio_tokens * ((10 + each) * width * config.stack_factor + 12 * config.hidden_size)
        kept += each * count(self.model.multi_modal_projector)
        if self.settings.audio_model_lora_config.trains and size.tokens:
            by_layer = each * (8 * width + 2 * inner)
            kept += size.frames * (
                by_layer + audio.num_hidden_layers * (each * width if layout.checkpointing else by_layer)
            )
        return kept, size.frames * each * (8 * width + 2 * inner)

    def _loss(self, layout: Layout, size: PassSize) -> float:
        vocabulary, each = self.model.config.vocab_size or 1, layout.dtype_bytes
        logits = vocabulary * min(size.predicted, chunk_tokens(layout.device, layout.compiled, vocabulary))
        # Compiled, it keeps no float32 copies, but a GPU's first chunk is checked against the eager loss.
        copies = 3 * each + (16 if self.settings.distils else 13)
        whole = 0 if self.is_packed else 2 * each * size.tokens * vocabulary
        return logits * copies + whole + 4 * each * size.predicted * self.widths.hidden

    def _activations(self, layout: Layout, size: PassSize) -> float:
        widths, (heard, encoding) = self.widths, self._encoder(layout, size)
        checkpointing = layout.checkpointing and not (layout.keep_products and layout.compiled)
        kept = heard + widths.layers * self._kept_by_layer(layout, size, checkpointing, layout.compiled)
        kept += size.tokens * widths.hidden * (4 + 2 * layout.dtype_bytes)
        again = self._kept_by_layer(layout, size, False, layout.compiled) if checkpointing else 0
        backward = again + self._in_a_layer(layout, widths, size.tokens, size.keys, True)
        teaching = self._in_a_layer(layout, self.teacher_widths, size.teacher_tokens, size.keys, False)
        opening = 2 * layout.dtype_bytes * size.opening * widths.keys * widths.layers
        return opening + max(encoding, teaching, kept + max(backward, self._loss(layout, size)))

    def without_kept_layers(self, layout: Layout, size: PassSize) -> dict[str, float]:
        activations, gathered = self._activations(layout, size), 0.0
        if layout.shard_size > 1:
            # A layer is gathered while the next arrives, each through a buffer. Its whole gradient is reduced in fp32.
            gathered = self.root_bytes(layout) + 3 * max(self.layer_bytes(layout))
            gathered += (4 + layout.dtype_bytes) * self._trained_in_layer + 8 * self.trained_in_root
            activations = max(activations, self.root_bytes(layout))  # which arrives through a buffer too
        optimizer = self._optimizer(layout) if size.tokens else 0  # the cache is filled before there is one
        parts = {"weights": self._weights(layout), "gathered": gathered, "optimizer": optimizer}
        parts = {name: _MARGIN * size for name, size in (parts | {"activations": activations}).items()}
        return parts | {OVERHEAD: _RUNTIME_BYTES[layout.device] + _FRAGMENTATION[layout.device] * activations}

    def kept_layers(self, layout: Layout, device_bytes: float, size: PassSize, passes: int) -> int:
        """How many may stay gathered through a step. None do where the estimate is rougher than for a dense LLM."""
        config = self.model.config
        is_known = self.is_packed and is_dense(config.text_config) and config.audio_config.model_type == WHISPER
        if layout.shard_size == 1 or layout.device != "cuda" or layout.dtype_bytes != 2 or not is_known:
            return 0
        spare = _SHARE_TO_FILL * device_bytes - sum(self.without_kept_layers(layout, size).values())
        useful = self.layer_bytes(layout)[: None if passes > 1 else self.widths.layers]
        return sum(total <= spare for total in itertools.accumulate(useful))

    def parts(self, layout: Layout, device_bytes: float, size: PassSize, passes: int) -> dict[str, float]:
        """Bytes by part. All but OVERHEAD are tensors."""
        parts = self.without_kept_layers(layout, size)
        parts["gathered"] += sum(self.layer_bytes(layout)[: self.kept_layers(layout, device_bytes, size, passes)])
        return parts

    def least_bytes(self, layout: Layout) -> float:
        """Whatever the batch."""
        return self._weights(layout) + self._optimizer(layout)

    def checkpoint_bytes(self) -> tuple[int, int]:
        """The saved model, and a checkpoint with its optimizer state."""
        saved = sum(tensor.numel() * tensor.element_size() for tensor in self.model.state_dict().values())
        return saved, saved + 4 * self.trained * _OPTIMIZER_STATES.get(self.settings.optimizer, 2)


def choose_kept_layers(
    settings: TrainSettings, setup: ModelSetup, root: ModelRunner, ranks: Ranks
) -> Callable[[PassSize, int], list[nn.Module]] | None:
    """For a step's runner. Each step chooses anew from its own size, and all ranks choose alike."""
    if not (root.is_sharded and root.packs_tokens and ranks.device.type == "cuda"):
        return None
    footprint, layers = Footprint(settings, setup), _layers_by_use(root.model, root.teacher)
    layout = Layout.of(settings, root.model, "cuda", ranks.size, ranks.local_size)
    # Other processes may hold some of the GPU.
    room = min(ranks.gather(torch.cuda.mem_get_info(ranks.device)[0] + torch.cuda.memory_reserved(ranks.device)))
    return lambda size, passes: layers[: footprint.kept_layers(layout, room, size, passes)]
