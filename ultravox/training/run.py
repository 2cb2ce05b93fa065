"""A training run from settings to a saved model, as one rank carries it out."""

import contextlib
import dataclasses
import logging
import signal
import sys
from pathlib import Path
from typing import Any

import torch

from ultravox.engine.compiling import compile_layers
from ultravox.engine.sharding import build_mesh, held_share, release_gathered
from ultravox.model.input_errors import InputError
from ultravox.planning.description import explained_memory_errors
from ultravox.runtime.durable_files import remove
from ultravox.runtime.hardware import choose_device, tune_allocator
from ultravox.runtime.ranks import Ranks, join_ranks
from ultravox.training.cache.filling import CacheFiller
from ultravox.training.cache.policy import plan_cache
from ultravox.training.checkpoints import run_folder, saving, sealing
from ultravox.training.objectives.alignment import Aligner
from ultravox.training.objectives.root import TrainingRoot
from ultravox.training.objectives.warm_start import WarmStart
from ultravox.training.objectives.xla_root import XlaRoot
from ultravox.training.reporting.reporter import METRICS_FILE, before_and_after, check_reporters, read_history
from ultravox.training.scoring import score_model
from ultravox.training.session import Session, StopRequest, start_session
from ultravox.training.setup.assembly import assemble
from ultravox.training.setup.model_sizes import count
from ultravox.training.setup.preparation import Preparation, prepare
from ultravox.training.setup.settings import TrainSettings
from ultravox.training.step import StepRunner
from ultravox.training.trainer import UltravoxTrainer, check_schedule
from ultravox.training.xla_backend import XlaStepRunner, join_xla, shard_on_xla

log = logging.getLogger(__name__)

STOPPED_STATUS = 128 + signal.SIGTERM


def train(settings: TrainSettings) -> int:
    """Returns the exit status: 0, or STOPPED_STATUS if SIGTERM ended the run early."""
    check_schedule(settings)
    check_reporters(settings)
    tune_allocator(settings.backend == "fsdp")
    ranks = join_xla() if settings.backend == "xla" else join_ranks(choose_device(settings.device))
    if settings.num_processes not in (None, ranks.size):
        raise InputError(f"num_processes is {settings.num_processes}, but the launcher started {ranks.size}.")
    folder = Path(str(settings.output_dir)).expanduser().absolute()
    with contextlib.ExitStack() as stack:
        stop = StopRequest()
        stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, stop))
        ranks.on_first(lambda: run_folder.refuse_used_folder(folder, settings.resume))
        fallback = run_folder.checkpoint_in_load_dir(settings) if settings.resume_from_load_dir else None
        prepared = prepare(settings, ranks)

        def claim_folder() -> tuple[Path | None, Path | None]:
            stack.enter_context(run_folder.exclusive_use(folder))
            run_folder.refuse_used_folder(folder, settings.resume)
            return run_folder.find_start(folder, prepared.identity, fallback)

        checkpoint, warm_start = ranks.on_first(claim_folder)
        stack.enter_context(explained_memory_errors(settings, ranks))
        root, runner, loaded = _load(settings, prepared, ranks)
        session = start_session(settings, prepared, root, runner, folder, checkpoint or warm_start, stop)
        if session.reporter:
            stack.callback(session.reporter.close)
        if checkpoint or warm_start:
            log.info("Resuming from %s.", checkpoint or warm_start)
        if checkpoint:
            saving.restore_weights(session, checkpoint)
        _fill_cache(session, prepared, loaded)
        _warm_up(session, warm_start)
        if settings.torch_compile:
            compile_layers(root)
        return _carry_out(session, prepared, checkpoint)


def _load(
    settings: TrainSettings, prepared: Preparation, ranks: Ranks
) -> tuple[TrainingRoot, StepRunner, dict[str, Any]]:
    collator, eot_weight = prepared.maker.collator, settings.loss_config.eot_loss_weight
    if settings.backend == "xla":
        root, loaded = assemble(settings, prepared.setup, torch.device("cpu"), root_class=XlaRoot)
        shard_on_xla(root, ranks.device, settings.batch_size)
        return root, XlaStepRunner(ranks, collator, eot_loss_weight=eot_weight), loaded
    if settings.backend != "auto" and ranks.size == 1:
        log.info("There is only one process, so backend %s has nothing to share.", settings.backend)
    sharded = settings.backend == "fsdp" and ranks.size > 1
    mesh = build_mesh(ranks, settings.fsdp_shard_size) if sharded else None
    root, loaded = assemble(settings, prepared.setup, ranks.device, mesh)
    if vocabulary := prepared.maker.vocabulary:
        # Before a checkpoint is restored, so that embeddings that train give a resumed run the same targets.
        table = root.model.get_input_embeddings()
        with torch.no_grad():
            root.aligner = root.gathered(
                lambda: Aligner(
                    lambda ids: table(ids.to(ranks.device)).to(root.model.dtype), len(table.weight), vocabulary
                )
            )
        release_gathered(root)
    if sharded:
        shares = ranks.gather(held_share(root))
        log.info("The ranks hold from %.2f%% to %.2f%% of the weights each.", 100 * min(shares), 100 * max(shares))
    ctc_weight = settings.alignment_config.weight if prepared.maker.vocabulary else 0.0
    return root, StepRunner(ranks, collator, sharded, eot_weight, ctc_weight), loaded


def _fill_cache(session: Session, prepared: Preparation, loaded: dict[str, Any]) -> None:
    root, maker, mix = session.root, session.maker, session.mix
    if mix is None or session.progress.step >= session.steps:
        return
    # One rank decides for all, as their disks may differ.
    if plan := session.ranks.on_first(lambda: plan_cache(session, loaded, prepared.setup.teacher)):
        sets = [mix.sets[index] for index in plan.set_indices]
        CacheFiller(
            plan, sets, root.eval(), maker, session.ranks, session.workers, lambda: session.stop.received
        ).fill()
        release_gathered(root)
        session.maker = dataclasses.replace(maker, cache=plan.cache)


def _warm_up(session: Session, saved: Path | None) -> None:
    maker, root = session.maker, session.root
    if maker.vocabulary is None or session.mix is None:
        return
    if session.progress.step == 0 and not any(session.ranks.gather(session.stop.received)):
        WarmStart(session, saved).run(session.mix)
    cache = maker.cache and root.encoder_trains and dataclasses.replace(maker.cache, encoder_identity=None)
    vocabulary = maker.vocabulary if session.runner.ctc_weight else None
    session.maker = dataclasses.replace(maker, cache=cache or maker.cache, vocabulary=vocabulary)


def _carry_out(session: Session, prepared: Preparation, checkpoint: Path | None) -> int:
    progress, ranks, trainer = session.progress, session.ranks, UltravoxTrainer(session)
    trained = f"{count(session.root, trained=True):,} weights for {session.steps} steps"
    log.info(
        "Training %s on %d %s process(es), in %s.", trained, ranks.size, ranks.device.type, session.settings.data_type
    )
    if progress.step < session.steps and not any(session.ranks.gather(session.stop.received)):
        if session.settings.eval_on_start and prepared.eval_sets and progress.step == 0:
            _score(session, prepared, session.folder / "before")
        trainer.run(checkpoint)
    elif session.steps == 0:
        session.validate()
    if progress.step < session.steps:
        log.info("Stopped by SIGTERM at step %d, with no work lost. Continue with --resume.", progress.step)
        return STOPPED_STATUS
    trainer.save_model()
    for saved in session.folder.glob(f"{sealing.WARM_START}-*") if ranks.is_first else []:
        remove(saved)
    if session.skips.rows:
        log.warning("%d row(s) could not be used. They are listed in %s.", len(session.skips.rows), session.skips.path)
    if progress.cut_replies:
        log.info("max_response_tokens cut %d of %d replies.", progress.cut_replies, progress.samples)
    log.info("Saved the model in %s.", session.folder)
    if session.reporter and session.settings.log_model_artifact:
        names = sorted({*session.model_files, run_folder.SETTINGS_FILE, METRICS_FILE})
        session.reporter.log_model(
            session.settings.exp_name or session.folder.name, [session.folder / n for n in names]
        )
    if prepared.eval_sets:
        # The model is saved and each batch's answers are kept, so SIGTERM may end the process at once.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(STOPPED_STATUS))
        scores = _score(session, prepared, session.folder)
        if session.settings.eval_on_start and ranks.is_first:
            history = read_history(str(session.folder))
            losses = sorted({key for line in history for key in line if key.startswith("val_loss")})
            log.info("Before and after training:%s", before_and_after(history, [*scores, *losses]))
    return 0


def _score(session: Session, prepared: Preparation, folder: Path) -> list[str]:
    """Returns the names under which each set's main score is logged."""
    model = (session.root, session.maker.processor, session.ranks)
    results = score_model(session.settings, *model, prepared.eval_sets, folder, str(session.folder), prepared.identity)
    for name, scores in results.items():
        session.report({f"eval/{name}/{key}": value for key, value in scores.items() if isinstance(value, float)})
    return [f"eval/{name}/{next(iter(scores))}" for name, scores in results.items()]
