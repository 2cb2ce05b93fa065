"""Writes that survive a kill or a power cut: a file or folder is whole or absent."""

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import filelock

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


def locked(path: Path, wait_seconds: float = 0) -> filelock.AcquireReturnProxy:
    """No other command gets this lock until its block ends, or this process dies. The file keeps its content."""
    make_output_folder(path.parent)
    try:
        return filelock.FileLock(path).acquire(wait_seconds)
    except filelock.Timeout as error:
        raise InputError(f"Another command is using {path}. Wait for it, or choose another output.") from error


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
        free_gb = shutil.disk_usage(next(folder for folder in partial.parents if folder.exists())).free / 1e9
        if discard:
            remove(partial)
        if reason is None or isinstance(error, InputError):  # which is already explained
            raise
        raise InputError(
            f"Cannot write {str(partial).removesuffix(PARTIAL_SUFFIX)}: {reason} ({free_gb:.2f} GB free). "
            "What was saved before is whole. Make room, then run the command again (train with --resume)."
        ) from error
