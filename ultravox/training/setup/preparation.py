"""Everything about a run that can be worked out, and refused, before any weights load."""

import contextlib
import dataclasses
import logging
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ultravox.data.augment.augmentation import read_augmentations
from ultravox.data.checksums import clips_checksum, noise_checksum
from ultravox.data.data_set import DataSet, SkippedRow
from ultravox.data.mix import Mix
from ultravox.data.opening import cache_folder_of, open_sets
from ultravox.data.settings import DatasetArgs, SetChoice
from ultravox.data.skip_log import too_many_skipped
from ultravox.data.survey import checked_surveys, log_surveys
from ultravox.data.trained_defaults import adopt_conversations
from ultravox.engine.forward.llm_families import all_packed
from ultravox.engine.forward.packing import shared_prefixes
from ultravox.engine.forward.runner import ModelRunner, audio_packer
from ultravox.engine.kernels.compile_policy import Work, choose_compiling
from ultravox.engine.loading.sharding import release_gathered
from ultravox.evaluation.metrics.judge import with_judge
from ultravox.evaluation.scoring import check_scoring
from ultravox.model.input_errors import InputError, require
from ultravox.model.network.config import UltravoxConfig
from ultravox.model.weights.model_files import current_revision, portable_id
from ultravox.runtime.cores import usable_cores
from ultravox.runtime.hardware import choose_device, choose_dtype, tune_allocator
from ultravox.runtime.progress import tracked
from ultravox.runtime.ranks import Ranks, join_ranks
from ultravox.training.batching.batches import Collator
from ultravox.training.batching.drawn_notes import NoteDrawer, WordPool
from ultravox.training.batching.examples import ExampleMaker, Variants
from ultravox.training.batching.loader import Loader
from ultravox.training.objectives.alignment import sampled_transcripts
from ultravox.training.objectives.confidence_limit import HeldOut
from ultravox.training.objectives.validation import Validator
from ultravox.training.setup.ctc_setup import settle_ctc_guide, warm_start_vocabulary
from ultravox.training.setup.feature_settings import AlignmentSettings
from ultravox.training.setup.hint_setup import fill_in_context, hint_sources
from ultravox.training.setup.identity import result_identity
from ultravox.training.setup.model_setup import ModelSetup, set_up_model, set_up_processor
from ultravox.training.setup.optimization import check_schedule
from ultravox.training.setup.schedule import Schedule, interval
from ultravox.training.setup.settings import TrainSettings
from ultravox.training.setup.xla_backend import check_for_xla, join_xla
from ultravox.training.step import StepRunner

log = logging.getLogger(__name__)

_QUICK_CHECK_ROWS = 200
_OPENING_ROWS = 32
_WORK_ROWS = 16
_MAX_WORKERS = 4


@dataclass(frozen=True)
class Preparation:
    """`heard_mix` is `mix` without the sets that have no audio, from which the warm start could learn nothing."""

    setup: ModelSetup
    maker: ExampleMaker
    mix: Mix | None
    schedule: Schedule
    warm_steps: int
    runner: StepRunner
    loader: Loader
    validator: Validator | None
    eval_sets: list[DataSet]
    identity: dict[str, Any]
    heard_mix: Mix | None
    held_out: list[HeldOut]


def _training_work(mix: Mix, maker: ExampleMaker, steps: int, rank_count: int) -> Work:
    """One rank's work in all the steps, for `torch_compile: auto`, from a sample's text and audio headers."""
    lengths = []
    for row in (row for data_set in mix.sets for row in data_set.sample(-(-_WORK_ROWS // len(mix.sets)))):
        with contextlib.suppress(InputError):  # the step that meets this row reports it
            conversation, chat, _ = maker.text_of(row)
            heard = sum(
                maker.processor.config.estimated_tokens(clip.stated_seconds() or 0) for clip in conversation.clips
            )
            after_prompt = len(chat.sequence.ids) - chat.sequence.ids.argmin() * bool(conversation.clips)
            lengths.append(after_prompt + heard)
    tokens = steps * mix.global_batch / rank_count * sum(lengths) / max(len(lengths), 1)
    # The backward pass is as much again.
    return Work(tokens=2 * tokens, passes=2 * steps * maker.collator.passes)


def with_padded_rows(prepared: Preparation) -> Preparation:
    """For a root that the self-check took off the packed forward."""

    maker, validator = prepared.maker.laying_out(packed=False), prepared.validator
    validator = validator and dataclasses.replace(validator, maker=validator.maker.laying_out(packed=False))
    return dataclasses.replace(prepared, maker=maker, validator=validator)


def with_opening(prepared: Preparation, root: ModelRunner) -> ExampleMaker:
    """Has the root keep the keys and values of the prompt that all rows begin with, so that passes leave it out."""
    maker, rows = prepared.maker, []
    for data_set in prepared.mix.sets if prepared.mix else []:
        for row in data_set.sample(_OPENING_ROWS):
            with contextlib.suppress(InputError):  # the step that meets this row reports it
                rows.append(maker.text_of(row)[1].sequence.inputs)
    if opening := prepared.runner.ranks.from_first(tuple(os.path.commonprefix(shared_prefixes(rows)))):
        root.keep_opening(opening)
        release_gathered(root)
    return maker.laying_out(opening=opening)


def quick_check(data_set: DataSet, maker: ExampleMaker, max_share: float) -> None:
    """Refuse a set whose sampled rows are mostly unusable, reading only text and audio headers."""
    rows, problems = data_set.sample(_QUICK_CHECK_ROWS), []
    for row in rows:
        try:
            for clip in maker.text_of(row)[0].clips:
                clip.check_header(row.max_seconds)
        except InputError as error:
            problems.append(SkippedRow.of(row, error))
    # A sample may be unlucky, so only a clear excess stops the run here. The steps count exactly.
    allowed = max_share if len(rows) == data_set.size else 2 * max_share + 0.02
    if len(problems) > allowed * len(rows):
        raise too_many_skipped(len(problems), len(rows), max_share, problems[0])


def _identity(settings: TrainSettings, setup: ModelSetup, mix: Mix | None, steps: int, ranks: Ranks) -> dict[str, Any]:
    sets = mix.sets if mix else []
    streams = any(data_set.source.is_stream for data_set in sets)
    derived = {
        "train_sets": [data_set.identity() for data_set in sets],
        "the checksum of train_sets' audio files": ranks.on_first(lambda: [clips_checksum(one) for one in sets]),
        "the checksum of the noise files": ranks.on_first(
            lambda: noise_checksum(read_augmentations(settings.train_augmentations, "train_augmentations"))
        ),
        "the global batch (batch_size x grad_accum_steps x num_processes)": mix and mix.global_batch,
        "the number of steps (max_steps or num_epochs)": steps,
        "num_processes, which splits streams,": ranks.size if streams else None,
        "the revision of text_model": setup.config.text_model_revision,
        "the revision of teacher_model": setup.teacher and setup.teacher.revision,
        "the revision of model_load_dir": setup.load_dir and current_revision(setup.load_dir, "model_load_dir"),
        "the revision of audio_model": setup.config.audio_model_revision,
        **hint_sources(setup.config),
    }
    return result_identity(settings, derived)


def prepare(settings: TrainSettings, ranks: Ranks) -> Preparation:
    """Also resolves `settings` in place."""
    check_schedule(settings)
    for name in settings.report_logs_to:
        require(name, f"report_logs_to {name}")

    def opened(choices: Sequence[SetChoice], args: DatasetArgs, use: str) -> list[DataSet]:
        loss = settings.loss_config.loss_function
        return open_sets(choices, settings.data_sets, args, use, loss, settings.cache_dir, ranks.on_first)

    train_sets = opened(settings.train_sets if settings.do_train else [], settings.train_dataset_args, "train")
    held_out = [HeldOut.of(one, settings.confidence_config.held_out_share) for one in train_sets]
    train_sets = [one.rest for one in held_out]
    val_sets = opened(settings.val_sets, settings.val_dataset_args, "validation")
    eval_sets = opened(settings.eval_sets if settings.do_eval else [], settings.eval_dataset_args, "test")
    surveys = checked_surveys(train_sets, [*val_sets, *eval_sets])
    augmentations = read_augmentations(settings.train_augmentations, "train_augmentations")
    read_augmentations(settings.eval_augmentations, "eval_augmentations")

    start = settings.model_load_dir and UltravoxConfig.read(portable_id(settings.model_load_dir))
    dtype = choose_dtype(settings.data_type, ranks.device.type, bool(start and start.needs_float32))
    settings.data_type = str(dtype).removeprefix("torch.")
    setup = set_up_model(settings, dtype)
    eval_sets = with_judge(eval_sets, settings.eval_judge)
    check_scoring(eval_sets, settings.eval_references, settings.group_by, setup.config)
    if settings.backend == "xla":
        check_for_xla(settings, setup.config)
    processor, tokenizer = set_up_processor(settings, setup)
    adopt_conversations(processor, train_sets)
    fill_in_context(processor.config)
    packs = settings.backend != "xla"
    collator = Collator(
        packed=packs and all_packed(setup.config.text_config, setup.teacher and setup.teacher.config),
        packer=audio_packer(setup.config, ranks.device, packs),
        passes=settings.grad_accum_steps,
        max_tokens=settings.pass_token_limit(ranks.device.type),
    )
    varies = settings.augmentation_variants and any(augmentation.is_random for augmentation in augmentations)
    variants = Variants(settings.augmentation_variants, settings.seed) if varies else Variants()
    noise = (augmentations, settings.max_dropped_frames, settings.frame_dropout, variants, settings.text_only_share)
    maker = ExampleMaker(processor, tokenizer, collator, settings.seed, *noise)
    for data_set in tracked([*train_sets, *val_sets], "Checking the data", len(train_sets) + len(val_sets), "set"):
        quick_check(data_set, maker, settings.max_skipped_share)
    log_surveys(surveys)
    if train_sets and settings.val_steps and not val_sets:
        log.info("There are no val_sets, so the run measures no validation loss.")
    if train_sets and settings.do_eval and not eval_sets:
        log.info("There are no eval_sets, so the model is not scored.")
    maker = dataclasses.replace(maker, vocabulary=warm_start_vocabulary(settings, processor.chat, train_sets))
    settle_ctc_guide(settings, processor, train_sets, maker.vocabulary)
    if settings.hint_config.enabled or settings.hot_words_config.share:
        pool = WordPool(sampled_transcripts(train_sets))
        if settings.hot_words_config.share and train_sets and not pool.rare:
            raise InputError("hot_words_config draws words from the transcripts, and no training clip has a 'text'.")
        maker = dataclasses.replace(maker, notes=NoteDrawer(settings.hint_config, settings.hot_words_config, pool))

    mix, heard_mix, steps = None, None, 0
    if train_sets:
        order, global_batch = settings.train_dataset_args, settings.batch_size * settings.grad_accum_steps * ranks.size
        seed = settings.seed if order.shuffle_seed is None else order.shuffle_seed
        mix = Mix(train_sets, global_batch, seed, shuffle=order.shuffle is not False)
        heard = [one for one, found in zip(train_sets, surveys, strict=False) if found.with_audio] or train_sets
        heard_mix = Mix(heard, global_batch, seed, mix.shuffle)
        steps = settings.max_steps if settings.max_steps > 0 else math.ceil(settings.num_epochs * mix.steps_per_epoch)
    work = _training_work(mix, maker, steps, ranks.size) if mix and settings.torch_compile is None else Work(0, 0)
    cache_folder = cache_folder_of(settings.cache_dir)
    settings.torch_compile = choose_compiling(settings.torch_compile, setup.config, work, ranks, cache_folder)
    workers = settings.num_workers
    if workers is None:
        workers = max(min(_MAX_WORKERS, usable_cores() // ranks.local_size - 1), 0)
    loader = Loader(ranks, ranks.from_first(workers))
    schedule = Schedule(steps, settings.logging_steps, settings.val_steps, settings.save_steps)
    warm = settings.alignment_config if maker.vocabulary else AlignmentSettings()
    sharded = settings.backend == "fsdp" and ranks.size > 1
    weights = (settings.loss_config.eot_loss_weight, warm.weight)
    runner, validator = StepRunner(ranks, sharded, *weights, settings.max_grad_norm), None
    if val_sets and settings.val_steps:
        plain = ExampleMaker(processor, tokenizer, dataclasses.replace(collator, passes=1), settings.seed)
        validator = Validator(val_sets, plain, runner, settings.val_batch_size or settings.batch_size, loader)
    identity = _identity(settings, setup, mix, steps, ranks)
    warm_steps = interval(warm.steps, steps)
    parts = (schedule, warm_steps, runner, loader, validator, eval_sets, identity)
    return Preparation(setup, maker, mix, *parts, heard_mix, held_out)


def join(settings: TrainSettings) -> Ranks:
    tune_allocator(settings.backend == "fsdp")
    ranks = join_xla() if settings.backend == "xla" else join_ranks(choose_device(settings.device))
    if settings.num_processes not in (None, ranks.size):
        raise InputError(f"num_processes is {settings.num_processes}, but the launcher started {ranks.size}.")
    if settings.backend in ("ddp", "fsdp") and ranks.size == 1:
        log.info("There is only one process, so backend %s has nothing to share.", settings.backend)
    return ranks
