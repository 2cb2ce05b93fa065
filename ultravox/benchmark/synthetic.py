"""A scenario that needs only torch and transformers: random weights in published shapes, and random clips."""

import contextlib
import dataclasses
import functools
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ultravox.benchmark.baseline import BaselineRoot, time_baseline
from ultravox.benchmark.timeline import Timeline, figures, operations_per_row
from ultravox.cli.typed_values import convert
from ultravox.data.prefetch import prefetch
from ultravox.data.settings import DISTILLATION, loss_name
from ultravox.data.tokenization import AUDIO_ID, END_OF_TURN, LOSS, TokenizedChat, TokenSequence
from ultravox.engine.compiling import compile_layers
from ultravox.model.ultravox_config import UltravoxConfig
from ultravox.model.ultravox_model import UltravoxModel
from ultravox.runtime.hardware import choose_device, choose_dtype, tune_allocator
from ultravox.runtime.ranks import Ranks
from ultravox.training.batching.batches import AudioChunk, Collator, Example, RankBatch
from ultravox.training.cache.store import FrozenCache, group_sizes
from ultravox.training.objectives.root import TrainingRoot
from ultravox.training.step import StepRunner

# The deciles of clip length in a sample of LibriSpeech's training clips, in seconds.
_LIBRISPEECH_DECILES = [2.0, 6.2, 9.9, 12.2, 13.2, 13.9, 14.4, 14.9, 15.3, 15.7, 17.3]
_TOKENS_PER_SECOND = 3.0
# Llama 3.1's template and the default prompt, before and after the clip.
_TOKENS_BEFORE, _TOKENS_AFTER = 41, 5


@dataclass
class SyntheticSettings:
    """`text_config` and `audio_config` are the contents of the backbones' config.json."""

    text_config: dict[str, Any] = field(default_factory=dict)
    audio_config: dict[str, Any] = field(default_factory=dict)
    projector_hidden_size: int = 4096
    loss_function: str = DISTILLATION
    data_type: str = "auto"
    device: str = "auto"
    rows: int = 320
    num_epochs: int = 2
    batch_size: int = 16
    max_batch_tokens: int | None = None
    lr: float = 2e-4
    num_workers: int = 4
    cache: bool = True
    torch_compile: bool = False


def _example(config: UltravoxConfig, distil: bool, index: int, with_features: bool = True) -> Example:
    rng, vocabulary = np.random.default_rng(index), int(config.vocab_size or 1)
    seconds = float(np.interp(rng.uniform(0, 10), range(11), _LIBRISPEECH_DECILES))
    said = rng.integers(vocabulary, size=round(seconds * _TOKENS_PER_SECOND)).tolist()
    prompt = np.arange(_TOKENS_BEFORE + _TOKENS_AFTER) % vocabulary
    ids = np.concatenate([np.insert(prompt, _TOKENS_BEFORE, AUDIO_ID), said, [0]])
    marks = np.zeros(len(ids), np.int8)
    marks[-len(said) - 1 :], marks[-1] = LOSS, END_OF_TURN
    chat, mel_frames = TokenizedChat(TokenSequence(ids, marks), [said], False), round(seconds * 100)
    shape = (config.audio_config.num_mel_bins, mel_frames)
    chunks = [AudioChunk(torch.from_numpy(rng.random(shape, np.float32)))] if with_features else []
    student = chat.with_audio([-(-mel_frames // (2 * config.stack_factor))])
    return Example(student, chunks, seconds, chat.with_transcripts() if distil else None)


def _batch(make: Any, collator: Collator, cache: FrozenCache | None, indices: list[int]) -> RankBatch:
    examples = [make(index, with_features=cache is None) for index in indices]
    if cache is not None:
        for place, index in enumerate(indices):
            frames, taught = cache.read(f"{index:04}-frames") or {}, cache.read(f"{index:04}-states") or {}
            changes = {"chunks": [AudioChunk(frames=frames["0"])], "teacher_states": taught.get("states")}
            examples[place] = dataclasses.replace(examples[place], **changes)
    return collator(examples)


@torch.no_grad()
def _fill(cache: FrozenCache, root: TrainingRoot, make: Any, settings: SyntheticSettings) -> None:
    clips_per_group, texts_per_group = group_sizes(root.model.device)
    with cache.writing_behind() as write:
        for start in range(0, settings.rows, texts_per_group):
            examples = {index: make(index) for index in range(start, min(start + texts_per_group, settings.rows))}
            if examples[start].teacher is not None:
                states = root.teach(Collator(packed=True).lay_out_teacher(list(examples.values()))).cpu()
                counts = [len(example.student.targets) for example in examples.values()]
                for index, part in zip(examples, states.split(counts), strict=True):
                    write(f"{index:04}-states", {"states": part})
            for first in range(start, start + len(examples), clips_per_group):
                group = [index for index in examples if first <= index < first + clips_per_group]
                for index, frames in zip(
                    group, root.encode([examples[i].chunks[0].features for i in group]), strict=True
                ):
                    write(f"{index:04}-frames", {"0": frames.cpu()})


def _time_fast(
    root: TrainingRoot, make: Any, steps: list[list[int]], settings: SyntheticSettings, ranks: Ranks
) -> Timeline:
    """The trainer's own step, loader and cache files, timed from before the cache is filled."""
    weights = [weight for weight in root.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, settings.lr, weight_decay=0.0, fused=True)
    collator = Collator(packed=root.family is not None, max_tokens=settings.max_batch_tokens)
    runner, timeline, began = StepRunner(ranks, collator), Timeline(), time.perf_counter()
    if settings.torch_compile:
        compile_layers(root)
    with tempfile.TemporaryDirectory() as folder:
        cache = FrozenCache(Path(folder), "encoder", "teacher") if settings.cache else None
        if cache is not None:
            _fill(cache, root, make, settings)
        load = functools.partial(_batch, make, collator, cache)
        with contextlib.closing(prefetch(load, steps, settings.num_workers)) as batches:
            for batch in batches:
                loss = runner.step(root, optimizer, batch).loss
                timeline.add(batch.share.rows, batch.share.audio_seconds, time.perf_counter() - began, loss)
    return timeline


def run_synthetic(keys: dict[str, Any], fast: bool) -> dict[str, Any]:
    settings = convert(keys, SyntheticSettings)
    ranks = Ranks(torch.device(choose_device(settings.device)))
    dtype = choose_dtype(settings.data_type, ranks.device.type)
    shapes = {"text_config": settings.text_config, "audio_config": settings.audio_config}
    config = UltravoxConfig(**shapes, hidden_size=settings.projector_hidden_size, projector_ln_mid=True, dtype=dtype)
    tune_allocator()
    torch.manual_seed(0)
    with ranks.device:
        model = UltravoxModel(config)
    model.compute_dtype = dtype
    model.multi_modal_projector.float()
    make = functools.partial(_example, config, loss_name("loss_function", settings.loss_function) == DISTILLATION)
    rng, starts = np.random.default_rng(0), range(0, settings.rows, settings.batch_size)
    orders = [rng.permutation(settings.rows).tolist() for _ in range(settings.num_epochs)]
    steps = [order[start : start + settings.batch_size] for order in orders for start in starts]
    if fast:
        timeline = _time_fast(TrainingRoot(model), make, steps, settings, ranks)
    else:
        timeline = time_baseline(BaselineRoot(model), (list(map(make, step)) for step in steps), ranks, settings.lr)
    operations = operations_per_row(model, list(map(make, steps[0])), cached=fast and settings.cache)
    return figures(timeline, len(starts), operations, dtype, ranks)
