"""A training run from settings to a saved model, as one rank carries it out."""

import contextlib
import dataclasses
import logging
import signal
from pathlib import Path

import torch

from ultravox.data.skip_log import SkipLog
from ultravox.training import run_folder, saving
from ultravox.training.assembly import assemble
from ultravox.training.cache_filling import CacheFiller
from ultravox.training.cache_policy import plan_cache
from ultravox.training.gradients import FLOAT16_LOSS_SCALE
from ultravox.runtime.hardware import choose_device, reuse_freed_memory
from ultravox.training.preparation import Preparation, prepare
from ultravox.training.progress import Progress
from ultravox.runtime.ranks import Ranks, join_ranks
from ultravox.training.reporting import Reporter, check_reporters
from ultravox.training.scoring import score_final_model
from ultravox.training.session import Session, StopRequest
from ultravox.training.settings import TrainSettings
from ultravox.training.sharding import build_mesh, release_gathered
from ultravox.training.step import StepRunner
from ultravox.training.trainer import UltravoxTrainer, check_schedule
from ultravox.training.validation import Validator

log = logging.getLogger(__name__)

STOPPED_STATUS = 128 + signal.SIGTERM


def train(settings: TrainSettings) -> int:
    """Returns the exit status: 0, or STOPPED_STATUS if SIGTERM ended the run early."""
    check_schedule(settings)
    check_reporters(settings)
    reuse_freed_memory()
    ranks = join_ranks(choose_device(settings.device))
    folder = Path(str(settings.output_dir)).expanduser().absolute()
    with contextlib.ExitStack() as stack:
        stop = StopRequest()
        stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, stop))
        ranks.on_first(lambda: run_folder.refuse_used_folder(folder, settings.resume))
        fallback = run_folder.checkpoint_in_load_dir(settings) if settings.resume_from_load_dir else None
        prepared = prepare(settings, ranks)

        def claim_folder() -> Path | None:
            stack.enter_context(run_folder.exclusive_use(folder))
            run_folder.refuse_used_folder(folder, settings.resume)
            return run_folder.find_start(folder, prepared.identity, fallback)

        checkpoint = ranks.on_first(claim_folder)
        session = _start_session(settings, prepared, ranks, folder, checkpoint, stop)
        if session.reporter:
            stack.callback(session.reporter.close)
        return _carry_out(session, prepared, checkpoint)


def _start_session(
    settings: TrainSettings, prepared: Preparation, ranks: Ranks, folder: Path, checkpoint: Path | None, stop: StopRequest
) -> Session:
    sharded = settings.backend == "fsdp" and ranks.size > 1
    if settings.backend in ("fsdp", "ddp") and ranks.size == 1:
        log.info("There is only one process, so backend %s has nothing to share.", settings.backend)
    mesh = build_mesh(ranks, settings.fsdp_shard_size) if sharded else None
    root, loaded = assemble(settings, prepared.setup, ranks.device, mesh)
    scale = FLOAT16_LOSS_SCALE if root.model.dtype == torch.float16 else 1.0
    progress = Progress.load(checkpoint) if checkpoint else Progress(prepared.identity, loss_scale=scale)
    skips = SkipLog(folder, ranks.is_first, settings.max_skipped_share)
    if checkpoint:
        skips.keep_earlier()
    ranks.wait()
    skips.start()
    maker = prepared.maker
    runner = StepRunner(ranks, maker.collator, sharded, settings.loss_config.eot_loss_weight)
    validator = None
    if prepared.val_sets and settings.val_steps:
        collator = dataclasses.replace(maker.collator, passes=1)
        plain = dataclasses.replace(maker, collator=collator, augmentations=[], max_dropped_frames=0)
        batch_size = settings.val_batch_size or settings.batch_size
        validator = Validator(prepared.val_sets, plain, runner, batch_size, prepared.workers)
    reporter = None
    if ranks.is_first:
        run_folder.mark_started(folder, prepared.identity, settings)
        reporter = Reporter(settings, folder, progress.step)
    session = Session(
        settings=settings,
        folder=folder,
        root=root,
        runner=runner,
        maker=maker,
        mix=prepared.mix,
        steps=prepared.steps,
        workers=prepared.workers,
        validator=validator,
        progress=progress,
        skips=skips,
        reporter=reporter,
        stop=stop,
    )
    trained = sum(weight.numel() for weight in root.parameters() if weight.requires_grad)
    place = f"{ranks.size} {ranks.device.type} process(es)"
    log.info("Training %s weights for %d steps on %s, with %s backbones.", f"{trained:,}", session.steps, place, settings.data_type)
    if checkpoint:
        log.info("Resuming from %s.", checkpoint)
        saving.restore_weights(session, checkpoint)
    if prepared.mix and progress.step < prepared.steps:
        if plan := plan_cache(settings, root, maker, prepared.mix, prepared.steps, loaded):
            CacheFiller(plan, root.eval(), maker, ranks, prepared.workers).fill(lambda: stop.received)
            release_gathered(root)
            session.maker = dataclasses.replace(maker, cache=plan.cache)
    return session


def _carry_out(session: Session, prepared: Preparation, checkpoint: Path | None) -> int:
    progress, trainer = session.progress, UltravoxTrainer(session)
    if progress.step < session.steps and not any(session.ranks.gather(session.stop.received)):
        trainer.run(checkpoint)
    elif session.steps == 0:
        session.validate()
    if progress.step < session.steps:
        log.info("Stopped by SIGTERM at step %d, with no work lost. Continue with --resume.", progress.step)
        return STOPPED_STATUS
    trainer.save_model()
    if session.skips.rows:
        log.warning("%d row(s) could not be used. They are listed in %s.", len(session.skips.rows), session.skips.path)
    if progress.cut_replies:
        log.info("max_response_tokens cut %d of %d replies.", progress.cut_replies, progress.samples)
    log.info("Saved the model in %s.", session.folder)
    if prepared.eval_sets:
        score_final_model(session, prepared.eval_sets)
    return 0
