"""Scores a model on the ranks that hold it: at the end of a run, or for `evaluate`, which may shard it too."""

from pathlib import Path
from typing import Any

from ultravox.data.augmentation import read_augmentations
from ultravox.data.data_set import DataSet
from ultravox.data.opening import open_sets
from ultravox.evaluation.metrics import check_metric
from ultravox.evaluation.scoring import Evaluator
from ultravox.evaluation.settings import EvaluateSettings
from ultravox.inference.responder import Responder
from ultravox.model.input_errors import InputError
from ultravox.model.ultravox_processing import UltravoxProcessor
from ultravox.runtime.hardware import choose_device, choose_dtype, tune_allocator
from ultravox.runtime.ranks import Ranks, join_ranks
from ultravox.training.assembly import assemble
from ultravox.training.model_setup import set_up_model, set_up_processor
from ultravox.training.settings import TrainSettings
from ultravox.training.sharding import build_mesh, release_gathered
from ultravox.training.training_root import TrainingRoot


def score_model(
    settings: TrainSettings | EvaluateSettings,
    root: TrainingRoot,
    processor: UltravoxProcessor,
    ranks: Ranks,
    sets: list[DataSet],
    folder: Path,
) -> dict[str, dict[str, Any]]:
    options = {"max_new_tokens": settings.eval_max_tokens, "temperature": settings.eval_temperature}
    sharded = hasattr(root, "reshard")
    responder = Responder(root.eval().generate, processor, ranks.device, options, in_lockstep=sharded)
    augmentations = read_augmentations(settings.eval_augmentations, "eval_augmentations")
    results = Evaluator(responder, ranks, settings.eval_batch_size, settings.seed, augmentations).run(sets, folder)
    release_gathered(root)
    return results


def evaluate(settings: EvaluateSettings) -> None:
    args = settings.eval_dataset_args
    sets = open_sets(settings.eval_sets, settings.data_sets, args, "test", cache_dir=settings.cache_dir)
    for data_set in sets:
        check_metric(data_set.entry.eval_config)
    read_augmentations(settings.eval_augmentations, "eval_augmentations")
    folder = Path(settings.output_dir or "runs/evaluation").expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot use output_dir {folder}: {error.strerror}.") from error
    tune_allocator(settings.use_fsdp)
    ranks, frozen = join_ranks(choose_device(settings.device)), TrainSettings(model_load_dir=settings.model)
    setup = set_up_model(frozen, choose_dtype(settings.data_type, ranks.device.type))
    processor, _ = set_up_processor(frozen, setup)
    mesh = build_mesh(ranks, None) if settings.use_fsdp and ranks.size > 1 else None
    score_model(settings, assemble(frozen, setup, ranks.device, mesh)[0], processor, ranks, sets, folder)
