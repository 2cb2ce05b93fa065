"""A scenario that needs only torch and transformers. It runs the trainer's own step, loader and cache files."""

import contextlib
import dataclasses
import functools
import itertools
import tempfile
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ultravox.benchmark.baseline import BaselineRoot, time_baseline
from ultravox.benchmark.dispatch_counts import counted_step
from ultravox.benchmark.synthetic_inputs import SPOKEN_TOKENS, RandomRows, SyntheticSettings, random_model
from ultravox.benchmark.timeline import Timeline, figures, operations_per_row
from ultravox.cli.typed_values import convert
from ultravox.cli.value_checks import one_of
from ultravox.data.settings import DISTILLATION, loss_name
from ultravox.engine.forward.audio_packing import AudioChunk
from ultravox.engine.generate.responder import answering, drain, scheduler_for
from ultravox.engine.generate.rows import Row
from ultravox.model.chat.chat_text import AUDIO_ID
from ultravox.model.input_errors import InputError
from ultravox.model.request import Options, PreparedRequest
from ultravox.runtime.hardware import choose_device, choose_dtype, tune_allocator
from ultravox.runtime.prefetch import prefetch
from ultravox.runtime.ranks import Ranks
from ultravox.training.batching.batches import Collator
from ultravox.training.cache.policy import group_sizes
from ultravox.training.cache.store import FrozenCache
from ultravox.training.objectives.alignment import Aligner
from ultravox.training.objectives.root import TrainingRoot
from ultravox.training.objectives.warm_step import WarmStep
from ultravox.training.step import StepRunner


def _batch(rows: RandomRows, collate: Callable[..., Any], cache: FrozenCache | None, indices: list[int]) -> Any:
    examples = [rows.example(index, with_audio=cache is None) for index in indices]
    for place, index in enumerate(indices if cache else []):
        frames, taught = ((cache and cache.read(f"{index:04}-{name}")) or {} for name in ("frames", "states"))
        changes: dict[str, Any] = {"chunks": [AudioChunk(frames=frames["0"])], "teacher_states": taught.get("states")}
        examples[place] = dataclasses.replace(examples[place], **changes)
    return collate(examples, [])


def _texts(rows: RandomRows, collator: Collator, indices: range) -> Any:
    examples = [rows.example(index, with_audio=False) for index in indices]
    return collator.lay_out_teacher(examples), [len(example.student.targets) for example in examples]


def _clips(rows: RandomRows, collator: Collator, indices: range) -> Any:
    chunks = [rows.example(index).chunks[0] for index in indices]
    return collator.packer.for_encoder(chunks), list(map(collator.packer.frames_in, chunks))


@torch.no_grad()
def _fill(cache: FrozenCache, root: TrainingRoot, rows: RandomRows, collator: Collator, settings: Any) -> None:
    clips_per_group, texts_per_group = group_sizes(root.model.device.type, with_hints=False)
    jobs: list[Any] = [(_clips, clips_per_group, root.encode, "frames", "0")]
    jobs += [(_texts, texts_per_group, root.teach, "states", "states")] if rows.distil else []
    with cache.writing_behind() as write:
        for prepare, size, compute, kind, name in jobs:
            groups = [range(start, min(start + size, settings.rows)) for start in range(0, settings.rows, size)]
            load = functools.partial(prepare, rows, collator)
            with contextlib.closing(prefetch(load, groups, settings.num_workers, root.model.device)) as prepared:
                for group, (inputs, counts) in zip(groups, prepared, strict=True):
                    for index, part in zip(group, compute(inputs)[: sum(counts)].cpu().split(counts), strict=True):
                        write(f"{index:04}-{kind}", {name: part})


@contextlib.contextmanager
def _batches(
    root: TrainingRoot, rows: RandomRows, collator: Collator, steps: list[list[int]], settings: SyntheticSettings
) -> Iterator[Iterator[Any]]:
    with tempfile.TemporaryDirectory() as folder:
        cache = FrozenCache(Path(folder), "encoder", "teacher") if settings.cache else None
        if cache is not None:
            _fill(cache, root, rows, collator, settings)
        load = functools.partial(_batch, rows, collator.warm_batch if rows.aligned else collator, cache)
        with contextlib.closing(prefetch(load, steps, settings.num_workers, root.model.device)) as batches:
            yield batches


def _time_training(root: TrainingRoot, rows: RandomRows, steps: Any, settings: Any, ranks: Ranks) -> Timeline:
    weights = [weight for weight in root.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, settings.lr, weight_decay=0.0, fused=True)
    collator, timeline = Collator(root.packs_tokens, root.packer, max_tokens=settings.max_batch_tokens), Timeline()
    runner = StepRunner(ranks)
    with _batches(root, rows, collator, steps, settings) as batches:
        for batch in batches:
            timeline.add(batch.share.rows, batch.share.audio_seconds, runner.step(root, optimizer, batch).loss)
    return timeline


def _time_warm_start(root: TrainingRoot, rows: RandomRows, steps: Any, settings: Any, ranks: Ranks) -> Timeline:
    table = root.model.get_input_embeddings()
    vocabulary: Any = types.SimpleNamespace(ids=list(range(min(len(table.weight), SPOKEN_TOKENS))))
    root.aligner = Aligner(lambda ids: table(ids.to(ranks.device)), len(table.weight), vocabulary)
    step, timeline = WarmStep(root, ranks), Timeline()
    with _batches(root, rows, Collator(root.packs_tokens, root.packer), steps, settings) as batches:
        for indices, batch in zip(steps, batches, strict=True):
            timeline.add(len(indices), batch.audio_seconds, step(batch, settings.lr).loss)
    return timeline


def _time_generation(root: TrainingRoot, rows: RandomRows, steps: Any, settings: Any, _ranks: Ranks) -> Timeline:
    """Every reply runs to eval_max_tokens, as a random model next to never ends one."""
    rows = dataclasses.replace(rows, packer=dataclasses.replace(rows.packer, leaves_mels=False))
    batches, timeline = [rows.prompts(indices) for indices in steps], Timeline()
    examples, marks = [list(map(rows.example, indices)) for indices in steps], itertools.count(AUDIO_ID, -1)
    scheduler = None if isinstance(root, BaselineRoot) else scheduler_for(root, len(examples[0]))
    for inputs, own in zip(batches, examples, strict=True):
        if scheduler is None:
            placed = {name: root.place(tensor) for name, tensor in inputs.items()}
            root.model.generate(**placed, max_new_tokens=settings.eval_max_tokens).tolist()
        else:
            with answering(root):
                audio = root.packer.lay_out([example.chunks[0] for example in own])
                heard, prompts = root.hear(root.stacked_frames(audio), audio).split(audio.counts), []
                for example, vectors, mark in zip(own, heard, marks, strict=False):
                    ids = [
                        mark if one == AUDIO_ID else one
                        for one in example.student.ids[: example.student.targets[0]].tolist()
                    ]
                    prompts.append(PreparedRequest(ids, vectors, Options(max_new_tokens=settings.eval_max_tokens)))
                drain(scheduler, list(map(Row, prompts)))
        timeline.add(len(inputs["input_ids"]), int(inputs["audio_lens"].sum()) / 100, None)
    return timeline


_JOBS = {"train": _time_training, "warm_start": _time_warm_start, "generate": _time_generation}


def run_synthetic(keys: dict[str, Any], fast: bool) -> dict[str, Any]:
    settings = convert(keys, SyntheticSettings)
    job, ranks = one_of("job", settings.job, _JOBS), Ranks(torch.device(choose_device(settings.device)))
    if job == "warm_start" and not fast:
        raise InputError("bench has no baseline for the warm start. Use path: fast.")
    dtype = choose_dtype(settings.data_type, ranks.device.type)
    tune_allocator()
    torch.backends.cuda.enable_cudnn_sdp(not fast)  # the baseline keeps torch's own choice
    model = random_model(settings, ranks.device, dtype)
    root = TrainingRoot(model) if fast else BaselineRoot(model)
    if settings.torch_compile:
        root.compile_layers()
    distil = job == "train" and loss_name("loss_function", settings.loss_function) == DISTILLATION
    rows = RandomRows(model.config, root.packer, distil, aligned=job == "warm_start")
    rng, starts = np.random.default_rng(0), range(0, settings.rows, settings.batch_size)
    orders = [rng.permutation(settings.rows).tolist() for _ in range(settings.num_epochs)]
    steps = [order[start : start + settings.batch_size] for order in orders for start in starts]
    with counted_step(len(steps)) as counts:
        if job == "train" and not fast:
            timeline = time_baseline(root, (list(map(rows.example, step)) for step in steps), ranks, settings.lr)
        else:
            timeline = _JOBS[job](root, rows, steps, settings, ranks)
    examples = [[rows.example(index, with_audio=False) for index in step] for step in steps[: len(starts)]]
    operations = np.mean([operations_per_row(model, batch, fast and settings.cache) for batch in examples])
    return figures(timeline, len(starts), float(operations) if job == "train" else None, dtype, ranks) | counts
