"""Writes that survive a kill or a power cut: a file or folder is whole or absent."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from ultravox.model.input_errors import InputError

PARTIAL_SUFFIX = ".partial"


def make_output_folder(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot use output_dir {folder}: {error.strerror}.") from error
    if not os.access(folder, os.W_OK):
        raise InputError(f"Cannot use output_dir {folder}: it is not writable.")
    return folder


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, text: str | Iterable[str]) -> None:
    partial = path.with_name(path.name + PARTIAL_SUFFIX)
    with explained_write_errors(partial):
        with partial.open("w", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines([text] if isinstance(text, str) else text)
        flush_to_disk(partial)
        partial.replace(path)


def open_locked(path: Path) -> BinaryIO:
    """For reading and appending. No other command can open it so until it is closed, or this process dies."""
    with explained_write_errors(path, discard=False):
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a+b")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError as error:
        file.close()
        raise InputError(f"Another command is writing {path}. Wait for it, or choose another output.") from error
    return file


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def explained_write_errors(partial: Path, discard: bool = True) -> Iterator[None]:
    """Turn a failed write into one message, and give back the space that it took."""
    try:
        yield
    except BaseException as error:  # torch's CheckpointException is not an Exception
        # The tokenizer's and torch's writers raise their own types, with the system's reason only in the text.
        reasons = ("No space left on device", "Disk quota exceeded", "File too large", "file write failed")
        reason = next((reason for reason in reasons if reason in str(error)), getattr(error, "strerror", None))
        if reason is None:
            raise
        if isinstance(error, InputError):  # already explained, for a part of this
            if discard:
                remove(partial)
            raise
        free_gb = shutil.disk_usage(next(folder for folder in partial.parents if folder.exists())).free / 1e9
        if discard:
            remove(partial)
        raise InputError(
            f"Cannot write {str(partial).removesuffix(PARTIAL_SUFFIX)}: {reason} ({free_gb:.2f} GB free). "
            "What was saved before is whole. Make room, then run the command again (train with --resume)."
        ) from error
