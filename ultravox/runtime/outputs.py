"""A command removes or replaces only what it can show that it wrote.

It works in a folder that carries its mark, and `publish` moves what is finished to names that are free. A report,
which the next command may replace, is recorded by its checksum.
"""

import contextlib
import hashlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from ultravox.model.input_errors import InputError
from ultravox.runtime.durable_files import explained_write_errors, flush_to_disk, locked, write_atomically

# In a work folder: what `publish` will move, and the journal that makes the folder outlast a failure.
STAGED, JOURNAL = "staged", "journal"
_PUBLISHING = "publishing"
_MARK = ".made-by-ultravox"
_REPORTS_FILE = ".ultravox-reports"


def work_folder(folder: Path, name: str) -> Path:
    return folder / f"{name}.ultravox-work"


def _is_free(path: Path) -> bool:
    return not os.path.lexists(path) or (path.is_dir() and not path.is_symlink() and not any(path.iterdir()))


def refuse_taken(*paths: Path) -> None:
    for path in paths:
        if not _is_free(path):
            raise InputError(f"{path} already exists, and is never overwritten. Move it, or choose another output.")


def _move_out(source: Path, folder: Path) -> None:
    """Folders go first, so that a manifest never names clips that are not yet there."""
    for entry in sorted(source.iterdir(), key=lambda entry: (entry.is_file(), entry.name)):
        refuse_taken(folder / entry.name)
        entry.rename(folder / entry.name)
    flush_to_disk(folder)


def publish(work: Path) -> None:
    """Moves all that is staged to beside the work folder. If a kill cuts this short, the next command finishes it."""
    staged, publishing = work / STAGED, work / _PUBLISHING
    refuse_taken(*(work.parent / entry.name for entry in staged.iterdir()))
    with explained_write_errors(work.parent):
        for path in (*staged.rglob("*"), staged):
            flush_to_disk(path)
        staged.rename(publishing)
        (work / JOURNAL).unlink(missing_ok=True)
        _move_out(publishing, work.parent)
        publishing.rename(staged)  # which is empty now


def _clear(work: Path) -> None:
    (work / JOURNAL).unlink(missing_ok=True)  # first, as it vouches for the rest
    for entry in work.iterdir():
        if entry.is_dir():
            shutil.rmtree(entry, ignore_errors=True)
        elif entry.name != _MARK:
            entry.unlink()


@contextlib.contextmanager
def workspace(folder: Path, name: str, wait_seconds: float = 0) -> Iterator[Path]:
    """A work folder in `folder`, which no other command uses meanwhile. It is removed unless it holds a journal."""
    work = work_folder(folder, name)
    if not os.path.isfile(work / _MARK):
        refuse_taken(work)
    with locked(work / _MARK, wait_seconds):
        if (work / _PUBLISHING).exists():
            _move_out(work / _PUBLISHING, folder)
        if (work / _PUBLISHING).exists() or not (work / JOURNAL).exists():
            _clear(work)
        try:
            with explained_write_errors(work):
                (work / STAGED).mkdir(exist_ok=True)
            yield work
        finally:
            if not ((work / JOURNAL).exists() or (work / _PUBLISHING).exists()):
                _clear(work)
                (work / _MARK).unlink()
                with contextlib.suppress(OSError):  # the next command may already have moved in
                    work.rmdir()


def _record_of(path: Path, content: bytes) -> bytes:
    return f"{hashlib.sha256(content).hexdigest()} {path.name}\n".encode()


def refuse_foreign_reports(*paths: Path) -> None:
    for path in paths:
        record = path.with_name(_REPORTS_FILE)
        if not (path.is_file() and record.is_file() and _record_of(path, path.read_bytes()) in record.read_bytes()):
            refuse_taken(path)


def write_report(path: Path, content: str | bytes) -> None:
    """Replaces an earlier report, unless that was edited since."""
    content = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    refuse_foreign_reports(path)
    with explained_write_errors(path), path.with_name(_REPORTS_FILE).open("ab") as record:
        record.write(_record_of(path, content))
    write_atomically(path, content)
