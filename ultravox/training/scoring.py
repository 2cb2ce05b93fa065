"""Scores a model on the ranks that hold it: at the end of a run, or for `evaluate`, which may shard it too."""

import contextlib
import dataclasses
import functools
from pathlib import Path
from typing import Any

from ultravox.data.augmentation import read_augmentations
from ultravox.data.data_set import DataSet
from ultravox.data.opening import open_sets
from ultravox.engine.decoding import Decoding
from ultravox.engine.generation import generate
from ultravox.engine.sharding import build_mesh, release_gathered
from ultravox.evaluation.answering import Answerer
from ultravox.evaluation.history import read_history
from ultravox.evaluation.scoring import Evaluator, check_scoring
from ultravox.evaluation.settings import EvaluateSettings
from ultravox.inference.responder import Responder
from ultravox.model.model_files import current_revision
from ultravox.model.ultravox_processing import UltravoxProcessor
from ultravox.runtime.durable_files import make_output_folder
from ultravox.runtime.hardware import choose_device, choose_dtype, tune_allocator
from ultravox.runtime.journal import Journal, journal
from ultravox.runtime.ranks import Ranks, join_ranks
from ultravox.training.objectives.root import TrainingRoot
from ultravox.training.setup.assembly import assemble
from ultravox.training.setup.model_setup import set_up_model, set_up_processor
from ultravox.training.setup.preparation import data_identity
from ultravox.training.setup.settings import TrainSettings

_UNFINISHED_FILE = "predictions.partial-work"


def score_model(
    settings: TrainSettings | EvaluateSettings,
    root: TrainingRoot,
    processor: UltravoxProcessor,
    ranks: Ranks,
    sets: list[DataSet],
    folder: Path,
    source: str,
    weights: Any,
) -> dict[str, dict[str, Any]]:
    """`source` is the model's folder or id, and `weights` changes whenever its weights do."""
    decoding, sharded = Decoding(settings.eval_max_tokens, settings.eval_temperature), hasattr(root, "reshard")
    responder = Responder(
        functools.partial(generate, root.eval(), ranks if sharded else None),
        processor,
        decoding,
        root.model.stop_ids,
        sharded,
    )
    augmentations = read_augmentations(settings.eval_augmentations, "eval_augmentations")
    opened: list[Journal] = []
    with contextlib.ExitStack() as stack:

        def open_journal() -> None:
            # All that the predictions depend on. The metric, the batch size and the ranks may change.
            identity = [
                weights,
                processor.config.to_dict(),
                processor.tokenizer.chat_template,
            ]
            identity += [dataclasses.asdict(decoding), settings.seed, settings.eval_augmentations, settings.eval_turns]
            identity += [(one.entry.name, one.max_seconds, data_identity(one)) for one in sets]
            opened.append(stack.enter_context(journal(folder / _UNFINISHED_FILE, identity)))

        ranks.on_first(open_journal)
        own_journal = opened[0] if opened else None
        every_turn = settings.eval_turns == "all_assistant"
        answerer = Answerer(
            processor, ranks, own_journal, settings.eval_batch_size, settings.seed, augmentations, every_turn
        )
        name = Path(source).name if Path(source).is_dir() else source
        evaluator = Evaluator(answerer, responder, settings.eval_references, settings.group_by)
        results = evaluator.run(sets, folder, name, read_history(source))
    release_gathered(root)
    return results


def evaluate(settings: EvaluateSettings) -> None:
    args = settings.eval_dataset_args
    sets = open_sets(settings.eval_sets, settings.data_sets, args, "test", cache_dir=settings.cache_dir)
    read_augmentations(settings.eval_augmentations, "eval_augmentations")
    tune_allocator(settings.use_fsdp)
    ranks, frozen = (
        join_ranks(choose_device(settings.device)),
        TrainSettings(
            model_load_dir=settings.model, loop_guard_tokens=settings.loop_guard_tokens, constrain=settings.constrain
        ),
    )
    setup = set_up_model(frozen, choose_dtype(settings.data_type, ranks.device.type))
    check_scoring(sets, settings.eval_references, settings.group_by, setup.config)
    folder = make_output_folder(Path(settings.output_dir or "runs/evaluation").expanduser())
    processor, _ = set_up_processor(frozen, setup)
    mesh = build_mesh(ranks, None) if settings.use_fsdp and ranks.size > 1 else None
    root, _ = assemble(frozen, setup, ranks.device, mesh)
    source = str(setup.load_dir)
    score_model(settings, root, processor, ranks, sets, folder, source, current_revision(source, "model"))
