"""Scores a model on the ranks that hold it: at the end of a run, or for `evaluate`, which may shard it too."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

from ultravox.data.augment.augmentation import read_augmentations
from ultravox.data.checksums import clips_checksum, noise_checksum
from ultravox.data.data_set import DataSet
from ultravox.data.opening import cache_folder_of, open_sets
from ultravox.data.survey import checked_surveys, log_surveys
from ultravox.engine.forward.runner import ModelRunner
from ultravox.engine.generate.responder import Responder
from ultravox.engine.kernels.compile_policy import Work, choose_compiling
from ultravox.engine.loading.loader import load_runner
from ultravox.engine.loading.sharding import build_mesh, release_gathered
from ultravox.evaluation.answering import Answerer, Asked
from ultravox.evaluation.decoding_settings import DecodingSettings
from ultravox.evaluation.metrics.judge import with_judge
from ultravox.evaluation.scoring import Evaluator, check_scoring
from ultravox.evaluation.settings import EvaluateSettings
from ultravox.model.audio.processor import UltravoxProcessor
from ultravox.model.chat.reply_reading import Reply
from ultravox.model.request import Options
from ultravox.model.steering.call_constraint import require_llguidance
from ultravox.model.weights.model_files import current_revision, portable_id
from ultravox.model.weights.wandb_artifacts import local_source
from ultravox.runs.history import RESULTS_FILE, read_history
from ultravox.runtime.durable_files import make_output_folder
from ultravox.runtime.hardware import choose_device, choose_dtype, tune_allocator
from ultravox.runtime.journal import Journal, journal
from ultravox.runtime.outputs import JOURNAL, refuse_foreign_reports, workspace
from ultravox.runtime.ranks import Ranks, join_ranks

# Only for judging whether compiling pays.
_TYPICAL_PROMPT_TOKENS, _TYPICAL_REPLY_TOKENS = 64, 32


def _options(settings: EvaluateSettings) -> Options:
    own = {field.name: getattr(settings, field.name) for field in dataclasses.fields(DecodingSettings)}
    return Options(**own, max_new_tokens=settings.eval_max_tokens, temperature=settings.eval_temperature)


def score_model(
    settings: EvaluateSettings,
    runner: ModelRunner,
    processor: UltravoxProcessor,
    ranks: Ranks,
    sets: list[DataSet],
    folder: Path,
    source: str,
    weights: Any,
) -> dict[str, dict[str, Any]]:
    """`source` is the model's folder or id, and `weights` changes whenever its weights do."""
    options, responder = _options(settings), Responder(runner, processor, settings.eval_batch_size)

    def respond(asked: list[Asked]) -> list[Reply]:
        return responder.answer([one.pieces for one in asked], ranks if runner.is_sharded else None)

    augmentations = read_augmentations(settings.eval_augmentations, "eval_augmentations")
    opened: list[Journal] = []
    with contextlib.ExitStack() as stack:

        def open_journal() -> None:
            # All that the predictions depend on. The metric, the batch size and the ranks may change.
            identity = [weights, processor.config.to_dict(), processor.tokenizer.chat_template]
            identity += [dataclasses.asdict(options), settings.seed, settings.eval_augmentations, settings.eval_turns]
            identity += [(one.entry.name, one.max_seconds, one.identity(), clips_checksum(one)) for one in sets]
            identity += [noise_checksum(augmentations)]
            refuse_foreign_reports(*(folder / name for name in (RESULTS_FILE, "predictions.jsonl", "report.html")))
            work = stack.enter_context(workspace(folder, "evaluate"))
            opened.append(stack.enter_context(journal(work / JOURNAL, identity)))

        ranks.on_first(open_journal)
        own_journal = opened[0] if opened else None
        every_turn = settings.eval_turns == "all_assistant"
        answerer = Answerer(
            responder.preparer,
            options,
            ranks,
            own_journal,
            settings.eval_batch_size,
            settings.seed,
            augmentations,
            every_turn,
        )
        name = Path(source).name if Path(source).is_dir() else source
        evaluator = Evaluator(
            answerer, respond, settings.eval_references, settings.max_skipped_share, settings.group_by
        )
        results = evaluator.run(sets, folder, name, read_history(source))
    release_gathered(runner)
    return results


def evaluate(settings: EvaluateSettings) -> None:
    tune_allocator(settings.use_fsdp)
    args, ranks = settings.eval_dataset_args, join_ranks(choose_device(settings.device))
    sets = open_sets(
        settings.eval_sets, settings.data_sets, args, "test", cache_dir=settings.cache_dir, on_one_rank=ranks.on_first
    )
    log_surveys(checked_surveys([], sets))
    read_augmentations(settings.eval_augmentations, "eval_augmentations")
    source = local_source(portable_id(settings.model))
    processor = UltravoxProcessor.from_pretrained(source)
    config = processor.config
    config.dtype = choose_dtype(settings.data_type, ranks.device.type, config.needs_float32)
    sets = with_judge(sets, settings.eval_judge)
    check_scoring(sets, settings.eval_references, settings.group_by, config)
    if _options(settings).with_defaults(config).constrain:
        require_llguidance()
    folder = make_output_folder(Path(str(settings.output_dir)).expanduser())
    runner = load_runner(
        config, source, ranks.device, build_mesh(ranks, None) if settings.use_fsdp and ranks.size > 1 else None
    )
    work, cache_folder = _work(settings, sets, ranks), cache_folder_of(settings.cache_dir)
    if choose_compiling(settings.torch_compile, config, work, ranks, cache_folder):
        runner.compile_layers()
    score_model(settings, runner, processor, ranks, sets, folder, source, current_revision(source, "model"))


def _work(settings: EvaluateSettings, sets: list[DataSet], ranks: Ranks) -> Work:
    rows, reply = sum(one.size for one in sets) / ranks.size, min(settings.eval_max_tokens, _TYPICAL_REPLY_TOKENS)
    return Work(rows * (_TYPICAL_PROMPT_TOKENS + reply), passes=rows / settings.eval_batch_size * reply)
