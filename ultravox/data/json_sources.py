"""JSON Lines and JSON manifests."""

import codecs
import hashlib
import json
import os
from array import array
from pathlib import Path
from typing import Any

from ultravox.data.records import MAX_ROW_BYTES, Record
from ultravox.model.input_errors import InputError

_MAX_JSON_BYTES = 256 << 20


def _as_record(row: Any, path: Path, line: int) -> Record:
    if isinstance(row, dict):
        return Record(row, str(path), line, path.parent)
    return Record({}, str(path), line, problem="The row is not a JSON object.")


def _parse(text: bytes) -> Any:
    # Decimals stay text, so that a transcript written as 1.50 is not read back as 1.5.
    return json.loads(text, parse_float=WrittenNumber)


class WrittenNumber(float):
    """A float that remembers how it was written."""

    written: str

    def __new__(cls, written: str) -> "WrittenNumber":
        number = super().__new__(cls, written)
        number.written = str(written)
        return number

    def __str__(self) -> str:
        return self.written


class JsonLines:
    """Holds only where each line starts, and parses a row when asked: rows may differ in shape, or be broken."""

    is_stream = False

    def __init__(self, path: Path) -> None:
        self.path = path
        self._starts, self._sizes, self._lines = array("q"), array("q"), array("q")
        digest, offset = hashlib.sha256(), 0
        with path.open("rb") as stream:
            if stream.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
                raise InputError(f"{path} is UTF-16. Save it as UTF-8.")
            stream.seek(0)
            for number, line in enumerate(stream, 1):
                if content := line.removeprefix(codecs.BOM_UTF8).strip():
                    self._starts.append(offset)
                    self._sizes.append(len(line))
                    self._lines.append(number)
                    digest.update(content)
                offset += len(line)
        self.fingerprint = digest.hexdigest()
        self._stamp = self._stamp_of(path.stat())

    @staticmethod
    def _stamp_of(status: os.stat_result) -> tuple[int, int]:
        return status.st_size, status.st_mtime_ns

    def __len__(self) -> int:
        return len(self._starts)

    def record(self, index: int) -> Record:
        line = self._lines[index]
        if self._sizes[index] > MAX_ROW_BYTES:
            return Record({}, str(self.path), line, problem=f"The row is larger than {MAX_ROW_BYTES >> 20} MiB.")
        with self.path.open("rb") as stream:
            if self._stamp_of(os.fstat(stream.fileno())) != self._stamp:
                raise InputError(f"{self.path} changed while it was in use. Restore it, then continue with --resume.")
            stream.seek(self._starts[index])
            text = stream.read(self._sizes[index])
        try:
            return _as_record(_parse(text), self.path, line)
        except UnicodeDecodeError:
            return Record({}, str(self.path), line, problem="The row is not UTF-8. Save the file as UTF-8.")
        except (ValueError, RecursionError) as error:
            return Record({}, str(self.path), line, problem=f"The row is not valid JSON: {error}.")

    def metadata(self, index: int) -> dict[str, Any]:
        return self.record(index).values


class JsonArray:
    is_stream = False

    def __init__(self, path: Path) -> None:
        self.path = path
        if path.stat().st_size > _MAX_JSON_BYTES:
            raise InputError(f"{path} is a JSON array over {_MAX_JSON_BYTES >> 20} MiB. Write it as JSON Lines.")
        content = path.read_bytes()
        self.fingerprint = hashlib.sha256(content).hexdigest()
        try:
            rows = _parse(content)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is not valid JSON: {error}.") from error
        if isinstance(rows, dict):
            tables = [value for value in rows.values() if isinstance(value, list)]
            rows = tables[0] if len(tables) == 1 and "messages" not in rows else [rows]
        self._rows = rows if isinstance(rows, list) else [rows]

    def __len__(self) -> int:
        return len(self._rows)

    def record(self, index: int) -> Record:
        return _as_record(self._rows[index], self.path, index + 1)

    def metadata(self, index: int) -> dict[str, Any]:
        return self.record(index).values


def open_json(path: Path) -> JsonLines | JsonArray:
    """NeMo writes JSON Lines under the name .json, so the first line decides."""
    with path.open("rb") as stream:
        lines = stream.read(MAX_ROW_BYTES).removeprefix(codecs.BOM_UTF8).strip().splitlines()
    first = lines[0].strip() if lines else b"{}"
    if path.suffix.lower() == ".json":
        return JsonLines(path) if len(lines) > 1 and first[:1] + first[-1:] == b"{}" else JsonArray(path)
    return JsonArray(path) if first.startswith(b"[") else JsonLines(path)
