"""A source together with the templates and limits under which a run uses it."""

import dataclasses
import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass

from ultravox.data.settings import SetEntry
from ultravox.data.sources.records import Record, Source


@dataclass(frozen=True)
class Row:
    """One use of a record, with all that a worker needs to prepare it. `seed` differs by row and by pass."""

    record: Record
    entry: SetEntry
    loss_function: str
    max_seconds: float
    seed: tuple[int, ...]
    pass_number: int = 0


@dataclass(frozen=True)
class SkippedRow:
    set: str
    file: str
    line: int
    reason: str

    @classmethod
    def of(cls, row: Row, error: Exception) -> "SkippedRow":
        return cls(row.entry.name, row.record.file, row.record.line, str(error))

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}: {self.reason}"


@dataclass(frozen=True)
class DataSet:
    """Uses the first `size` rows of `source`."""

    entry: SetEntry
    source: Source
    size: int
    weight: float
    loss_function: str
    max_seconds: float

    def row(self, index: int, seed: tuple[int, ...] = (), pass_number: int = 0) -> Row:
        record = self.source.record(index)
        return Row(record, self.entry, self.loss_function, self.max_seconds, (*seed, index), pass_number)

    def identity(self) -> str:
        """Changes whenever the rows or their templates do."""
        templates = dataclasses.asdict(dataclasses.replace(self.entry, name="", path=None, eval_config=None))
        del templates["text_only"]  # so that a stopped run can be resumed with its set declared
        described = json.dumps([self.source.fingerprint, templates], sort_keys=True, default=str)
        digest = hashlib.sha256(described.encode()).hexdigest()[:12]
        return f"{self.size} rows with checksum {digest}, weight {self.weight:g}, {self.loss_function}"

    def spread(self, count: int) -> Iterator[Row]:
        """Up to `count` rows: spread evenly, or from the start of a stream."""
        count = min(count, self.size)
        return (self.row(index if self.source.is_stream else index * self.size // count) for index in range(count))

    def sample(self, count: int) -> list[Row]:
        return list(self.spread(count))
