"""Writes that survive a kill or a power cut: a file or folder is whole or absent."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

import filelock

from ultravox.model.input_errors import InputError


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


def write_atomically(path: Path, content: str | bytes) -> None:
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")  # a name that is nobody else's
    with explained_write_errors(path):
        try:
            partial.write_bytes(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
            flush_to_disk(partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def locked(path: Path, wait_seconds: float = 0) -> filelock.AcquireReturnProxy:
    """No other command gets this lock until its block ends, or this process dies. The file keeps its content."""
    make_output_folder(path.parent)
    with explained_write_errors(path):
        try:
            return filelock.FileLock(path).acquire(wait_seconds)
        except filelock.Timeout as error:
            raise InputError(f"Another command is using {path}. Wait for it, or choose another output.") from error


@contextlib.contextmanager
def explained_write_errors(path: Path) -> Iterator[None]:
    """Turn a failed write into one message."""
    try:
        yield
    except BaseException as error:  # torch's CheckpointException is not an Exception
        # The tokenizer's and torch's writers raise their own types, with the system's reason only in the text.
        reasons = ("No space left on device", "Disk quota exceeded", "File too large", "file write failed")
        reason = next((reason for reason in reasons if reason in str(error)), getattr(error, "strerror", None))
        if reason is None or isinstance(error, InputError):  # which is already explained
            raise
        nearest = next(place for place in (path, *path.absolute().parents) if os.path.exists(place))
        free_gb = shutil.disk_usage(nearest).free / 1e9
        raise InputError(
            f"Cannot write {path}: {reason} ({free_gb:.2f} GB free). "
            "What was saved before is whole. Make room, then run the command again (train with --resume)."
        ) from error
