"""Carries out `export`: refuses what a format cannot hold, writes the folder, and uploads it."""

import contextlib
import functools
import gc
import logging
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch

from ultravox.model.audio.processor import UltravoxProcessor
from ultravox.model.input_errors import InputError
from ultravox.model.network.config import UltravoxConfig
from ultravox.model.weights.backbones import check_quantizable
from ultravox.publishing import quantizing
from ultravox.publishing.check_clips import CheckClips, choose_clips
from ultravox.publishing.comparing import Comparison
from ultravox.publishing.folders import check_vllm, store_whole, write_hf, write_vllm
from ultravox.publishing.gguf_files import check_gguf, write_gguf
from ultravox.publishing.hub_upload import claim_repository, upload
from ultravox.publishing.merging import check_averaging, load_as_stored, load_merged
from ultravox.publishing.model_card import card_scores, render_card
from ultravox.publishing.remedies import remedy
from ultravox.publishing.runtimes import loaded_dtype, runs_our_code
from ultravox.publishing.self_check import SelfCheck, give_verdict
from ultravox.publishing.serving_commands import request_command, server_command
from ultravox.publishing.settings import ExportSettings
from ultravox.publishing.stock_folders import check_stock, write_stock
from ultravox.runtime.durable_files import explained_write_errors
from ultravox.runtime.outputs import STAGED, publish, refuse_taken, workspace

log = logging.getLogger(__name__)

_WRITERS = {"hf": write_hf, "vllm": write_vllm, "gguf": write_gguf}
_MOST_ROUNDED_AWAY = 0.05


def _write(
    settings: ExportSettings, processor: UltravoxProcessor, packing: Any, folder: Path, check: SelfCheck | None
) -> Comparison | None:
    config, is_gguf = processor.config, settings.format == "gguf"
    if quantizing.is_finished(settings, config):
        model = load_as_stored(settings.model[0])
    else:
        model, rounded_away = load_merged(settings.model, loaded_dtype(config, settings.format))
        trained = config.text_model_quantization
        quantizing.finish_weights(model, trained, packing)
        if (trained or packing) and not config.audio_llm:
            store_whole(model, "text_model")
        if rounded_away > _MOST_ROUNDED_AWAY and quantizing.rounds_as_trained(trained, packing):
            log.info("16 bits would lose %.0f%% of the adapters' change, so this runs in float32.", 100 * rounded_away)
            config.needs_float32 = model.config.needs_float32 = True
            model.compute_dtype = torch.float32
    if config.audio_llm:
        write_stock(model, folder, settings.format)
    else:
        _WRITERS[settings.format](model, processor, folder)
    comparison = check.of_gguf(model, processor) if check and is_gguf else None
    del model
    if check and not is_gguf:
        gc.collect()
        comparison = check.of_folder(folder)
    return comparison


def _check_format(settings: ExportSettings, processor: UltravoxProcessor, packing: Any) -> None:
    config = processor.config
    if config.audio_llm:
        check_stock(settings, config)
        return
    if packing:
        check_quantizable(config, packing["mode"])
    if settings.format == "vllm":
        check_vllm(config)
    if settings.format == "gguf":
        check_gguf(processor, packing)


def _clips_to_check(settings: ExportSettings, processor: UltravoxProcessor) -> CheckClips | None:
    if runs_our_code(processor.config, settings.format) and not quantizing.changes_weights(settings, processor.config):
        log.info("The weights are the source's own, so their replies are not checked.")
        return None
    return choose_clips(settings, processor) if settings.check_samples else None


def export(settings: ExportSettings) -> None:
    folder = Path(settings.output_dir).expanduser().resolve() if settings.output_dir else None
    if folder and (folder.is_file() or (folder.exists() and any(folder.iterdir()))):
        raise InputError(f"{folder} is not empty, and is never overwritten. Choose another output_dir.")
    if folder and folder.is_mount():
        raise InputError(f"{folder} is a mount point, which an export cannot replace. Name a new folder inside it.")
    check_averaging(settings.model, [UltravoxConfig.read(source) for source in settings.model])
    processor = UltravoxProcessor.from_pretrained(settings.model[0])
    config, packing = processor.config, quantizing.wanted_packing(settings, processor.config)
    _check_format(settings, processor, packing)
    clips = _clips_to_check(settings, processor)
    scores = card_scores(settings, config)
    if settings.push_to_hub:
        settings.push_to_hub = claim_repository(settings.push_to_hub, settings.public)
    with contextlib.ExitStack() as stack:
        target = folder or Path(stack.enter_context(tempfile.TemporaryDirectory()), "export")
        work = stack.enter_context(workspace(target.parent, target.name))
        partial = work / STAGED / target.name
        check = SelfCheck.begin(settings.model[0], processor, clips, settings.format) if clips else None
        gc.collect()
        with explained_write_errors(target):
            refuse_taken(target)  # a killed export may just have been finished
            partial.mkdir()
            if comparison := _write(settings, processor, packing, partial, check):
                give_verdict(comparison, functools.partial(remedy, settings, config, packing), settings.keep_failed)
            card = render_card(settings, processor, packing, scores, comparison)
            (partial / "README.md").write_text(card, encoding="utf-8")
            for file in filter(Path.is_file, partial.rglob("*")):
                shutil.copymode(partial / "README.md", file)  # safetensors writes files that only their owner can read
        # The folder gets its name last, so that the same command can be run again after a failed upload.
        if settings.push_to_hub:
            upload(partial, settings.push_to_hub, loads=settings.format != "gguf" and not config.audio_llm)
        if folder:
            publish(work)
            log.info("Wrote %s.", folder)
    if settings.format != "hf" and not config.audio_llm:
        location = str(folder) if folder else "DOWNLOADED_FOLDER"
        log.info(
            "To get `evaluate`'s reply to speech.wav, start the server and send it this request:\n%s\n%s",
            server_command(settings.format, location, config),
            request_command(),
        )
