"""Carries out `export`: refuses what a format cannot hold, writes the folder, and uploads it."""

import contextlib
import logging
import shutil
import tempfile
from pathlib import Path
from typing import Any

from ultravox.model.input_errors import InputError
from ultravox.model.ultravox_config import UltravoxConfig
from ultravox.model.ultravox_processing import UltravoxProcessor
from ultravox.publishing import quantizing
from ultravox.publishing.folders import check_plain_whisper, store_whole, write_hf, write_vllm
from ultravox.publishing.gguf_files import check_gguf, write_gguf
from ultravox.publishing.hub_upload import claim_repository, upload
from ultravox.publishing.merging import check_averaging, load_as_stored, load_merged
from ultravox.publishing.model_card import render_card
from ultravox.publishing.settings import ExportSettings
from ultravox.runtime.durable_files import PARTIAL_SUFFIX, explained_write_errors, flush_to_disk, open_locked, remove
from ultravox.training.setup.quantization import check_quantizable

log = logging.getLogger(__name__)

_WRITERS = {"hf": write_hf, "vllm": write_vllm, "gguf": write_gguf}


def _write(settings: ExportSettings, processor: UltravoxProcessor, packing: Any, folder: Path) -> None:
    if quantizing.is_finished(settings, processor.config):
        model = load_as_stored(settings.model[0])
    else:
        model, trained = load_merged(settings.model), processor.config.text_model_quantization
        quantizing.finish_weights(model, trained, packing)
        if trained or packing:
            store_whole(model, "text_model")
    _WRITERS[settings.format](model, processor, folder)


def export(settings: ExportSettings) -> None:
    folder = Path(settings.output_dir).expanduser().resolve() if settings.output_dir else None
    if folder and (folder.is_file() or (folder.exists() and any(folder.iterdir()))):
        raise InputError(f"{folder} is not empty, and is never overwritten. Choose another output_dir.")
    if folder and folder.is_mount():
        raise InputError(f"{folder} is a mount point, which an export cannot replace. Name a new folder inside it.")
    check_averaging(settings.model, [UltravoxConfig.read(source) for source in settings.model])
    processor = UltravoxProcessor.from_pretrained(settings.model[0])
    config, packing = processor.config, quantizing.wanted_packing(settings, processor.config)
    if packing:
        check_quantizable(config, packing["mode"])
    if settings.format == "vllm":
        check_plain_whisper(config, "vLLM")
    if settings.format == "gguf":
        check_gguf(processor, packing)
    if config.loop_guard_tokens and settings.format != "hf":
        log.warning("This model's loop_guard_tokens applies only in transformers, so replies may loop elsewhere.")
    own = [
        key for key in ("default_prompt", "default_system_prompt", "default_tools", "constrain") if getattr(config, key)
    ]
    if own and settings.format != "hf":
        log.warning(
            "Only the transformers pipeline applies this model's %s. Elsewhere, send them with each request.",
            ", ".join(own),
        )
    same_model = quantizing.keeps_the_model(settings, config)
    if settings.push_to_hub:
        settings.push_to_hub = claim_repository(settings.push_to_hub, settings.public)
    card = render_card(settings, config, packing, same_model and settings.format != "gguf")
    with contextlib.ExitStack() as stack:
        target = folder or Path(stack.enter_context(tempfile.TemporaryDirectory()), "export")
        partial = target.with_name(target.name + PARTIAL_SUFFIX)
        # Only with the lock is a partial folder known to be a killed export's.
        lock = partial.with_name(partial.name + "-lock")
        stack.enter_context(open_locked(lock))
        stack.callback(remove, lock)
        remove(partial)
        stack.callback(remove, partial)
        with explained_write_errors(partial):
            partial.mkdir(parents=True)
            _write(settings, processor, packing, partial)
            (partial / "README.md").write_text(card, encoding="utf-8")
            for file in partial.iterdir():
                shutil.copymode(partial / "README.md", file)  # safetensors writes files that only their owner can read
                flush_to_disk(file)
        # The folder gets its name last, so that the same command can be run again after a failed upload.
        if settings.push_to_hub:
            upload(partial, settings.push_to_hub, loads=settings.format != "gguf")
        if folder:
            partial.replace(folder)
            log.info("Wrote %s.", folder)
