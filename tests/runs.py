"""Runs `train` on tiny models, in this process or on real ranks."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

from tests import tiny_models
from tests.recordings import read_rows
from ultravox import api
from ultravox import train as train_command
from ultravox.cli.launcher import launch
from ultravox.cli.layered_settings import read_flags
from ultravox.training.setup.settings import TrainSettings

ROOT = Path(__file__).parents[1]
LORA = {"text_model_lora_config": {"r": 2}, "audio_model_lora_config": {"r": 2}}
KL = {"loss_config": {"loss_function": "kl"}}


def flags(output_dir, train_sets, **overrides):
    keys = {"output_dir": output_dir, "train_sets": train_sets, "data_type": "float32", "num_workers": 0}
    keys |= {"batch_size": 8, "max_steps": 4, "lr": 0.01, "save_steps": 0, "cache_max_gb": 0, "device": "cpu"}
    if "model_load_dir" not in overrides:
        keys |= {"text_model": tiny_models.llm(), "audio_model": tiny_models.encoder(), "projector_hidden_size": 32}
    words = []
    for key, value in (keys | overrides).items():
        words += [f"--{key}", json.dumps(value) if isinstance(value, dict | list) else str(value)]
    return words


def settings(words):
    return api.train_settings(read_flags(TrainSettings, words, "ultravox train", None))


def train(output_dir, train_sets, **overrides):
    train_command.main(flags(output_dir, train_sets, **overrides))
    return Path(output_dir)


def train_on_ranks(runs, count=2):
    """Several runs on one set of ranks, which take longer to start than to train."""
    launch([str(ROOT / "tests/rank_runs.py"), json.dumps(runs)], count)


def command(name, *arguments, **options):
    words = [sys.executable, "-m", f"ultravox.{name}", *map(str, arguments)]
    return subprocess.run(words, capture_output=True, text=True, timeout=1200, **options)


def figures(folder, key="loss"):
    return [line[key] for line in read_rows(Path(folder) / "metrics.jsonl") if key in line]


def logged_steps(folder):
    return [line["step"] for line in read_rows(Path(folder) / "metrics.jsonl") if "loss" in line]


def weights(folder):
    return load_file(Path(folder) / "model.safetensors")


def assert_same_bits(folder, other):
    ours, theirs = weights(folder), weights(other)
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if not torch.equal(ours[name], theirs[name])] == []


def cut_back(source, folder, step):
    """A copy of a run as it stood when it was killed just after a checkpoint."""
    shutil.copytree(source, folder)
    (folder / "model.safetensors").unlink()
    for checkpoint in folder.glob("checkpoint-*"):
        if int(checkpoint.name.split("-")[1]) > step:
            shutil.rmtree(checkpoint)
    return folder
