"""Loads the model that `infer`, `serve` and `demo` answer with, and reads what their flags say of every request."""

import dataclasses
import logging
import secrets
from pathlib import Path

import torch

from ultravox.engine.forward.runner import ModelRunner
from ultravox.engine.loading.loader import load_runner
from ultravox.model.audio.processor import UltravoxProcessor
from ultravox.model.chat.messages import Tool, read_tools
from ultravox.model.input_errors import InputError
from ultravox.model.listening.notes import read_hot_words
from ultravox.model.request import Options, Request
from ultravox.model.tool_limits import ToolLimits
from ultravox.model.weights.wandb_artifacts import local_source
from ultravox.runtime.hardware import choose_device, choose_dtype
from ultravox.serving.reply_settings import ReplySettings

log = logging.getLogger(__name__)


def load_model(source: str, device: str, data_type: str) -> tuple[ModelRunner, UltravoxProcessor]:
    source, place = local_source(source), choose_device(device)
    processor = UltravoxProcessor.from_pretrained(source)
    processor.config.dtype = choose_dtype(data_type, place, processor.config.needs_float32)
    return load_runner(processor.config, source, torch.device(place)), processor


def seed_of(*seeds: int | None) -> tuple[int]:
    """The first that is set, or else a random one."""
    return (next((seed % 2**64 for seed in seeds if seed is not None), secrets.randbits(62)),)


def _tools(given: str) -> list[Tool]:
    try:
        return read_tools(given if given.lstrip().startswith("[") else Path(given).expanduser().read_text("utf-8-sig"))
    except (OSError, UnicodeError) as error:
        raise InputError(f"--tools is neither a JSON list nor a file that can be read: {error}") from error


def open_model(settings: ReplySettings) -> tuple[ModelRunner, UltravoxProcessor, Request]:
    """The request has no turns, and is what others start from."""
    names = vars(settings).keys() & {field.name for field in dataclasses.fields(Options)}
    opening = Request(
        system_prompt=settings.system_prompt,
        tools=None if settings.tools is None else _tools(settings.tools),
        hot_words=read_hot_words("\n".join(settings.hot_words)),
        options=Options(**{name: vars(settings)[name] for name in names - {"seed"}}, seed=seed_of(settings.seed)),
    )
    runner, processor = load_model(settings.model, settings.device, settings.data_type)
    if opening.options.with_defaults(processor.config).hints:  # this also refuses what the model cannot do
        _ = runner.model.hint_decoder  # now, and not under the first request
    if settings.constrain and not (processor.config.default_tools if opening.tools is None else opening.tools):
        raise InputError("constrain holds calls to their tools' schemas, and there are none. Give --tools.")
    limits = ToolLimits.of(processor.config, settings.max_turns)
    limits.check(opening.tools)
    for limit in filter(None, [limits.on_turns, limits.on_results]):
        log.info(limit)
    return runner, processor, opening
