"""What every data source gives: numbered rows of named values."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

# A row of a manifest is text and paths. One past this size is a broken file, and is refused before it is parsed.
MAX_ROW_BYTES = 1 << 20
AUDIO_COLUMNS = ("audio", "audio_filepath", "file_name", "file_names", "path", "audio_path", "filename", "file")
TEXT_COLUMNS = ("text", "sentence", "transcript", "transcription", "txt")
_CHARACTERS_PER_SECOND = 15


@dataclass(frozen=True)
class Record:
    """One row. `line` counts a text file's lines, or else rows, from 1. `problem` says why it is unreadable."""

    values: dict[str, Any]
    file: str
    line: int
    folder: Path | None = None
    problem: str | None = None


class Source(Protocol):
    # True if rows are cheap to read only in the order that `order` gives.
    is_stream: bool
    # Changes when the rows do, so that a resumed run can tell.
    fingerprint: str

    def __len__(self) -> int: ...

    def record(self, index: int) -> Record: ...

    def metadata(self, index: int) -> dict[str, Any]:
        """A row's values, of which embedded audio may be left out."""
        ...


def column_name(name: Any) -> str:
    return str(name).strip().lower()


def estimated_seconds(values: dict[str, Any]) -> float:
    """A row's length from its metadata alone. It only balances work, so a guess will do."""
    values = {column_name(name): value for name, value in values.items()}
    try:
        if values.get("end"):
            return float(values["end"]) - float(values.get("start") or 0)
        return float(values["duration"])
    except (KeyError, TypeError, ValueError):
        text = next((values[name] for name in TEXT_COLUMNS if values.get(name)), "")
        return max(len(str(text)) / _CHARACTERS_PER_SECOND, 1.0)
