"""The checkpoints in a run folder: sealing, checking, finding the newest whole one, and pruning."""

import contextlib
import json
import logging
import re
import shutil
import zlib
from pathlib import Path

from ultravox.runtime.outputs import STAGED, work_folder

log = logging.getLogger(__name__)

CONTENTS_FILE = "contents.json"
CHECKPOINT, WARM_START = "checkpoint", "warm-start"
WORK_NAME = "train"
_BLOCK_BYTES = 1 << 22


def checkpoint_path(run_folder: Path, step: int, kind: str = CHECKPOINT) -> Path:
    return run_folder / f"{kind}-{step}"


def partial_path(run_folder: Path, step: int, kind: str = CHECKPOINT) -> Path:
    """Where a checkpoint is written, to be sealed and then published."""
    return checkpoint_path(work_folder(run_folder, WORK_NAME) / STAGED, step, kind).with_suffix(".partial")


def checkpoint_steps(run_folder: Path, kind: str = CHECKPOINT) -> list[int]:
    matches = (re.fullmatch(rf"{kind}-(\d+)", path.name) for path in run_folder.glob(f"{kind}-*"))
    return sorted(int(match[1]) for match in matches if match)


def checksum(file: Path) -> str:
    value = 0
    with file.open("rb") as stream:
        while block := stream.read(_BLOCK_BYTES):
            value = zlib.crc32(block, value)
    return f"{file.stat().st_size}:{value:08x}"


def seal(partial: Path) -> None:
    """Record every file's checksum, and give the folder its final name."""
    files = sorted(path for path in partial.rglob("*") if path.is_file())
    contents = {file.relative_to(partial).as_posix(): checksum(file) for file in files}
    (partial / CONTENTS_FILE).write_text(json.dumps(contents, indent=1))
    partial.rename(partial.with_suffix(""))


def find_damage(checkpoint: Path) -> str | None:
    try:
        contents = json.loads((checkpoint / CONTENTS_FILE).read_bytes())
    except (OSError, ValueError):
        return f"{CONTENTS_FILE} is missing or unreadable"
    for name, recorded in contents.items():
        if not (checkpoint / name).is_file():
            return f"{name} is missing"
        if checksum(checkpoint / name) != recorded:
            return f"{name} has changed"
    return None


def newest_whole(run_folder: Path, kind: str = CHECKPOINT) -> tuple[Path | None, list[Path]]:
    """The newest whole checkpoint, and the damaged ones that are newer."""
    damaged: list[Path] = []
    for step in reversed(checkpoint_steps(run_folder, kind)):
        checkpoint = checkpoint_path(run_folder, step, kind)
        if (damage := find_damage(checkpoint)) is None:
            return checkpoint, damaged
        log.warning("%s is damaged (%s), so it is not used.", checkpoint, damage)
        damaged.append(checkpoint)
    return None, damaged


def set_aside(checkpoint: Path) -> None:
    """Keep a damaged checkpoint, as its weights may still be of use, under a name that the run will not need."""
    copies = len(list(checkpoint.parent.glob(f"damaged-{checkpoint.name}.*")))
    checkpoint.rename(checkpoint.with_name(f"damaged-{checkpoint.name}.{copies + 1}"))


def remove(checkpoint: Path) -> None:
    """Only if it holds nothing but the files that it lists."""
    with contextlib.suppress(OSError, ValueError):
        files = {path.relative_to(checkpoint).as_posix() for path in checkpoint.rglob("*") if not path.is_dir()}
        listed = {CONTENTS_FILE, *json.loads((checkpoint / CONTENTS_FILE).read_bytes())}
        if files <= listed and not checkpoint.is_symlink():
            # Moved first, so that a kill cannot leave half of it under a checkpoint's name.
            shutil.rmtree(checkpoint.rename(work_folder(checkpoint.parent, WORK_NAME) / checkpoint.name))
    if checkpoint.exists():
        log.info("%s is kept, as it holds files that the run did not write.", checkpoint)


def prune(run_folder: Path, keep: int, best_step: int | None, kind: str = CHECKPOINT) -> None:
    for step in checkpoint_steps(run_folder, kind)[:-keep] if keep else []:
        if step != best_step:
            remove(checkpoint_path(run_folder, step, kind))
