"""The run that `train` makes when it is given no config file, backbone or data."""

import json
import shlex
from pathlib import Path
from typing import Any

from ultravox.cli.layered_settings import over_files
from ultravox.cli.yaml_files import merge
from ultravox.data.settings import CORPUS
from ultravox.training.setup.original_keys import in_our_keys

_OWN_RUN_KEYS = ("config_path", "text_model", "audio_model", "model_load_dir", "train_sets")
_SHOWN_SENTENCES = 8

DEMO_SETTINGS: dict[str, Any] = {
    "exp_name": "demo",
    "text_model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "audio_model": "openai/whisper-tiny",
    "projector_hidden_size": 1024,
    "train_sets": [str(CORPUS / "train.jsonl")],
    "val_sets": [str(CORPUS / "validation.jsonl")],
    "eval_sets": [str(CORPUS / "test.jsonl")],
    "max_dropped_frames": 7,
    "alignment_config": {"steps": 0.5, "weight": 0.3},
    "batch_size": 8,
    "num_epochs": 3,
    "lr": 2e-3,
    "lr_warmup_steps": 10,
    "lr_scheduler": "cosine_with_min_lr",
    "lr_scheduler_kwargs": {"min_lr_rate": 0.1},
    "eval_max_tokens": 16,
}


def asks_for_demo(keys: dict[str, Any]) -> bool:
    return not any(key in keys for key in _OWN_RUN_KEYS)


def with_demo_defaults(keys: dict[str, Any]) -> dict[str, Any]:
    """`keys` over their files or, if they name no run of their own, over the demo's."""
    return merge(DEMO_SETTINGS if asks_for_demo(keys) else {}, in_our_keys(over_files(keys)))


def describe_result(folder: Path) -> str:
    rows = [json.loads(line) for line in (folder / "predictions.jsonl").read_text(encoding="utf-8").splitlines()]
    scores, model = next(iter(json.loads((folder / "results.json").read_bytes()).values())), shlex.quote(str(folder))
    shown = "".join(f"  said:  {row['reference']}\n  wrote: {row['prediction']}\n\n" for row in rows[:_SHOWN_SENTENCES])
    return (
        f"\nSentences that the model never heard:\n\n{shown}"
        f"WER on all {scores['samples']}: {scores['wer_raw']:.1%}\n\n"
        "The model knows only the demo's few dozen words, in three synthetic voices. With .venv active:\n"
        f"  Try a file:  ultravox infer --model {model} --audio {shlex.quote(str(CORPUS / 'example.opus'))}\n"
        "  Train on your own recordings (see docs/data.md):\n"
        "               ultravox train --config_path configs/small.yaml --train_sets my/train.jsonl"
    )
