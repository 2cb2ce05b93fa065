"""One process, accumulation, DDP and FSDP train the same model."""

import os
import socket
import subprocess
import sys

import pytest
import torch

from tests import runs
from tests.exports import answer_without_this_package
from tests.recordings import read_rows, spoken_rows, write_rows
from ultravox.cli.launcher import launch

VARIANTS = {"projector": {}, "lora": runs.LORA, "lora_kl": runs.LORA | runs.KL}
FSDP, DDP = {"use_fsdp": True, "batch_size": 4}, {"backend": "ddp", "batch_size": 4}
FULL = {key: {"unfreeze_layers": [".*"]} for key in runs.LORA} | {"lr": 1e-3}


def common(varied_rows):
    return {"max_steps": 10, "val_sets": varied_rows, "val_steps": 5, "max_dropped_frames": 7, "lr": 3e-3}


@pytest.fixture(scope="module")
def ranked(rows, varied_rows, tmp_path_factory):
    folder, shared = tmp_path_factory.mktemp("ranks"), common(varied_rows)
    odd = spoken_rows(folder / "odd", 7)
    odd[2]["audio"], odd[5]["text"] = "absent.wav", None
    odd_rows = write_rows(folder / "odd/rows.jsonl", odd)
    uneven = {"max_steps": 0, "num_epochs": 2, "max_skipped_share": 0.5, "batch_size": 1, "val_sets": odd_rows}
    plans = [
        runs.flags(folder / f"{backend}-{name}", rows, **shared, **options, **keys)
        for backend, keys in (("fsdp", FSDP), ("ddp", DDP))
        for name, options in VARIANTS.items()
    ]
    plans += [
        runs.flags(folder / f"odd-{name}", odd_rows, **uneven, backend=name, **runs.KL) for name in ("fsdp", "ddp")
    ]
    plans += [runs.flags(folder / "passes", rows, **shared, **runs.LORA, **DDP, max_batch_tokens=30, num_workers=1)]
    plans += [runs.flags(folder / "bf16", rows, **FSDP, **FULL, **runs.KL, data_type="bfloat16")]
    runs.train_on_ranks(plans)
    return folder, odd_rows, uneven


def assert_same_training(folder, reference, start):
    for key in ("loss", "val_loss"):
        assert runs.figures(folder, key) == pytest.approx(runs.figures(reference, key), abs=1e-4)
    assert runs.figures(folder, "samples") == runs.figures(reference, "samples")
    ours, theirs, first = runs.weights(folder), runs.weights(reference), runs.weights(start)
    assert ours.keys() == theirs.keys()
    for name in ours:
        assert (ours[name] - theirs[name]).norm() <= 0.01 * (theirs[name] - first[name]).norm() > 0, name


@pytest.mark.parametrize("name", VARIANTS)
def test_every_way_to_split_a_batch_trains_the_same_model(name, ranked, rows, varied_rows, tmp_path):
    options = common(varied_rows) | VARIANTS[name]
    start = runs.train(tmp_path / "start", rows, **options, do_train=False)
    single = runs.train(tmp_path / "single", rows, **options)
    assert len(runs.figures(single, "val_loss")) == 3
    assert runs.figures(start, "val_loss") == runs.figures(single, "val_loss")[:1]
    others = [
        ranked[0] / f"fsdp-{name}",
        ranked[0] / f"ddp-{name}",
        *([ranked[0] / "passes"] if name == "lora" else []),
    ]
    for batch in (4, 1):
        others.append(runs.train(tmp_path / str(batch), rows, **options, batch_size=batch, grad_accum_steps=8 // batch))
    for other in others:
        assert_same_training(other, single, start)


@pytest.mark.parametrize("backend", ["fsdp", "ddp"])
def test_seven_rows_with_two_dropped_keep_two_ranks_in_step(backend, ranked, tmp_path):
    folder, odd_rows, uneven = ranked
    single = runs.train(tmp_path, odd_rows, **uneven | {"batch_size": 2}, **runs.KL)
    for key in ("loss", "val_loss"):
        assert runs.figures(folder / f"odd-{backend}", key) == pytest.approx(runs.figures(single, key), abs=1e-4)
    assert runs.figures(folder / f"odd-{backend}", "samples")[-1] == 10
    assert sorted(row["line"] for row in read_rows(folder / f"odd-{backend}/skipped.jsonl")) == [3, 6]


def test_full_fine_tuning_in_bfloat16_follows_one_process(ranked, rows, tmp_path):
    single = runs.train(tmp_path, rows, **FULL, **runs.KL, data_type="bfloat16")
    assert runs.figures(ranked[0] / "bf16") == pytest.approx(runs.figures(single), rel=0.03)
    assert not any("teacher" in name for name in runs.weights(ranked[0] / "bf16"))


def test_a_sharded_run_saves_no_frozen_tensor_and_answers_without_this_package(ranked, rows, tmp_path):
    folder = ranked[0] / "fsdp-lora_kl"
    assert all("lora_" in name or name.startswith("multi_modal_projector") for name in runs.weights(folder))
    assert answer_without_this_package(folder, rows.replace("rows.jsonl", "0.wav"), tmp_path)


def test_ranks_hold_shards_and_every_slice_is_saved(rows, tmp_path):
    words = runs.flags(tmp_path, rows, **FSDP, **runs.LORA)
    launch([str(runs.ROOT / "tests/training/rank_constants.py"), *words], 2)
    for name, tensor in runs.weights(tmp_path).items():
        half = -(-len(tensor) // 2)
        assert (tensor[:half] == 1).all() and (tensor[half:] == 2).all(), name


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def start_launchers(kind, words):
    port, target = free_port(), ["-m", "ultravox.train", *words]
    if kind == "torchrun":
        place = ["--nnodes", "2", "--nproc_per_node", "2", "--master_addr", "127.0.0.1", "--master_port", port]
        return [([sys.executable, "-m", "torch.distributed.run", *place, "--node_rank", n, *target], {}) for n in "01"]
    if kind == "accelerate":
        place = ["--multi_gpu", "--num_processes", "2", "--main_process_ip", "127.0.0.1", "--main_process_port", port]
        return [([sys.executable, "-m", "accelerate.commands.launch", *place, *target], {})]
    step = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "2", "SLURM_LOCALID": "0", "MASTER_PORT": port}
    return [([sys.executable, *target], step | {"SLURM_PROCID": n, "MASTER_ADDR": "127.0.0.1"}) for n in "01"]


@pytest.mark.parametrize(("kind", "layout"), [("torchrun", (2, 2)), ("accelerate", (1, 2)), ("slurm", (1, 2))])
def test_launchers_join_over_loopback(kind, layout, rows, tmp_path):
    options = runs.LORA | {"save_steps": 2}
    words = runs.flags(tmp_path / "ranks", rows, use_fsdp=True, batch_size=8 // (layout[0] * layout[1]), **options)
    with (tmp_path / "log").open("w") as log:
        launchers = [
            subprocess.Popen(command, env=os.environ | variables, stderr=log, stdout=log)
            for command, variables in start_launchers(kind, words)
        ]
        try:
            statuses = [launcher.wait(300) for launcher in launchers]
        finally:
            for launcher in launchers:
                launcher.kill()
    assert set(statuses) == {0}, (tmp_path / "log").read_text()
    assert "{} replica(s), each sharded over {}".format(*layout) in (tmp_path / "log").read_text()
    single = runs.train(tmp_path / "single", rows, **options)
    assert runs.figures(tmp_path / "ranks") == pytest.approx(runs.figures(single), abs=1e-4)
    torch.testing.assert_close(runs.weights(tmp_path / "ranks"), runs.weights(single), atol=1e-3, rtol=0)
