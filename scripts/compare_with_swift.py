"""Times `train` and ms-swift back to back, on the same qwen2_audio model, batches, LoRA and dtype, on a CPU.

    python scripts/compare_with_swift.py MANIFEST --swift ENVIRONMENT --folder NEW_FOLDER

docs/finetuning.md says how to make ms-swift's environment. Rows of like lengths share a batch, which suits its padding.
"""

import argparse
import contextlib
import json
import os
import random
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import soundfile

from ultravox.model.audio.waveforms import SAMPLE_RATE, read_audio
from ultravox.model.chat.messages import AUDIO_PLACEHOLDER, DEFAULT_PROMPT

TARGETS, RANK, ALPHA, RATE = ["q_proj", "k_proj", "v_proj", "o_proj"], 16, 32, 2e-4

# ms-swift would also learn the line break after a reply's end, which generation never reaches.
PLUGIN = 'from swift.template import TEMPLATE_MAPPING\nTEMPLATE_MAPPING["qwen2_audio"].suffix = ["<|im_end|>"]\n'


@dataclass(frozen=True)
class Watched:
    """Each step's line of the log with the time at which it came, and the peak memory of all the processes."""

    steps: list[tuple[float, dict[str, Any]]]
    peak_mib: float


def write_rows(manifest: Path, folder: Path, count: int, batch: int) -> None:
    """As WAV files, which ms-swift reads fastest."""
    draws, rows = random.Random(0), [json.loads(line) for line in manifest.read_text().splitlines()]
    rows = sorted(draws.sample(rows, count), key=lambda row: row["duration"])
    batches = [rows[start : start + batch] for start in range(0, count, batch)]
    draws.shuffle(batches)
    with (folder / "ours.jsonl").open("w") as ours, (folder / "theirs.jsonl").open("w") as theirs:
        for place, row in enumerate(row for own in batches for row in own):
            soundfile.write(
                clip := str(folder / f"{place}.wav"), read_audio(manifest.parent / row["audio"]), SAMPLE_RATE
            )
            print(json.dumps({"audio": clip, "text": row["text"]}), file=ours)
            turns = {"user": DEFAULT_PROMPT.replace(AUDIO_PLACEHOLDER, "<audio>"), "assistant": row["text"]}
            messages = [{"role": role, "content": content} for role, content in turns.items()]
            print(json.dumps({"audios": [clip], "messages": messages}), file=theirs)


def watch(command: list[Any], keys: dict[str, Any], log: Path) -> Watched:
    words = [*command, *(word for key, value in keys.items() for word in (f"--{key}", value))]
    steps, peak = list[tuple[float, dict[str, Any]]](), 0
    with log.parent.with_suffix(".log").open("w") as output:
        process = psutil.Popen(list(map(str, words)), stdout=output, stderr=output, env=os.environ | {"USE_HF": "1"})
        for tick in range(sys.maxsize):
            status, lines = process.poll(), log.read_text().split("\n")[:-1] if log.exists() else []
            logged = [line for line in map(json.loads, lines) if "loss" in line]
            steps += [(time.monotonic(), line) for line in logged[len(steps) :]]
            if status is not None:
                break
            with contextlib.suppress(psutil.NoSuchProcess):
                if tick % 10 == 0:  # shared pages count once
                    peak = max(peak, sum(one.memory_full_info().pss for one in [process, *process.children(True)]))
            time.sleep(0.1)
    if status:
        sys.exit(f"It failed. See {output.name}.")
    return Watched(steps, peak / 2**20)


def time_swift(given: argparse.Namespace) -> tuple[float, ...]:
    keys = {
        "model": given.folder / "model",
        "dataset": given.folder / "theirs.jsonl",
        "output_dir": given.folder / "swift",
    }
    keys |= {"model_type": "qwen2_audio", "template": "qwen2_audio", "check_model": "false", "use_cpu": "true"}
    keys |= {"attn_impl": "sdpa", "gradient_checkpointing": "false", "vit_gradient_checkpointing": "false"}
    keys |= {"target_regex": rf"language_model.*\.({'|'.join(TARGETS)})", "modules_to_save": "multi_modal_projector"}
    keys |= {
        "lora_rank": RANK,
        "lora_alpha": ALPHA,
        "lora_dropout": 0,
        "learning_rate": RATE,
        "optim": "adamw_torch_fused",
    }
    keys |= {"torch_dtype": given.data_type, "bf16": given.data_type == "bfloat16", "fp16": "false"}
    keys |= {"per_device_train_batch_size": given.batch_size, "gradient_accumulation_steps": 1, "num_train_epochs": 2}
    keys |= {
        "dataset_shuffle": "false",
        "train_dataloader_shuffle": "false",
        "dataloader_num_workers": given.swift_workers,
    }
    keys["external_plugins"] = given.folder / "same_labels.py"
    (given.folder / "same_labels.py").write_text(PLUGIN)
    keys |= {"save_strategy": "no", "logging_steps": 1, "report_to": "none", "add_version": "false"}
    run = watch([given.swift / "bin/python", "-m", "swift.cli.sft"], keys, given.folder / "swift/logging.jsonl")
    times, epoch = [at for at, _ in run.steps], given.rows // given.batch_size
    # Its start and its first step are left out, in its favour.
    first = (given.rows - given.batch_size) / (times[epoch - 1] - times[0])
    return run.steps[0][1]["loss"], first, given.rows / (times[-1] - times[epoch - 1]), run.peak_mib


def time_ours(given: argparse.Namespace) -> tuple[float, ...]:
    keys = {"model_load_dir": given.folder / "model", "train_sets": given.folder / "ours.jsonl", "device": "cpu"}
    keys |= {"text_model_lora_config": json.dumps({"r": RANK, "lora_alpha": ALPHA, "target_modules": TARGETS})}
    keys |= {"lr": RATE, "data_type": given.data_type, "batch_size": given.batch_size, "num_epochs": 2}
    keys |= {"train_dataset_args.shuffle": "false", "save_steps": 0, "logging_steps": 1, "torch_compile": given.compile}
    keys |= {"cache_dir": given.folder / "cache", "output_dir": given.folder / "ours"}
    run = watch([sys.executable, "-m", "ultravox", "train"], keys, given.folder / "ours/metrics.jsonl")
    # These seconds include filling the cache.
    seconds = [line["seconds"] - line.get("compile_seconds", 0) for _, line in run.steps]
    first = seconds[given.rows // given.batch_size - 1]
    return run.steps[0][1]["loss"], given.rows / first, given.rows / (seconds[-1] - first), run.peak_mib


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path, help="JSON lines with audio, text and duration")
    parser.add_argument("--swift", type=Path, required=True, help="the virtual environment that has ms-swift")
    parser.add_argument("--folder", type=lambda name: Path(name).resolve(), required=True)
    parser.add_argument("--rows", type=int, default=192, help="a multiple of the batch size")
    parser.add_argument("--batch_size", type=int, default=8)
    parser.add_argument("--data_type", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--swift_workers", type=int, default=1)
    parser.add_argument("--compile", action="store_true", help="compile our layers, and leave that time out")
    given = parser.parse_args()
    given.folder.mkdir(parents=True)
    assembler = Path(__file__).with_name("assemble_audio_llm.py")
    subprocess.run([given.swift / "bin/python", assembler, "qwen2_audio", given.folder / "model"], check=True)
    write_rows(given.manifest, given.folder, given.rows, given.batch_size)
    theirs, ours = time_swift(given), time_ours(given)
    print(f"{'':26}{'ms-swift':>10}{'ultravox':>10}{'ratio':>8}")
    names = ("Loss at step 1", "Samples/s, first epoch", "Samples/s, second epoch", "Peak memory, MiB")
    for name, other, own in zip(names, theirs, ours, strict=True):
        print(f"{name:26}{other:10.5g}{own:10.5g}{own / other:8.2f}")


if __name__ == "__main__":
    main()
