"""Memory and start-up time at scale. These take minutes, so they run only with ULTRAVOX_TEST_LONG=1."""

import contextlib
import json
import os
import shutil
import time
from pathlib import Path

import psutil
import pytest

from tests import runs, tiny_models
from tests.recordings import manifest, spoken_rows
from tests.training import kills
from ultravox.training.checkpoints import sealing

pytestmark = pytest.mark.skipif(not os.environ.get("ULTRAVOX_TEST_LONG"), reason="ULTRAVOX_TEST_LONG is not set")


def status_mb(pid):
    lines = (line.split() for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return {words[0].rstrip(":"): int(words[1]) / 1024 for words in lines if words[-1] == "kB"}


def rank_peaks(words, log):
    """The largest rank's peak private memory (sampled every 5 ms) and peak resident memory, in MiB."""
    process, private, resident, ranks = kills.start(words, log), 0, 0, []
    while process.poll() is None:
        with contextlib.suppress(psutil.Error, OSError, KeyError):
            ranks = ranks if len(ranks) == 4 else psutil.Process(process.pid).children()
            for status in (status_mb(rank.pid) for rank in ranks):
                private = max(private, status["RssAnon"] + status["RssShmem"])
                resident = max(resident, status["VmHWM"])
        time.sleep(0.005)
    assert process.returncode == 0, log.read_text()
    return private, resident


def test_no_rank_of_four_needs_half_of_a_2_gb_llm(tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 32, "vocab_size": 16000}
    sizes |= {"num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 64, "initializer_range": 0.02}
    large, rows = tiny_models.save_llm(tmp_path / "llm", **sizes), manifest(tmp_path / "data", 4)
    megabytes = (tmp_path / "llm/model.safetensors").stat().st_size / 2**20
    keys = {"use_fsdp": True, "num_processes": 4, "batch_size": 1, "max_steps": 1, "save_steps": 1, "val_sets": rows}
    keys |= runs.KL | {"text_model_lora_config": {"r": 8}}
    tiny, big = (
        rank_peaks(runs.flags(tmp_path / f"run{index}", rows, text_model=llm, **keys), tmp_path / "log")
        for index, llm in enumerate((tiny_models.llm(), large))
    )
    shutil.rmtree(large)
    print(f"LLM {megabytes:.0f} MiB; (private, resident) {big} against {tiny} with a tiny LLM")
    assert "from 25.00% to 25.00% of the weights" in (tmp_path / "log").read_text()
    assert megabytes > 2000
    assert big[0] - tiny[0] < megabytes / 2


def first_step(words, folder):
    """The first logged line of a run, which is then stopped, and the seconds until then from the process's start."""
    began, before, log = time.monotonic(), kills.steps_logged(folder), folder.with_suffix(".log")
    process = kills.start(words, log)
    kills.wait_until(lambda: kills.steps_logged(folder) > before, process, log)
    seconds = time.monotonic() - began
    process.terminate()
    assert process.wait() == 143
    return json.loads((folder / "metrics.jsonl").read_text().splitlines()[before]), seconds


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_a_million_rows_start_and_resume_within_30_seconds_and_500_mb(suffix, tmp_path):
    rows, costs = [row | {"text": row["text"] + " yes no" * 20} for row in spoken_rows(tmp_path, 10)], {}
    lines = [json.dumps(row) if suffix == "jsonl" else ",".join(map(str, row.values())) for row in rows]
    for count in (100, 100_000, 1_000_000):
        header = "" if suffix == "jsonl" else "audio,text,duration\n"
        (tmp_path / f"{count}.{suffix}").write_text(header + ("\n".join(lines) + "\n") * (count // 10))
        words = runs.flags(tmp_path / str(count), tmp_path / f"{count}.{suffix}", max_steps=125_000, resume=True)
        line, seconds = first_step(words, tmp_path / str(count))
        costs[count] = round(seconds, 1), round(line["peak_memory_mb"])
    # Move the checkpoint to row 900,000, which no test can wait for.
    partial = next(tmp_path.glob("1000000/checkpoint-*")).rename(tmp_path / "1000000/checkpoint-112500.partial")
    (partial / sealing.CONTENTS_FILE).unlink()
    for name, key in (("progress.json", "step"), ("trainer_state.json", "global_step")):
        (partial / name).write_text(json.dumps(json.loads((partial / name).read_text()) | {key: 112_500}))
    sealing.seal(partial)
    line, seconds = first_step(words, tmp_path / "1000000")
    print(f"{suffix}: (seconds, MiB) by rows {costs}; resumed in {seconds:.1f} s")
    assert line["step"] == 112_501
    assert max(seconds, costs[1_000_000][0]) < 30
    assert costs[1_000_000][1] - costs[100][1] < 500e6 / 2**20


def test_memory_after_1000_steps_is_within_a_tenth_of_that_after_100(shared, tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 4, "head_dim": 32, "vocab_size": 8192}
    keys = {
        "text_model": tiny_models.save_llm(tmp_path / "llm", **sizes),
        "max_steps": 1000,
        "batch_size": 4,
        "lr": 1e-3,
    }
    result = runs.command("train", *runs.flags(tmp_path / "run", shared / "speech/an4/train.jsonl", **keys, **runs.KL))
    assert result.returncode == 0, result.stderr
    peaks = runs.figures(tmp_path / "run", "peak_memory_mb")
    print(f"{peaks[99]:.0f} MiB after 100 steps, {peaks[999]:.0f} MiB after 1,000")
    assert peaks[999] < 1.1 * peaks[99]
