"""Carries out `export`: refuses what a format cannot hold, writes the folder, and uploads it."""

import contextlib
import gc
import logging
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch

from ultravox.model.audio.processor import UltravoxProcessor
from ultravox.model.input_errors import InputError
from ultravox.model.listening.needs import side_sources
from ultravox.model.network.config import DECODING_KEYS, UltravoxConfig
from ultravox.model.weights.backbones import check_quantizable
from ultravox.publishing import quantizing
from ultravox.publishing.check_clips import CheckClips, choose_clips
from ultravox.publishing.comparing import Comparison
from ultravox.publishing.folders import check_plain_whisper, store_whole, write_hf, write_vllm
from ultravox.publishing.gguf_files import check_gguf, write_gguf
from ultravox.publishing.hub_upload import claim_repository, upload
from ultravox.publishing.merging import check_averaging, load_as_stored, load_merged
from ultravox.publishing.model_card import check_section, render_card
from ultravox.publishing.remedies import remedy
from ultravox.publishing.self_check import SelfCheck, tell_result, warn_of_rounding
from ultravox.publishing.serving_commands import request_command, server_command
from ultravox.publishing.settings import ExportSettings
from ultravox.runtime.durable_files import explained_write_errors
from ultravox.runtime.outputs import STAGED, publish, refuse_taken, workspace

log = logging.getLogger(__name__)

_WRITERS = {"hf": write_hf, "vllm": write_vllm, "gguf": write_gguf}


def _write(
    settings: ExportSettings, processor: UltravoxProcessor, packing: Any, folder: Path, check: SelfCheck | None
) -> Comparison | None:
    rounded_away, is_gguf = 0.0, settings.format == "gguf"
    used_in: Any = torch.float16 if is_gguf else processor.config.dtype or torch.float32
    if quantizing.is_finished(settings, processor.config):
        model = load_as_stored(settings.model[0])
    else:
        (model, rounded_away), trained = load_merged(settings.model, used_in), processor.config.text_model_quantization
        quantizing.finish_weights(model, trained, packing)
        if trained or packing:
            store_whole(model, "text_model")
    _WRITERS[settings.format](model, processor, folder)
    comparison = check.of_gguf(model, processor) if check and is_gguf else None
    del model
    if check and not is_gguf:
        gc.collect()
        comparison = check.of_folder(folder)
    if not packing:
        warn_of_rounding(rounded_away, used_in, comparison)
    return comparison


def _check_format(settings: ExportSettings, processor: UltravoxProcessor, packing: Any) -> None:
    config = processor.config
    if packing:
        check_quantizable(config, packing["mode"])
    if settings.format == "vllm":
        check_plain_whisper(config, "vLLM")
    if settings.format == "gguf":
        check_gguf(processor, packing)
    for key, source in side_sources(config).items():
        if Path(source).is_dir():
            log.warning(
                "The export names the folder %s, and does not hold it. On another machine, set %s in config.json to "
                "a copy of it.",
                source,
                key,
            )
    if (own := [key for key in DECODING_KEYS if getattr(config, key)]) and settings.format != "hf":
        log.warning(
            "Neither vLLM nor llama.cpp applies this model's %s, so some replies may differ from `evaluate`'s.",
            " and ".join(own),
        )


def _clips_to_check(settings: ExportSettings, processor: UltravoxProcessor) -> CheckClips | None:
    if not quantizing.changes_weights(settings, processor.config):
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
    same_model = quantizing.keeps_the_model(settings, config)
    if settings.push_to_hub:
        settings.push_to_hub = claim_repository(settings.push_to_hub, settings.public)
    card = render_card(settings, config, packing, same_model and settings.format != "gguf")
    with contextlib.ExitStack() as stack:
        target = folder or Path(stack.enter_context(tempfile.TemporaryDirectory()), "export")
        work = stack.enter_context(workspace(target.parent, target.name))
        partial = work / STAGED / target.name
        check = SelfCheck.begin(settings.model[0], processor, clips) if clips else None
        gc.collect()
        with explained_write_errors(target):
            refuse_taken(target)  # a killed export may just have been finished
            partial.mkdir()
            if comparison := _write(settings, processor, packing, partial, check):
                tell_result(comparison, lambda: remedy(settings, config, packing))
                card += check_section(comparison)
            (partial / "README.md").write_text(card, encoding="utf-8")
            for file in partial.iterdir():
                shutil.copymode(partial / "README.md", file)  # safetensors writes files that only their owner can read
        # The folder gets its name last, so that the same command can be run again after a failed upload.
        if settings.push_to_hub:
            upload(partial, settings.push_to_hub, loads=settings.format != "gguf")
        if folder:
            publish(work)
            log.info("Wrote %s.", folder)
    if settings.format != "hf":
        location = str(folder) if folder else str(settings.push_to_hub) if settings.format == "vllm" else "."
        log.info(
            "To get `evaluate`'s reply to speech.wav, start the server and send it this request:\n%s\n%s",
            server_command(settings.format, location),
            request_command(),
        )
