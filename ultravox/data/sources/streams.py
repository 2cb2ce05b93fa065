"""Data that is read in order: Hub data sets, and WebDataset tar shards.

Each shard's rows are counted once, so any row has an address. A rank can then read exactly its own part of a pass,
a failed read can start again at the same row, and resuming needs no saved state.
"""

import concurrent.futures
import hashlib
import itertools
import json
import logging
import os
import tarfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import fsspec
import numpy as np
import pyarrow.parquet

from ultravox.data.clips import AUDIO_SUFFIXES
from ultravox.data.sources.arrow import file_fingerprint, rows_of
from ultravox.data.sources.hub import RateLimited, within_rate_limit
from ultravox.data.sources.records import Record, Source
from ultravox.model.chat.json_text import parse_json
from ultravox.model.input_errors import InputError, first_line
from ultravox.runtime.progress import tracked

log = logging.getLogger(__name__)

Result = TypeVar("Result")

# Rows held at once, and so the reach of shuffling within a shard.
BLOCK_ROWS = 256
RETRY_WAITS_SECONDS = (0, 1, 5, 30, 120)
_COUNTING_THREADS = 16
_PROBLEM = "__problem__"


def _with_retries(read: Callable[[], Result], file: str) -> Result:
    # A local file that cannot be read will not mend itself.
    waits = list(RETRY_WAITS_SECONDS if "://" in file else RETRY_WAITS_SECONDS[:2])
    while True:
        try:
            return within_rate_limit(read, file)
        except Exception as error:  # each transport and format raises its own types
            if isinstance(error, RateLimited):
                raise
            if not waits:
                reason = first_line(error)
                raise InputError(f"Cannot read {file}: {reason}. A run can continue with --resume.") from error
            log.warning("Reading %s failed (%s). Trying again in %d s.", file, first_line(error), waits[0])
        time.sleep(waits.pop(0))


def _tar_rows(file: str) -> Iterator[dict[str, Any]]:
    """Members that share a name up to its first dot are one row. `datasets` would need FFmpeg to read them."""
    with fsspec.open(file) as raw, tarfile.open(fileobj=raw, mode="r|*") as archive:
        members = (member for member in archive if member.isfile() and not Path(member.name).name.startswith("."))
        for _, group in itertools.groupby(members, lambda m: (Path(m.name).parent, Path(m.name).name.split(".")[0])):
            row: dict[str, Any] = {}
            for member in group:
                content = archive.extractfile(member).read()  # type: ignore[union-attr]
                field, suffix = Path(member.name).name.partition(".")[2], Path(member.name).suffix.lower()
                try:
                    if suffix in AUDIO_SUFFIXES:
                        row["audio"] = {"bytes": content, "path": member.name}
                    elif suffix == ".json":
                        row = {**parse_json(content), **row}
                    elif suffix == ".txt":
                        row[field.removesuffix(".txt")] = content.decode("utf-8-sig") or None
                except (ValueError, TypeError) as error:
                    row[_PROBLEM] = f"{member.name} cannot be read: {error}."
            archive.members.clear()  # type: ignore[attr-defined]
            yield row


def _parquet_rows(file: str, start: int) -> Iterator[dict[str, Any]]:
    with fsspec.open(file) as raw:
        table = pyarrow.parquet.ParquetFile(raw)
        for group in range(table.num_row_groups):
            rows = table.metadata.row_group(group).num_rows
            if start < rows:
                batches = table.iter_batches(64, row_groups=[group], use_threads=False)
                yield from itertools.islice((row for batch in batches for row in rows_of(batch)), start, None)
            start = max(start - rows, 0)


def _is_parquet(file: str) -> bool:
    return file.lower().endswith(".parquet")


def _rows(file: str, start: int) -> Iterator[dict[str, Any]]:
    return _parquet_rows(file, start) if _is_parquet(file) else itertools.islice(_tar_rows(file), start, None)


def _count_rows(file: str) -> int:
    if not _is_parquet(file):
        return sum(1 for _ in _tar_rows(file))
    with fsspec.open(file) as raw:
        return pyarrow.parquet.read_metadata(raw).num_rows


def _fingerprint(files: list[str]) -> str:
    # A Hub file's address holds its commit.
    names = [file if "://" in file else file_fingerprint([Path(file)]) for file in files]
    return hashlib.sha256(json.dumps(names).encode()).hexdigest()


def shard_sizes(files: list[str], cache_folder: Path, fingerprint: str | None = None) -> list[int]:
    note = cache_folder / "row_counts" / f"{fingerprint or _fingerprint(files)}.json"
    if note.is_file():
        return json.loads(note.read_bytes())
    log.info("Counting the rows of %d shard(s), once.", len(files))
    with concurrent.futures.ThreadPoolExecutor(_COUNTING_THREADS) as pool:
        counts = pool.map(lambda file: _with_retries(lambda: _count_rows(file), file), files)
        sizes = list(tracked(counts, "Counting rows", len(files), "shard"))
    try:
        note.parent.mkdir(parents=True, exist_ok=True)
        partial = note.with_suffix(f".{time.time_ns()}")
        partial.write_text(json.dumps(sizes))
        partial.replace(note)
    except OSError as error:
        log.warning("The counts cannot be kept in %s (%s), so each run counts again.", cache_folder, error.strerror)
    return sizes


class StreamOrder:
    """Shuffles shards, and rows within blocks, so that neighbouring positions are read together."""

    def __init__(self, shard_sizes: list[int], seed: tuple[int, ...] | None) -> None:
        self._sizes, self._seed = shard_sizes, seed
        self._first_rows = np.cumsum([0, *shard_sizes])
        self._shards = np.random.default_rng(seed).permutation(len(shard_sizes)) if seed else range(len(shard_sizes))
        self._first_positions = np.cumsum([0, *(shard_sizes[shard] for shard in self._shards)])

    def __getitem__(self, position: int) -> int:
        place = int(np.searchsorted(self._first_positions, position, side="right")) - 1
        shard = int(self._shards[place])
        block, offset = divmod(position - int(self._first_positions[place]), BLOCK_ROWS)
        if self._seed:
            rows = min(BLOCK_ROWS, self._sizes[shard] - block * BLOCK_ROWS)
            offset = int(np.random.default_rng([*self._seed, shard, block]).permutation(rows)[offset])
        return int(self._first_rows[shard]) + block * BLOCK_ROWS + offset


class Stream(Source):
    def __init__(self, files: list[str], cache_folder: Path, sizes: list[int] | None = None) -> None:
        self.files, self.fingerprint = files, _fingerprint(files)
        self.sizes = sizes or shard_sizes(files, cache_folder, self.fingerprint)
        self._first_rows = np.cumsum([0, *self.sizes])
        self.size = sum(self.sizes)
        # One block's worth is kept whole, and then shuffles like any table.
        self.is_stream = self.size > BLOCK_ROWS
        self._blocks: dict[tuple[int, int], list[dict[str, Any]]] = {}
        # The process that opened it, the shard and block that it has come to, and its rows.
        self._reader: tuple[int, int, int, Iterator[dict[str, Any]]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_reader": None}

    def order(self, rows: int, seed: tuple[int, ...] | None) -> Any:
        if not self.is_stream:
            return super().order(rows, seed)
        return StreamOrder(np.diff(self._first_rows.clip(max=rows)).tolist(), seed)

    def _read_block(self, shard: int, block: int) -> list[dict[str, Any]]:
        reader, self._reader, start = self._reader, None, block * BLOCK_ROWS
        # A forked process shares an open file's position with its parent, so it opens its own.
        rows = reader[3] if reader and reader[:3] == (os.getpid(), shard, block) else _rows(self.files[shard], start)
        read = list(itertools.islice(rows, BLOCK_ROWS))
        if len(read) != min(BLOCK_ROWS, self.sizes[shard] - start):
            raise OSError(f"it does not hold the {self.sizes[shard]} rows that were counted")
        self._reader = os.getpid(), shard, block + 1, rows
        return read

    def record(self, index: int) -> Record:
        shard = int(np.searchsorted(self._first_rows, index, side="right")) - 1
        file, row = self.files[shard], index - int(self._first_rows[shard])
        block, offset = divmod(row, BLOCK_ROWS)
        if (shard, block) not in self._blocks:
            if self.is_stream:
                self._blocks.clear()
            self._blocks[shard, block] = _with_retries(lambda: self._read_block(shard, block), file)
        values = self._blocks[shard, block][offset]
        return Record(values, file, row + 1, None if "://" in file else Path(file).parent, values.get(_PROBLEM))
