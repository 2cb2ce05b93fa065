"""Turns a scenario's steps into the figures of its row."""

import time
from typing import Any

import torch

from ultravox.engine.forward.packing import shared_prefixes
from ultravox.engine.kernels.compiling import seconds_compiling
from ultravox.model.weights.quantized_layers import PackedLinear
from ultravox.runtime.hardware import peak_memory_mb
from ultravox.runtime.ranks import Ranks
from ultravox.training.batching.batches import Example
from ultravox.training.setup.model_sizes import count


class Timeline:
    """Running totals after each step, with the keys of metrics.jsonl. Its clock starts when it is made."""

    def __init__(self, steps: list[dict[str, Any]] | None = None) -> None:
        self.steps = steps or []
        self._began, self._compiled_before = time.perf_counter(), seconds_compiling()

    def skip_to_now(self) -> None:
        """The time since the last step does not count."""
        self._began = time.perf_counter() - (self.steps[-1]["seconds"] if self.steps else 0)

    def add(self, samples: int, audio_seconds: float, loss: float | None) -> None:
        before = self.steps[-1] if self.steps else {"samples": 0, "audio_seconds": 0}
        totals = {"samples": before["samples"] + samples, "audio_seconds": before["audio_seconds"] + audio_seconds}
        totals["compile_seconds"] = seconds_compiling() - self._compiled_before
        self.steps.append(totals | {"seconds": time.perf_counter() - self._began, "loss": loss})

    def rate(self, key: str, after_step: int = 0, until_step: int | None = None) -> float:
        """Time spent compiling is left out."""
        start = self.steps[after_step - 1] if after_step else {key: 0, "seconds": 0}
        end = self.steps[:until_step][-1]
        compiling = end.get("compile_seconds", 0) - start.get("compile_seconds", 0)
        return (end[key] - start[key]) / (end["seconds"] - start["seconds"] - compiling)


def matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Operations per second in the best of a few large matrix products."""
    side = 8192 if device.type == "cuda" else 1024
    matrix, best = torch.randn(side, side, device=device).to(dtype), float("inf")
    for _ in range(8):
        began = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        best = min(best, time.perf_counter() - began)
    return 2 * side**3 / best


def operations_per_row(model: Any, examples: list[Example], cached: bool) -> float:
    """The matrix arithmetic that the result needs, attention aside. Padding and repeated prompts are not needed."""
    llm, projector = model.language_model, model.multi_modal_projector
    head = llm.get_output_embeddings().weight.numel()
    linears = [part for part in llm.modules() if isinstance(part, PackedLinear)]
    body = sum(part.in_features * part.out_features - count(part) for part in linears)  # as if they were not quantized
    body += count(llm) - count(llm.get_input_embeddings(), llm.get_output_embeddings())
    prefixes = shared_prefixes([example.student.inputs for example in examples])
    saved = sum(map(len, prefixes)) - sum(map(len, set(prefixes)))
    total = (sum(len(example.student.inputs) for example in examples) - saved) * (
        4 * body + 2 * count(llm, trained=True)
    )
    if (read := [len(example.teacher.inputs) for example in examples if example.teacher is not None]) and not cached:
        total += (sum(read) - saved) * 2 * body
    total += sum(len(example.student.targets) for example in examples) * head * (6 if read else 4)
    frames = 50 * sum(example.audio_seconds for example in examples)
    total += frames * 6 * count(projector) / projector.stack_factor
    if not cached:
        total += frames * count(model.audio_tower) * (4 if count(model.audio_tower, trained=True) else 2)
    return total / len(examples)


def figures(
    timeline: Timeline, steps_per_epoch: int, row_operations: float | None, dtype: torch.dtype, ranks: Ranks
) -> dict[str, Any]:
    """The steady rate is that after the first epoch or, in a shorter run, after the first step."""
    device, steps = ranks.device, len(timeline.steps)
    steady_from = steps_per_epoch if steps > steps_per_epoch else min(1, steps - 1)
    reserved = torch.cuda.max_memory_reserved(device) / 2**20 if device.type == "cuda" else 0
    peaks = ranks.gather((peak_memory_mb(device), reserved))
    # The last two steps are slowed by the counting of operators.
    until = steps - 2 if steps - 2 > steady_from else steps
    steady = timeline.rate("samples", steady_from, until)
    peak_rate = sum(ranks.gather(matmul_rate(device, dtype)))
    return {
        "samples_per_second": steady,
        "first_epoch_samples_per_second": timeline.rate("samples", 0, steps_per_epoch),
        "audio_seconds_per_second": timeline.rate("audio_seconds", steady_from, until),
        "peak_memory_mb": max(peak for peak, _ in peaks),
        "peak_reserved_mb": max(held for _, held in peaks) or None,
        "final_loss": timeline.steps[-1]["loss"],
        "matmul_share": row_operations and steady * row_operations / peak_rate,
        "compile_seconds": timeline.steps[-1].get("compile_seconds") or None,
    }
