"""The phases of a training run, from settings to a saved and scored model, as one rank carries them out."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Iterator
from pathlib import Path

from ultravox.data.opening import cache_folder_of
from ultravox.data.skip_log import SkipLog
from ultravox.evaluation.run import score_model
from ultravox.evaluation.settings import EvaluateSettings
from ultravox.runs.history import METRICS_FILE
from ultravox.runs.records import PROGRESS_FILE
from ultravox.runtime.ranks import Ranks
from ultravox.runtime.stopping import stop_on_sigterm
from ultravox.training.batching.examples import ExampleMaker
from ultravox.training.batching.finishing import open_batches
from ultravox.training.cache.filling import fill_cache
from ultravox.training.cache.policy import CacheWish, plan_cache
from ultravox.training.checkpoints import run_folder
from ultravox.training.checkpoints.saving import Saver
from ultravox.training.objectives.confidence_limit import set_limit
from ultravox.training.objectives.warm_start import WarmStart
from ultravox.training.reporting.ledger import Ledger
from ultravox.training.reporting.profile import profiled
from ultravox.training.reporting.reporter import Reporter, before_and_after
from ultravox.training.setup.assembly import load_root
from ultravox.training.setup.footprint import choose_kept_layers
from ultravox.training.setup.identity import checkpoint_in_load_dir, refuse_changes, settings_text
from ultravox.training.setup.optimization import own_rates, training_arguments
from ultravox.training.setup.preparation import Preparation, prepare, with_opening, with_padded_rows
from ultravox.training.setup.settings import TrainSettings
from ultravox.training.trainer import UltravoxTrainer

log = logging.getLogger(__name__)


def train(settings: TrainSettings, ranks: Ranks) -> None:
    """Raises Stopped after SIGTERM. A resumed run passes through the same phases, and each does only what is left."""
    folder = Path(str(settings.output_dir)).expanduser().absolute()
    with stop_on_sigterm() as stop, contextlib.ExitStack() as stack:
        # Refuse whatever can be refused before any weights load.
        ranks.on_first(lambda: run_folder.refuse_used_folder(folder, settings.resume))
        elsewhere = checkpoint_in_load_dir(settings) if settings.resume_from_load_dir else None
        prepared = prepare(settings, ranks)
        check = functools.partial(refuse_changes, now=prepared.identity)
        claim = run_folder.claim(folder, settings.resume, check, elsewhere)
        start = ranks.on_first(lambda: stack.enter_context(claim))

        # Load the model, and take up what was saved.
        root, loaded = load_root(settings, prepared, ranks)
        prepared = prepared if root.packs_tokens else with_padded_rows(prepared)
        ledger = stack.enter_context(_open_ledger(settings, prepared, ranks, folder, start))
        saver = Saver(folder, root, prepared.maker.processor, ranks, settings_text(settings), settings.save_total_limit)
        if start.model:
            saver.restore_weights(start.model)
        arguments = training_arguments(settings, prepared.schedule.steps, ranks.device)
        runner = dataclasses.replace(
            prepared.runner, kept_layers=choose_kept_layers(settings, prepared.setup, root, ranks)
        )
        trainer = UltravoxTrainer(
            arguments, runner, prepared.validator, saver, ledger, stop, own_rates(settings, root.model)
        )
        progress, maker, mix, heard = ledger.progress, prepared.maker, prepared.mix, prepared.heard_mix
        steps = range(progress.step, prepared.schedule.steps)

        # Compute what is frozen, once.
        if mix and heard and steps:
            maker = with_opening(prepared, root) if root.keeps_openings else maker
            # As many rows of the whole mix would pass over the clips as often.
            warm_rows = prepared.warm_steps * settings.alignment_config.batch_size * mix.epoch_rows // heard.epoch_rows
            wish = CacheWish(cache_folder_of(settings.cache_dir), settings.cache_max_gb, mix, steps, warm_rows)
            plan = ranks.on_first(lambda: plan_cache(wish, maker, root, loaded, prepared.setup.teacher))
            maker = fill_cache(plan, mix, root, maker, prepared.loader, stop)

        # Warm the projector up.
        if heard and maker.vocabulary and progress.step == 0:
            warm_start = WarmStart(settings.alignment_config, prepared.warm_steps, root, ledger, folder, ranks)
            warm_start.run(maker, heard, prepared.loader, start.warm_start, stop)
        maker = maker.after_warm_start(keeps_ctc=bool(prepared.runner.ctc_weight), encoder_trains=root.encoder_trains)

        # Measure where the run starts.
        if settings.eval_on_start and prepared.eval_sets and steps and progress.step == 0:
            _score(settings, prepared, saver, ledger, folder / "before")
        if progress.step == 0 or progress.owes_validation:
            trainer.validate()

        # Take the steps, and save.
        with stop.deferred():
            _take_steps(settings, prepared, trainer, maker, steps, start.model)
            files = trainer.save_model()
            if mix and settings.confidence_config.held_out_share:
                # The model is saved first, so that a failure here loses no step.
                set_limit(prepared.held_out, settings.confidence_config, root, saver.processor, ranks)
                settings.min_confidence = root.model.config.min_confidence  # for the scores
                files = trainer.save_model()
            ranks.on_first(lambda: run_folder.mark_finished(folder, progress))
        ledger.log_what_was_left_out()
        log.info("Saved the model in %s.", folder)
        if ledger.reporter and settings.log_model_artifact:
            files += [folder / run_folder.SETTINGS_FILE, folder / METRICS_FILE, folder / PROGRESS_FILE]
            ledger.reporter.log_model(settings.exp_name or folder.name, files)

        # Score it.
        if prepared.eval_sets:
            scores = _score(settings, prepared, saver, ledger, folder)
            if settings.eval_on_start and ranks.is_first:
                log.info("Before and after training:%s", before_and_after(folder, scores))


@contextlib.contextmanager
def _open_ledger(
    settings: TrainSettings, prepared: Preparation, ranks: Ranks, folder: Path, start: run_folder.Start
) -> Iterator[Ledger]:
    progress = start.progress(prepared.identity, settings.data_type)
    if prepared.validator:
        progress.validate_on([data_set.identity() for data_set in prepared.validator.sets])
    training_rows = sum(data_set.size for data_set in prepared.mix.sets) if prepared.mix else 0
    skips = SkipLog(folder, ranks.is_first, settings.max_skipped_share, training_rows)
    if start.model or start.warm_start:
        log.info("Resuming from %s.", start.model or start.warm_start)
        skips.keep_earlier()
    ranks.wait()  # every rank has read the list before the first rewrites it
    skips.start()
    with contextlib.ExitStack() as stack:
        reporter = None
        if ranks.is_first:
            run_folder.mark_started(folder, prepared.identity, settings_text(settings))
            described = {"name": settings.exp_name, "tags": settings.run_tags, "config": dataclasses.asdict(settings)}
            reporter = stack.enter_context(Reporter(folder, progress, settings.report_logs_to, described))
        yield Ledger(progress, prepared.schedule, skips, reporter)


def _take_steps(
    settings: TrainSettings,
    prepared: Preparation,
    trainer: UltravoxTrainer,
    maker: ExampleMaker,
    steps: range,
    checkpoint: Path | None,
) -> None:
    if not (prepared.mix and steps):
        return
    ranks, weights = trainer.ranks, trainer.get_num_trainable_parameters()
    plan = f"{weights:,} weights for {steps.stop} steps on {ranks.size} {ranks.device.type} process(es)"
    log.info("Training %s, in %s.", plan, settings.data_type)
    profile = (len(steps), settings.profile_steps if ranks.is_first else 0, trainer.saver.folder / "profile")
    with (
        open_batches(prepared.loader, maker, trainer.saver.root, prepared.mix, steps) as batches,
        contextlib.closing(profiled(batches, *profile)) as batches,
    ):
        trainer.take_steps(batches, checkpoint)


def _score(settings: TrainSettings, prepared: Preparation, saver: Saver, ledger: Ledger, folder: Path) -> list[str]:
    """Returns the names under which each set's main score is logged."""
    model = (saver.root, saver.processor, saver.ranks)
    keys = {field.name for field in dataclasses.fields(EvaluateSettings)}
    scoring = EvaluateSettings(**{key: value for key, value in vars(settings).items() if key in keys})
    results = score_model(scoring, *model, prepared.eval_sets, folder, str(saver.folder), prepared.identity)
    for name, scores in results.items():
        ledger.report({f"eval/{name}/{key}": value for key, value in scores.items() if isinstance(value, float)})
    return [f"eval/{name}/{next(iter(scores))}" for name, scores in results.items()]
