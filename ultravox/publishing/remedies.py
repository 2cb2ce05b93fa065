"""The commands that mend an export which failed its check."""

import json
import shlex
from pathlib import Path
from typing import Any

from ultravox.model.network.config import UltravoxConfig
from ultravox.model.weights.lora_adapters import has_lora
from ultravox.model.weights.quantized_layers import INTEGERS
from ultravox.publishing.comparing import MOST_DIVERGENCE, Comparison
from ultravox.publishing.quantizing import Quantization, rounds_as_trained
from ultravox.publishing.runtimes import dropped_steering
from ultravox.publishing.settings import ExportSettings
from ultravox.runs.records import recorded_settings


def _training(recipe: str, start: str, recorded: dict[str, Any], folder: str, *flags: object) -> list[object]:
    """The recipes beside this file are links into configs/, so that an installed package has them too."""
    sets = [
        one["name"] if one["weight"] == 1 else json.dumps({key: one[key] for key in ("name", "weight")})
        for one in recorded.get("train_sets", [])
    ]
    entries = [json.dumps(entry) for entry in recorded.get("data_sets", [])]
    words = ["train", "--config_path", Path(__file__).with_name(recipe).resolve(), "--model_load_dir", start, *flags]
    words += ["--train_sets", *(sets or ["YOUR_TRAINING_DATA"]), *(["--data_sets", *entries] if entries else [])]
    return [*words, "--output_dir", folder]


def remedy(
    settings: ExportSettings, config: UltravoxConfig, packing: Quantization | None, comparison: Comparison
) -> str:
    """`config` is the first source's."""
    if comparison.divergence <= MOST_DIVERGENCE:  # the weights are sound, so it failed for its steering
        keys = dropped_steering(config, settings.format)
        flags = [word for key in keys for word in (f"--{key}", "false" if key == "constrain" else "0")]
        scoring = shlex.join(["ultravox", "evaluate", "--model", settings.model[0], *flags, "--eval_sets", "YOUR_DATA"])
        return (
            f"These replies depend on {' and '.join(keys)}, which neither vLLM nor llama.cpp applies. Use --format hf "
            f"and `ultravox serve`, or first see how good the model is without that: `{scoring}`."
        )
    own, sources = config.text_model_quantization, settings.model
    needs_padding = settings.format == "gguf" and not config.pad_audio_to_30s
    needs_qad = packing is not None and (needs_padding or len(sources) > 1 or not rounds_as_trained(own, packing))
    if not (needs_padding or needs_qad):
        if len(sources) > 1:
            return "A mean is useful only for checkpoints of one run, or runs from one start. Export one of them."
        if settings.format == "gguf":
            return "The model may need more steps with configs/pad_for_gguf.yaml; see docs/export.md."
        return "Hand on the run folder, which keeps the adapters apart."
    if own and own["mode"] == INTEGERS:
        return "This model was packed already. Export the run that it came from."
    stem, recorded = settings.output_dir.rstrip("/") or "export", recorded_settings(sources[0])
    commands: list[list[object]] = []

    def merged(models: list[str], folder: str) -> str:
        commands.append(["export", "--model", *models, "--output_dir", folder])
        return folder

    adapted = has_lora(config.text_model_lora_config) or has_lora(config.audio_model_lora_config)
    model = merged(sources, f"{stem}-merged") if adapted or own or len(sources) > 1 else sources[0]
    if needs_padding:
        commands.append(_training("pad_for_gguf.yaml", model, recorded, f"{stem}-padded"))
        model = merged([f"{stem}-padded"], f"{stem}-padded-merged") if needs_qad else f"{stem}-padded"
    if packing and needs_qad:
        flags = [word for key in ("bits", "group_size") for word in (f"--quantization_config.{key}", packing[key])]
        commands.append(_training("qad_small.yaml", model, recorded, f"{stem}-qad", *flags))
        model = f"{stem}-qad"
    last: list[object] = ["export", "--model", model, "--format", settings.format]
    last += ["--quantize", f"int{packing['bits']}"] if packing else []
    commands.append([*last, "--output_dir", f"{stem}-mended"])
    cures = ["training on padded clips"] * needs_padding + ["quantization-aware distillation (QAD)"] * needs_qad
    lines = "".join(f"\n  {shlex.join(['ultravox', *map(str, words)])}" for words in commands)
    return f"Mend it by {', then '.join(cures)}:{lines}"
