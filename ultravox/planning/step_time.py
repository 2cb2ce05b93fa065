"""Models a step's time from the arithmetic that it does and the bytes that it moves, with nothing cached."""

import time
from dataclasses import dataclass

import torch
from torch import nn

from ultravox.benchmark.timeline import matmul_rate
from ultravox.training.batching.batches import PassSize
from ultravox.training.setup.footprint import Footprint, Layout, Widths
from ultravox.training.setup.model_sizes import count

# Each weight's bytes: AdamW reads and writes it and two states, and its gradient is cast, clipped and read.
_UPDATE_BYTES = 75


@dataclass(frozen=True)
class Rates:
    """A second's operations in products, bytes in other kernels, and bytes between devices."""

    name: str
    products: float
    memory: float
    link: float

    @classmethod
    def of(cls, layout: Layout) -> "Rates":
        if layout.device == "cuda":
            return cls("an H100", 650e12 if layout.dtype_bytes == 2 else 50e12, 2.6e12, 350e9)
        values, seconds = torch.ones(1 << 24), []
        for _ in range(4):
            began = time.perf_counter()
            values.mul_(1.0)
            seconds.append(time.perf_counter() - began)
        products = matmul_rate(torch.device("cpu"), torch.bfloat16 if layout.dtype_bytes == 2 else torch.float32)
        memory = 2 * values.nbytes / min(seconds) / layout.processes
        return cls("this CPU", products / layout.processes, memory, memory / 4)


@dataclass(frozen=True)
class StepTime:
    """Seconds. Gathering runs beside the kernels."""

    products: float
    other_kernels: float
    gathering: float

    @property
    def total(self) -> float:
        return max(self.products + self.other_kernels, self.gathering)


def _active_weights(widths: Widths) -> int:
    """Those of the layers that multiply each token."""
    return widths.layers * widths.hidden * (widths.attention + 3 * widths.inner)


def _operations(footprint: Footprint, layout: Layout, size: PassSize) -> float:
    model, widths, vocabulary = footprint.model, footprint.widths, footprint.model.config.vocab_size or 1
    recomputes = layout.checkpointing and not layout.keep_products

    def directions(part: nn.Module, weights: int) -> int:
        return 2 * weights * (2 + recomputes) + 2 * count(part, trained=True)

    heads = 2 * widths.hidden * (2 + footprint.head_trains) + 2 * footprint.teacher_widths.hidden * bool(
        size.teacher_tokens
    )
    encoder = count(model.audio_tower)
    return (
        size.tokens * directions(model.language_model.get_decoder(), _active_weights(widths))
        + size.teacher_tokens * 2 * _active_weights(footprint.teacher_widths)
        + (size.predicted if footprint.is_packed else size.tokens) * vocabulary * heads
        + size.audio_tokens * 6 * count(model.multi_modal_projector)
        + size.frames
        * (directions(model.audio_tower, encoder) if count(model.audio_tower, trained=True) else 2 * encoder)
    )


def _values_moved(widths: Widths, compiled: bool) -> tuple[float, float]:
    """By all layers for a token, forward and backward. The factors count the reads and writes of a Llama layer."""
    if compiled:
        each = 4 * widths.normalised + 3 * widths.attention + 3 * widths.inner
        return widths.layers * each, widths.layers * (each + widths.normalised + 4 * widths.inner)
    each = 21 * widths.normalised + 7 * widths.attention + 5 * widths.inner
    return widths.layers * each, widths.layers * (2.3 * each - 2.5 * widths.inner)


def _other_seconds(footprint: Footprint, layout: Layout, size: PassSize, rates: Rates) -> float:
    config, widths, each = footprint.model.config, footprint.widths, layout.dtype_bytes
    audio, (forward, backward) = config.audio_config, _values_moved(widths, layout.compiled)
    recomputes = layout.checkpointing and not (layout.keep_products and layout.compiled)
    inner = config.encoder.inner_width
    values = size.tokens * (forward * (1 + recomputes) + backward)
    values += size.teacher_tokens * _values_moved(footprint.teacher_widths, layout.compiled)[0]
    values += size.frames * audio.num_hidden_layers * ((16 if layout.compiled else 32) * audio.hidden_size + 2 * inner)
    values += 4 * size.keys * widths.keys * widths.layers * (2 + bool(size.teacher_tokens))  # each row's own copy
    values += size.predicted * (config.vocab_size or 1) * (8 if layout.compiled else 40)
    values += sum(footprint.linear_sizes) * (2 + bool(size.teacher_tokens)) * 1.3 * bool(layout.quantization)
    # A token sees its prefix and half of its own row. The backward pass is 2.5 times the forward one.
    seen = (size.keys - size.tokens / 2) / size.rows
    attention = 4 * widths.queries * widths.layers * seen * (3.5 * size.tokens + size.teacher_tokens)
    return each * values / rates.memory + attention / rates.products


def _gathered_bytes(footprint: Footprint, layout: Layout, passes: list[PassSize], device_bytes: float) -> float:
    if layout.shard_size == 1:
        return 0
    sizes, own = footprint.layer_bytes(layout), footprint.widths.layers
    kept = footprint.kept_layers(layout, device_bytes, PassSize.covering(passes), len(passes))
    teaches_apart = footprint.settings.distils and not (footprint.is_packed or footprint.teacher)
    each_pass = sum(sizes[kept:]) + sum(sizes[kept:own]) * (1 + teaches_apart)
    return footprint.root_bytes(layout) + sum(sizes[:kept]) + len(passes) * each_pass


def step_time(
    footprint: Footprint, layout: Layout, steps: list[list[PassSize]], device_bytes: float, rates: Rates
) -> StepTime:
    """The mean over `steps`, each of which is its passes."""
    sizes = [size for passes in steps for size in passes]
    gathered = sum(_gathered_bytes(footprint, layout, passes, device_bytes) for passes in steps) / len(steps)
    # A rank copies its own part into a buffer, and all that is gathered out of it.
    moved = 2 * gathered * (1 + 1 / layout.shard_size) + _UPDATE_BYTES * footprint.trained / layout.shard_size
    return StepTime(
        sum(_operations(footprint, layout, size) for size in sizes) / len(steps) / rates.products,
        sum(_other_seconds(footprint, layout, size, rates) for size in sizes) / len(steps) + moved / rates.memory,
        gathered * (1 - 1 / layout.shard_size) / rates.link,
    )
