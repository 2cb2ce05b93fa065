"""Decides what the cache can hold for a run, and names everything that its entries depend on."""

import hashlib
import json
import logging
import math
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from ultravox.data.data_set import DataSet
from ultravox.data.mix import Mix
from ultravox.data.settings import DISTILLATION
from ultravox.engine.forward.listening import encodes_with_hints
from ultravox.engine.forward.packing import shared_prefixes
from ultravox.model.input_errors import InputError
from ultravox.model.weights.backbones import Backbone, backbones_of
from ultravox.model.weights.lora_adapters import is_adapter
from ultravox.model.weights.quantized_layers import is_packed
from ultravox.model.weights.stored_formats import declared_quantization
from ultravox.training.batching.examples import ExampleMaker
from ultravox.training.cache.store import FrozenCache, entries_in
from ultravox.training.objectives.root import TrainingRoot
from ultravox.training.setup.hint_setup import hint_sources

log = logging.getLogger(__name__)

_LAYOUT_VERSION = 3
_SAMPLED_ROWS = 32
# The teacher reads about so many tokens at most in one group, so that long prompts need no more memory than a step.
_GROUP_TOKENS = 8192


@dataclass(frozen=True)
class CacheWish:
    """Where a run may cache and how much, and how often it will read its rows. `steps` are those that are left."""

    folder: Path
    max_gb: float
    mix: Mix
    steps: range
    warm_start_rows: int


@dataclass(frozen=True)
class CachePlan:
    cache: FrozenCache
    set_indices: list[int]
    variants: list[int]  # of each of those sets' clips
    limit_bytes: float
    clip_bytes: float
    teacher_bytes: float
    text_tokens: float  # of a teacher's text, beyond what it shares


def _identity(backbone: Backbone, root: TrainingRoot, loaded: dict[str, Any], *details: Any) -> str:
    """`loaded` is the tensors that model_load_dir lays over this backbone."""
    described = {name: value for name, value in backbone.config.to_dict().items() if not name.startswith("_")}
    # A folder's fingerprint only samples its weights, so the time of their last change counts too.
    files = sorted(Path(backbone.source).glob("*model*")) if backbone.source else []
    parts = [_LAYOUT_VERSION, transformers.__version__, backbone.revision, [file.stat().st_mtime_ns for file in files]]
    parts += [described, root.model.dtype, root.model.device.type, root.is_compiled, *details]
    if declared_quantization(backbone.config):
        parts.append("with its scales")  # older entries may come from FP8 weights that were read without them
    digest = hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode())
    for name in sorted(loaded):
        digest.update(name.encode() + loaded[name][...].flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


def _sizes_of_a_row(data_set: DataSet, maker: ExampleMaker, root: TrainingRoot) -> tuple[float, float, float]:
    """The mean bytes of a row's frames and of its teacher states, and its text's own tokens, from a sample."""
    config, rows = root.model.config, data_set.sample(_SAMPLED_ROWS)
    frames, tokens, texts = 0.0, 0, []
    for row in rows:
        try:
            conversation, chat, teacher = maker.text_of(row)
            frames += sum(config.encoder.heard_frames(clip.stated_seconds() or 0) for clip in conversation.clips)
            tokens += 0 if teacher is None else len(teacher.targets)
            texts += [] if teacher is None else [(chat.sequence.inputs, len(teacher.inputs))]
        except InputError:
            continue  # the step that meets this row reports it
    size = root.model.dtype.itemsize / len(rows)
    frame_bytes = frames * config.encoder.width * size
    width = (root.teacher or root.model.language_model).config.get_text_config().hidden_size
    own = sum(length for _, length in texts) - sum(map(len, shared_prefixes([prompt for prompt, _ in texts])))
    return frame_bytes, tokens * width * size, own / max(len(texts), 1)


def _repeated_sets(mix: Mix, steps: int) -> list[DataSet]:
    sets = []
    for data_set in mix.sets:
        if data_set.source.is_stream:
            log.info("The cache is off for %s: it is a stream.", data_set.entry.name)
        elif mix.passes_over(data_set, steps) <= 1:
            log.info("The cache is off for %s: the run passes over it only once.", data_set.entry.name)
        else:
            sets.append(data_set)
    return sets


def plan_cache(
    wish: CacheWish, maker: ExampleMaker, root: TrainingRoot, loaded: dict[str, Any], other_teacher: Backbone | None
) -> CachePlan | None:
    """None, with the reason in the log, if nothing is worth caching. One rank decides for all, as disks may differ."""
    mix, warm_rows = wish.mix, wish.warm_start_rows
    if wish.max_gb == 0 or root.model.device.type == "xla":
        log.info("The cache is off: %s.", "XLA needs fixed shapes" if wish.max_gb else "cache_max_gb is 0")
        return None
    if not (sets := _repeated_sets(mix, wish.steps.stop + warm_rows // mix.global_batch)):
        return None
    folder = wish.folder / "frozen"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make cache_dir {folder}: {error.strerror}. Choose another.") from error
    limit = wish.max_gb * 1e9
    # The warm start and the steps both begin with a clip's first variant.
    longest = max(wish.steps.stop, warm_rows / mix.global_batch)
    variants = [min(maker.variants.count or 1, math.ceil(mix.passes_over(one, longest))) for one in sets]
    frame_bytes = teacher_bytes = text_tokens = 0.0
    for data_set, count in zip(sets, variants, strict=True):
        frames, states, tokens = _sizes_of_a_row(data_set, maker, root)
        text_tokens = max(text_tokens, tokens)
        frame_bytes += frames * data_set.size * count
        teacher_bytes += states * data_set.size
    # Half of the free space is left alone, since checkpoints may need it.
    held = sum(status.st_size for _, status in entries_in(folder))
    room = limit = min(limit, held + shutil.disk_usage(folder).free / 2)
    audio, text = backbones_of(root.model.config)

    def overlay(backbone: Backbone) -> dict[str, Any]:
        return {name: tensor for name, tensor in loaded.items() if name.startswith(backbone.attribute)}

    teacher = encoder = None
    if any(data_set.loss_function == DISTILLATION for data_set in sets):
        if not root.packs_tokens:
            log.info("The teacher is not cached: this LLM runs on the plain forward.")
        elif root.teacher_projector is not None:
            log.info("The teacher is not cached: it hears the audio.")
        elif teacher_bytes > room:
            log.info(
                "The teacher is not cached: it needs %.3g GB, and cache_max_gb or the disk has less.",
                teacher_bytes / 1e9,
            )
        else:
            text = other_teacher or text
            packing = text.quantization if is_packed(text.quantization) else None
            teacher = _identity(text, root, {n: t for n, t in overlay(text).items() if not is_adapter(n)}, packing)
            room -= teacher_bytes
    if root.encoder_trains and not (warm_rows and wish.steps.start == 0):  # it is frozen in the warm start
        log.info("Frames are not cached: the encoder trains.")
    elif any(augmentation.is_random for augmentation in maker.augmentations) and not maker.variants.count:
        log.info("Frames are not cached: augmentation is random. augmentation_variants would fix it in advance.")
    elif frame_bytes > room:
        log.info("Frames are not cached: they need %.3g GB, and cache_max_gb or the disk has less.", frame_bytes / 1e9)
    else:
        config, extractor = root.model.config, maker.processor.audio_processor.to_dict()
        details = [config.audio_latency_block_size, config.audio_model_lora_config, extractor, maker.augmentations]
        details += [config.pad_audio_to_30s, [vars(one) for one in maker.augmentations], maker.variants.seed]
        details += (
            [encodes_with_hints(root), *config.hint_config.decoding, hint_sources(config)] if config.hint_config else []
        )
        encoder = _identity(audio, root, overlay(audio), *details)
    if not (teacher or encoder):
        return None
    indices = [index for index, data_set in enumerate(mix.sets) if any(data_set is chosen for chosen in sets)]
    return CachePlan(
        FrozenCache(folder, encoder, teacher), indices, variants, limit, frame_bytes, teacher_bytes, text_tokens
    )


def group_sizes(device_type: str, with_hints: bool, text_tokens: float = 0) -> tuple[int, int]:
    """How many clips, and how many teacher texts, are computed together. A CPU is fastest while they fit its cache.

    Whisper's decoder reads all its weights for each token, so with hints more clips share that.
    """
    clips, texts = (32, 64) if device_type == "cuda" else (8, 32)
    return clips * (2 if with_hints else 1), max(min(texts, int(_GROUP_TOKENS / (text_tokens or 1))), 1)
