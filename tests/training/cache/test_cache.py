import errno
import os
from pathlib import Path

import pytest
import soundfile

from tests import runs, tiny_models
from tests.recordings import manifest, noise, read_rows, write_rows
from ultravox.engine.forward.runner import ModelRunner
from ultravox.training.objectives.root import TrainingRoot


@pytest.fixture
def train(tmp_path):
    rows, count = manifest(tmp_path / "data", 8), iter(range(100))

    def run(**options):
        keys = runs.KL | {"cache_dir": tmp_path / "cache", "cache_max_gb": 1, "max_steps": 2, "max_dropped_frames": 7}
        return runs.figures(runs.train(tmp_path / f"run{next(count)}", rows, **keys | options))

    return run


def entries(tmp_path):
    return sorted(tmp_path.glob("cache/frozen/*/*"))


def test_a_full_cache_runs_neither_encoder_nor_teacher(train, monkeypatch):
    first = train()
    monkeypatch.delattr(ModelRunner, "encode")
    monkeypatch.delattr(TrainingRoot, "teach")
    assert train() == first


@pytest.mark.parametrize("change", ["clip", "prompt", "backbone", "latency", "augmentation", "dtype", "loaded"])
def test_a_changed_input_never_meets_a_stale_entry(change, train, tmp_path):
    options = {"text_model": tiny_models.save_llm(tmp_path / "llm")}
    before, rows = train(**options), tmp_path / "data/rows.jsonl"
    if change == "clip":
        soundfile.write(tmp_path / "data/3.wav", noise(soundfile.info(tmp_path / "data/3.wav").frames), 16000)
    if change == "prompt":
        write_rows(rows, [row | {"prompt": "go <|audio|>"} for row in read_rows(rows)])
    if change == "backbone":
        tiny_models.save_llm(tmp_path / "llm", seed=1)
    if change == "loaded":
        tuned = {key: {"unfreeze_layers": ["layers.0"]} for key in runs.LORA}
        options["model_load_dir"] = runs.train(tmp_path / "tuned", str(rows), **options, **tuned)
    options |= {
        "latency": {"audio_latency_block_size": 4},
        "augmentation": {"train_augmentations": [{"name": "gain", "gain_db": -20}]},
        "dtype": {"data_type": "bfloat16"},
    }.get(change, {})
    count, after = len(entries(tmp_path)), train(**options)
    assert len(entries(tmp_path)) > count
    assert after != pytest.approx(before, abs=1e-6)
    assert after == pytest.approx(train(**options, cache_max_gb=0), abs=0.02 if change == "dtype" else 1e-5)


def test_damaged_and_missing_entries_are_rebuilt_to_the_same_bits(train, tmp_path):
    first, files = train(), entries(tmp_path)
    contents = [file.read_bytes() for file in files]
    files[0].unlink()
    files[-1].write_bytes(contents[-1][:-10])
    files[3].write_bytes(contents[3][:-20] + bytes([contents[3][-20] ^ 1]) + contents[3][-19:])  # inside a tensor
    assert train() == first
    assert [file.read_bytes() for file in files] == contents


def test_the_cache_stays_under_its_limit_by_dropping_old_entries(train, tmp_path):
    train()
    old = entries(tmp_path)
    limit = 1.5 * sum(file.stat().st_size for file in old)
    train(cache_max_gb=limit / 1e9, audio_latency_block_size=4)
    assert sum(file.stat().st_size for file in entries(tmp_path)) <= limit
    assert len(set(entries(tmp_path)) - set(old)) == 8


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"max_steps": 1}, "only once"),
        ({"train_augmentations": ["white_noise"]}, "augmentation is random"),
        ({"audio_model_lora_config": {"r": 2}}, "the encoder trains"),
        ({"cache_max_gb": 1e-9}, "cache_max_gb or the disk has less"),
    ],
)
def test_the_cache_says_why_it_is_off(options, reason, train, tmp_path, log):
    train(**options, loss_config={"loss_function": "ce"})
    assert reason in log.text
    assert not entries(tmp_path)


def test_variants_of_a_clip_come_round_in_turn_and_are_cached(train, tmp_path, monkeypatch):
    keys = {"train_augmentations": ["white_noise", "speed"], "augmentation_variants": 2, "max_steps": 4, "lr": 0}
    keys |= {"max_dropped_frames": 0, "loss_config": {"loss_function": "ce"}}
    live, cached = train(**keys, cache_max_gb=0), train(**keys)
    assert cached == pytest.approx(live, abs=1e-5) and len(entries(tmp_path)) == 16
    assert live[2:] == pytest.approx(live[:2], abs=1e-5) and live[0] != pytest.approx(live[1], abs=1e-4)
    assert train(**keys, seed=1) == pytest.approx(train(**keys, seed=1, cache_max_gb=0), abs=1e-5)
    monkeypatch.delattr(ModelRunner, "encode")
    assert train(**keys) == cached


@pytest.mark.parametrize("filled", [False, True])
def test_a_read_only_cache_gets_one_message_and_is_still_read(filled, train, tmp_path, monkeypatch, log):
    wanted = train(cache_max_gb=int(filled))
    (tmp_path / "cache/frozen").mkdir(parents=True, exist_ok=True)
    before = entries(tmp_path)

    def read_only(change):  # permissions would not bind root
        def refuse(path, *arguments, **options):
            if Path(path).is_relative_to(tmp_path / "cache"):
                raise OSError(errno.EROFS, os.strerror(errno.EROFS))
            return change(path, *arguments, **options)

        return refuse

    for owner, name in ((os, "utime"), (Path, "write_bytes"), (Path, "unlink")):
        monkeypatch.setattr(owner, name, read_only(getattr(owner, name)))
    assert train() == pytest.approx(wanted, abs=1e-5)
    assert log.text.count("Read-only file system") == 1 and entries(tmp_path) == before


def test_a_full_cache_disk_gets_one_message(train, tmp_path, monkeypatch, log):
    write = Path.write_bytes
    monkeypatch.setattr(
        Path, "write_bytes", lambda path, content: write(Path("/dev/full") if "frozen" in path.parts else path, content)
    )
    assert train() == pytest.approx(train(cache_max_gb=0), abs=1e-5)
    assert log.text.count("No space left") == 1 and not entries(tmp_path)
