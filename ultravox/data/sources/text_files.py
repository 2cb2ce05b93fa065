"""Opens manifests and transcripts, which may be gzipped, and reads them within the limit of a row."""

import contextlib
import gzip
import io
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ultravox.data.sources.records import MAX_ROW_BYTES
from ultravox.model.input_errors import InputError


def is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def file_version(path: str | Path) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns


def unzipped_name(path: Path) -> Path:
    """`rows.jsonl` for `rows.JSONL.gz`."""
    return Path(path.name.lower().removesuffix(".gz"))


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    try:
        with gzip.open(path) if is_gzipped(path) else path.open("rb") as stream:
            yield stream
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is not a whole gzip file: {error}.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def text_lines(path: Path, saved_as: str = "UTF-8") -> Iterator[str]:
    """Each line with its ending."""
    with open_bytes(path) as stream, io.TextIOWrapper(stream, "utf-8-sig", newline="") as text:
        try:
            for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_BYTES), ""), 1):
                if len(line) == MAX_ROW_BYTES:
                    raise InputError(f"{path}, line {number} is longer than {MAX_ROW_BYTES >> 20} MiB, a row's limit.")
                if line.count("\0") > 1 + len(line) // 4:  # UTF-16 with no byte-order mark
                    raise UnicodeError
                yield line
        except UnicodeError as error:
            raise InputError(f"{path} is not UTF-8 text. Save it as {saved_as}.") from error
