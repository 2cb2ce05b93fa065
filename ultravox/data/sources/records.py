"""What every data source gives: numbered rows of named values."""

import abc
import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ultravox.data.clips import AUDIO_SUFFIXES

# A row of a manifest is text and paths. One past this size is a broken file, and is refused before it is parsed.
MAX_ROW_BYTES = 1 << 20
AUDIO_COLUMNS = (
    *("audio", "audios", "audio_filepath", "file_name", "file_names", "path", "audio_path", "filename", "file"),
    *("audio_file", "wav"),
)
TEXT_COLUMNS = ("text", "sentence", "transcript", "transcription", "txt")
_CHARACTERS_PER_SECOND = 15
_LONGEST_GUESS_SECONDS = 1e6


@dataclass(frozen=True)
class Record:
    """One row. `line` counts a text file's lines, or else rows, from 1. `problem` says why it is unreadable.

    A source that makes the row's columns itself names the `layout` that it read. A sheet has no null, so in a row that
    `is_from_sheet` a blank cell is a missing value.
    """

    values: dict[str, Any]
    file: str
    line: int
    folder: Path | None = None
    problem: str | None = None
    layout: str | None = None
    is_from_sheet: bool = False


class Source(abc.ABC):
    # True if rows are cheap to read only in the order that `order` gives.
    is_stream = False
    size: int
    # Changes when the rows do, so that a resumed run can tell.
    fingerprint: str

    @abc.abstractmethod
    def record(self, index: int) -> Record: ...

    def metadata(self, index: int) -> dict[str, Any]:
        """A row's values, of which embedded audio may be left out."""
        return self.record(index).values

    def audio_paths(self, rows: int) -> Iterator[tuple[str, str]]:
        """Each text in the first `rows` rows that ends as an audio file's name does, after its manifest's folder.

        No row is interpreted, so that a million take seconds.
        """
        for record in map(self.record, range(rows)):
            yield from ((str(record.folder), path) for path in paths_in_json(json.dumps(record.values, default=str)))

    def order(self, rows: int, seed: tuple[int, ...] | None) -> Any:
        """Gives the index at each position of one pass over the first `rows` rows. With no seed, nothing moves."""
        return np.random.default_rng(seed).permutation(rows) if seed else range(rows)


def paths_in_json(text: str) -> list[str]:
    found = [part for part in text.split('"') if "." in part and part.lower().endswith(AUDIO_SUFFIXES)]
    try:
        return [json.loads(f'"{path}"') for path in found] if "\\" in text else found
    except ValueError:  # a broken row
        return found


def column_name(name: Any) -> str:
    return "_".join(str(name).lower().replace("-", " ").split())


def is_present(value: Any) -> bool:
    return value is not None and not (isinstance(value, str | list) and len(value) == 0)


def is_true(mark: Any) -> bool:
    """A sheet holds a mark as text, and NeMo's may be a reason."""
    return bool(mark) and str(mark).strip().lower() not in ("", "0", "false", "no")


def estimated_seconds(values: dict[str, Any]) -> float:
    """A row's length from its metadata alone. It only balances work, so a guess will do."""
    values = {column_name(name): value for name, value in values.items()}
    with contextlib.suppress(KeyError, TypeError, ValueError, OverflowError):
        end, start = values.get("end"), values.get("start") or 0
        seconds = float(end) - float(start) if end else float(values["duration"])
        if 0 <= seconds < _LONGEST_GUESS_SECONDS:
            return seconds
    text = next((values[name] for name in TEXT_COLUMNS if values.get(name)), "")
    return max(len(str(text)) / _CHARACTERS_PER_SECOND, 1.0)
