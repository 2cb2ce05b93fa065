"""A run's plan for one kind of device: whether it fits, what would make it fit, and which batch keeps it busy."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace

from ultravox.model.weights.quantized_layers import NF4
from ultravox.planning.step_time import Rates, StepTime, step_time
from ultravox.planning.workload import Steps, Workload
from ultravox.training.setup.feature_settings import QuantizationSettings
from ultravox.training.setup.footprint import Layout

_MAX_PROCESSES, _MAX_BATCH = 1024, 256
# With fewer tokens in a pass, products are bound by reading their weights, and a GPU by launching its kernels.
_BUSY_TOKENS = {"cpu": 256, "cuda": 1024}
# Gathering hides behind the products while it takes less than this share of their time.
_HIDDEN_GATHERING = 0.7
# What asks for a change in each field of a layout.
_FLAGS = {
    "dtype_bytes": "--data_type bfloat16",
    "quantization": "--quantization_config.mode nf4",
    "shard_size": "--use_fsdp --fsdp_shard_size {}",
    "processes": "--num_processes {}",
    "checkpointing": "--gradient_checkpointing",
    "keep_products": "--keep_products {}",
    "max_batch_tokens": "--max_batch_tokens {}",
}


class Plan:
    def __init__(self, workload: Workload, layout: Layout, device_bytes: float) -> None:
        self.workload, self.layout, self.device_bytes = workload, layout, device_bytes
        self.footprint, self.settings = workload.footprint, workload.settings
        self._steps: dict[tuple[int | None, ...], Steps] = {}

    @functools.cached_property
    def rates(self) -> Rates:
        return Rates.of(self.layout)

    def steps(self, layout: Layout, batch: int = 0) -> Steps:
        key = (layout.processes, layout.max_batch_tokens, batch := batch or self.settings.batch_size)
        if key not in self._steps:
            self._steps[key] = self.workload.steps(layout, batch)
        return self._steps[key]

    def memory(self, layout: Layout, batch: int = 0) -> dict[str, float]:
        steps = self.steps(layout, batch)
        # A smaller step keeps more layers gathered, and so may take more.
        sizes = [(steps.largest, steps.passes), *((passes[0], len(passes)) for passes in steps.usual)]
        estimates = [self.footprint.parts(layout, self.device_bytes, *size) for size in sizes]
        if caching := self.workload.caching(layout):
            estimates.append(self.footprint.without_kept_layers(layout, caching))
        return max(estimates, key=lambda parts: sum(parts.values()))

    def total(self, layout: Layout, batch: int = 0) -> float:
        return sum(self.memory(layout, batch).values())

    def time(self, batch: int = 0) -> StepTime:
        return step_time(
            self.footprint, self.layout, self.steps(self.layout, batch).usual, self.device_bytes, self.rates
        )

    def batch_advice(self) -> str:
        """For a run that fits."""
        advised = 1
        for batch in (2**power for power in range(_MAX_BATCH.bit_length())):
            if self.total(self.layout, batch) > self.device_bytes:
                return f"Advised batch_size: {advised}, the largest power of two that fits."
            advised, usual, time = batch, self.steps(self.layout, batch).usual, self.time(batch)
            tokens = (
                sum(size.tokens for passes in usual for size in passes) / len(usual) / self.settings.grad_accum_steps
            )
            if tokens >= _BUSY_TOKENS[self.layout.device] and time.gathering <= _HIDDEN_GATHERING * time.products:
                return f"Advised batch_size: {advised}, the smallest power of two that keeps the device busy."
        return f"Advised batch_size: {advised} or more."

    def _changes(self) -> Iterator[Layout]:
        """Changes from the least to the most intrusive: first those that leave the result as it is."""
        layout, trains_in_full = self.layout, self.settings.text_model_lora_config.unfreeze_layers
        sharded = replace(layout, shard_size=layout.processes)
        bases = [layout, sharded, halved := replace(sharded, dtype_bytes=2)]
        if self.footprint.linear_sizes and not (layout.quantization or trains_in_full):
            nf4 = QuantizationSettings(NF4)
            nf4.check()
            bases.append(replace(halved, quantization=nf4.stored(), compiled=False))
        while (processes := 2 * bases[-1].processes) <= _MAX_PROCESSES:
            bases.append(replace(halved, processes=processes, shard_size=processes))
        largest = self.steps(layout).largest
        shorter = [2**power for power in range(20, 5, -1) if largest.keys / largest.rows <= 2**power < largest.tokens]
        ways = [
            (layout.checkpointing, layout.keep_products),
            (True, layout.keep_products or not layout.checkpointing),
            (True, False),
        ]
        for base, (checkpointing, keeps), limit in itertools.product(bases, ways, [layout.max_batch_tokens, *shorter]):
            yield replace(base, checkpointing=checkpointing, keep_products=keeps, max_batch_tokens=limit)

    def memory_advice(self, budget: float) -> str:
        for changed in self._changes():
            if (
                changed != self.layout
                and self.footprint.least_bytes(changed) <= budget
                and (total := self.total(changed)) <= budget
            ):
                old, new = vars(self.layout), vars(changed)
                flags = " ".join(flag.format(new[key]) for key, flag in _FLAGS.items() if new[key] != old[key])
                return f"The smallest change that should fit ({total / 1e9:.1f} GB): {flags}"
        return "No setting makes it fit: choose a smaller text_model, shorter clips, or a device with more memory."
