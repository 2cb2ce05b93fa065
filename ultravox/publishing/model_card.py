"""Writes an export's README.md from what its run recorded, with no local path."""

import json
import re
import shlex
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import yaml

from ultravox.model.audio.processor import UltravoxProcessor
from ultravox.model.carried_code import OLDEST_TRANSFORMERS
from ultravox.model.chat.messages import AUDIO_PLACEHOLDER, DEFAULT_PROMPT, parameters_by_name, without_breaks
from ultravox.model.input_errors import InputError
from ultravox.model.network.config import UltravoxConfig
from ultravox.model.request import Request, default_prompt, with_defaults
from ultravox.model.weights.backbones import backbones_of
from ultravox.model.weights.wandb_artifacts import local_source
from ultravox.publishing.comparing import Comparison
from ultravox.publishing.quantizing import keeps_the_model
from ultravox.publishing.runtimes import dropped_steering
from ultravox.publishing.serving_commands import request_command, server_command
from ultravox.publishing.settings import ExportSettings
from ultravox.runs.history import RESULTS_FILE
from ultravox.runs.records import recorded_settings, weight_keys

_RUN_LENGTH_KEYS = ("batch_size", "grad_accum_steps", "num_processes", "max_steps", "num_epochs")
_HUB_ID = re.compile(r"\w[\w.-]*/(?!.*\.[a-z]+$)[\w.-]+", re.IGNORECASE)  # unlike data/train.jsonl
_LINES = {"whisper": "its Whisper alone", "llm": "its LLM on the transcript", "cascade": "its Whisper, then its LLM"}


def _without_folders(value: Any) -> Any:
    """A path as its last part. Hub ids stay."""
    if isinstance(value, dict):
        return {key: _without_folders(item) for key, item in value.items() if item not in (None, [], {})}
    if isinstance(value, list):
        return [_without_folders(item) for item in value]
    if not isinstance(value, str) or (_HUB_ID.fullmatch(value) and not Path(value).parent.exists()):
        return value
    return value.rstrip("/").rpartition("/")[2]


def _cell(text: str) -> str:
    """As code, in which Markdown and HTML mean nothing."""
    return "`" + " ".join(text.split()).replace("`", "'").replace("|", "\\|") + "`"


def _score_rows(file: Path) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = []
    try:
        for name, own in json.loads(file.read_bytes()).items():
            lines = {"this model": own} | {_LINES[line]: one for line, one in own.get("references", {}).items()}
            for line, scores in lines.items():
                metric, method = next(iter(scores)), scores.get("normalizer") or scores["signature"]
                interval = " to ".join(f"{end:.4g}" for end in scores.get(f"{metric}_ci95", []))
                figures = (f"{scores[metric]:.4g}", interval, str(int(scores["samples"])))
                rows.append(
                    (_cell(_without_folders(name)), line, _cell(metric), *figures, _cell(_without_folders(method)))
                )
    except OSError as error:
        raise InputError(f"Cannot read the results file {file}: {error.strerror}.") from error
    except (ValueError, LookupError, TypeError, AttributeError, StopIteration) as error:
        raise InputError(f"{file} is not a results.json as `evaluate` writes it.") from error
    return rows


def card_scores(settings: ExportSettings, config: UltravoxConfig) -> list[tuple[str, ...]]:
    """The run's own scores hold only for an export that computes and decodes as the run did."""
    own = Path(local_source(settings.model[0])) / RESULTS_FILE
    decodes_alike = settings.format != "gguf" and not dropped_steering(config, settings.format)
    holds = decodes_alike and keeps_the_model(settings, config)
    if not settings.results:
        return _score_rows(own) if holds and own.is_file() else []
    rows = _score_rows(given := Path(settings.results).expanduser())
    if not holds and own.is_file() and own.read_bytes() == given.read_bytes():
        raise InputError(f"{given} holds the run's scores, and this export answers differently. Leave out --results.")
    return rows


def _stock_usage(processor: UltravoxProcessor) -> dict[str, Any]:
    """How the family's own processor is given the prompt that the model learnt."""
    config, markup = processor.config, processor.config.encoder.markup(processor.tokenizer)
    turns, tools = with_defaults(config, Request(waveforms=[np.zeros(0)]))
    text = without_breaks(processor.chat.render(turns, tools)).replace(
        AUDIO_PLACEHOLDER.join(markup.around), markup.token
    )
    clip = {"type": "audio", "path": "speech.wav"}
    parts = [clip if part["type"] == "audio" else part for part in markup.parts(turns[-1]["content"])]
    return {
        "class": config.encoder.class_name,
        "text": repr(text).replace("```", "``\\x60"),
        "messages": None
        if turns[-1]["content"] == DEFAULT_PROMPT
        else repr([{"role": "user", "content": parts}]).replace("```", "``\\x60"),
        "language": repr(config.encoder.language),
        "lead_end": markup.written_lead and markup.lead_end,
    }


def render_card(
    settings: ExportSettings, processor: UltravoxProcessor, packing: Any, scores: Any, comparison: Comparison | None
) -> str:
    """`processor` is the first model's as it was stored."""
    config = processor.config
    recorded, hints = recorded_settings(settings.model[0]), config.hint_config
    location = settings.push_to_hub or Path(settings.output_dir).expanduser().resolve().name
    keys = {*weight_keys(settings.model[0]), *_RUN_LENGTH_KEYS} - {"chat_template", "train_sets"}
    shown = {key: value for key, value in recorded.items() if key in keys}
    sources = [backbone.source for backbone in backbones_of(config)]
    on_hub = [source if source and not Path(source).is_dir() else None for source in sources]
    header = {"library_name": "gguf" if settings.format == "gguf" else "transformers", "tags": ["ultravox"]}
    header |= {"pipeline_tag": "audio-text-to-text", "base_model": list(dict.fromkeys(filter(None, on_hub)))}
    encoder, llm = (
        _cell(source) if source else f"a {config.audio_llm or backbone.config.model_type} model stored here"
        for source, backbone in zip(on_hub, backbones_of(config), strict=True)
    )
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), trim_blocks=True, keep_trailing_newline=True
    )
    return environment.get_template("model_card.md.jinja").render(
        header=yaml.safe_dump({key: value for key, value in header.items() if value}),
        encoder=encoder,
        llm=llm,
        export=settings,
        packing=packing,
        whisper=hints and ("the encoder stored here" if Path(hints.model).is_dir() else _cell(hints.model)),
        oldest_transformers=OLDEST_TRANSFORMERS,
        location=location,
        server=server_command(settings.format, Path(location).name, config),
        request=request_command(),
        config=config,
        stock=config.audio_llm and _stock_usage(processor),
        prompt=shlex.quote(default_prompt(config, 1).replace(AUDIO_PLACEHOLDER, "<__media__>").replace("```", "'''")),
        tools=[_cell(name) for name in parameters_by_name(config.default_tools)],
        data=[(_cell(_without_folders(one["name"])), one["weight"]) for one in recorded.get("train_sets", [])],
        settings=yaml.safe_dump(_without_folders(shown), sort_keys=False, default_flow_style=None)
        if recorded
        else None,
        scores=scores,
        dropped=dropped_steering(config, settings.format),
        comparison=comparison,
    )
