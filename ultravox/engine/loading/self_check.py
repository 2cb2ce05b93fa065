"""Checks at start-up, on a few tokens, that our ways of running an LLM give the LLM's own logits."""

import contextlib
import functools
import logging
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from ultravox.data.tokenization import LOSS, TokenSequence
from ultravox.engine.forward.packing import pack, pad
from ultravox.engine.forward.runner import ModelRunner
from ultravox.engine.loading.sharding import release_gathered
from ultravox.model.input_errors import InputError, first_line
from ultravox.model.weights.rounded_layers import left_unrounded

log = logging.getLogger(__name__)

# Two rows share a prefix. The second is the longer, so that a leak into it moves the median.
_PREFIX, _ROWS = 3, (4, 6)
_WINDOW = 3
_WINDOW_KEYS = ("sliding_window", "attention_chunk_size")
TOLERANCE = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}
# A larger gap is still excused if rounding alone moves this LLM's logits by a third of it.
ROUNDING_MARGIN = 3


def _probe(vocabulary: int) -> list[TokenSequence]:
    """Ids away from both ends of the table, where the control tokens are."""
    draws = np.random.default_rng(0)
    prefix, *rows = (draws.integers(vocabulary // 16, vocabulary // 4 + 1, n) for n in (_PREFIX, *_ROWS))
    return [
        TokenSequence(np.concatenate([prefix, row, [0]]), np.array([0] * (_PREFIX + 1) + [LOSS] * len(row), np.int8))
        for row in rows
    ]


@contextlib.contextmanager
def _short_windows(config: Any) -> Iterator[None]:
    """Real windows are far longer than the probe. Both forwards read their size from the config at each call."""
    sizes = {key: size for key in _WINDOW_KEYS if (size := vars(config).get(key))}
    vars(config).update(dict.fromkeys(sizes, _WINDOW))
    try:
        yield
    finally:
        vars(config).update(sizes)


def worst_of_ranks(value: float, device: torch.device) -> float:
    """So that all ranks take the same branch."""
    worst = torch.tensor(math.inf if math.isnan(value) else value, device=device)
    if dist.is_initialized():
        dist.all_reduce(worst, dist.ReduceOp.MAX)
    return worst.item()


class _Comparison:
    """One LLM's logits for the probe, (tokens, vocabulary), by each way of running it."""

    def __init__(self, runner: ModelRunner, llm: Any) -> None:
        self.runner, self.llm, self.device = runner, llm, runner.model.device
        self.sequences = _probe(llm.config.get_text_config().vocab_size)
        self.padded = runner.place(pad(self.sequences))
        with runner.stock_attention(llm), runner.model.precision_for(llm):
            self.own = self._predicted(llm(input_ids=self.padded.ids, use_cache=False).logits)

    def _predicted(self, logits: torch.Tensor) -> torch.Tensor:
        return logits.flatten(0, 1)[self.padded.predict_at].float()

    @functools.cached_property
    def plain(self) -> torch.Tensor:
        return self._plain()

    def _plain(self, nudge: float = 0.0) -> torch.Tensor:
        embeddings = self.runner.embed(self.llm, self.padded.ids)
        embeddings[0, -1] = embeddings[0, 0] / 2  # in the short row's padding, a vector that is no token, as audio is
        if nudge:
            signs = np.random.default_rng(0).choice([-1.0, 1.0], embeddings.shape)
            embeddings = embeddings * torch.from_numpy(1 + nudge * signs).to(embeddings)
        with self.runner.stock_attention(self.llm):
            return self._predicted(self.runner.run_plain(self.llm, embeddings))

    def packed(self) -> torch.Tensor:
        prefixes = [tuple(sequence.ids[:_PREFIX].tolist()) for sequence in self.sequences]
        return self.runner.head(self.llm)(self.runner.read(self.llm, pack(self.sequences, prefixes))).float()

    def _gap(self, logits: torch.Tensor) -> float:
        """As a share of the logits' spread. The median, as rounding may send one token to another expert."""
        return ((logits - self.own).std(-1) / self.own.std(-1).clamp(min=1e-6)).median().item()

    def is_possible(self) -> bool:
        return not worst_of_ranks(float(not self.own.isfinite().all()), self.device)

    def fault_of(self, forward: Callable[[], torch.Tensor]) -> str | None:
        dtype, failure = self.runner.model.dtype, "gives no finite logits"
        try:
            gap = self._gap(forward())
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a family that we do not know may fail in any way
            gap, failure = math.inf, f"fails ({type(error).__name__}: {first_line(error)})"
        if (gap := worst_of_ranks(gap, self.device)) <= TOLERANCE[dtype]:
            return None
        if math.isinf(gap):
            return failure
        # Measured against our own plain forward, whose fault must not count as rounding.
        rounding = self._gap(self.own + self._plain(nudge=torch.finfo(dtype).eps) - self.plain)
        if gap <= ROUNDING_MARGIN * worst_of_ranks(rounding, self.device):
            return None
        return f"gives logits that differ from the LLM's own by {gap:.1%} of their spread"


def _check(runner: ModelRunner, llm: Any, role: str) -> None:
    name, config = f"the '{llm.config.model_type}' {role}", llm.config.get_text_config()
    with _short_windows(config) if runner.packs_tokens else contextlib.nullcontext(), left_unrounded(llm):
        comparison = _Comparison(runner, llm)
        if not comparison.is_possible():
            raise InputError(
                f"Self-check: {name}'s own logits are not finite in {runner.model.dtype}, so every result would be "
                "wrong. Use data_type bfloat16 or float32, or check its weights."
            )
        if fault := comparison.fault_of(lambda: comparison.plain):
            raise InputError(
                f"Self-check: given embeddings in place of token ids, as audio needs, {name} {fault}. "
                "Every result would be wrong, so this stops here. Use another LLM."
            )
        if runner.packs_tokens and (fault := comparison.fault_of(comparison.packed)):
            log.warning(
                "Self-check: the packed forward of %s %s. The plain forward is used, and is slower.", name, fault
            )
            runner.stop_packing_tokens()


@torch.no_grad()
def check_forwards(runner: ModelRunner) -> None:
    """Stops if the plain forward is wrong, and leaves the packed one if that is. Every rank must call this."""

    def work() -> None:
        for llm, role in zip(runner.llms, ("LLM", "teacher"), strict=False):
            _check(runner, llm, role)

    runner.gathered(work)
    release_gathered(runner)
