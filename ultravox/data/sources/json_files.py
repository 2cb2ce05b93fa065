"""JSON Lines and JSON manifests."""

import codecs
import hashlib
import itertools
import logging
import re
import zlib
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ultravox.data.sources.records import MAX_ROW_BYTES, Record, Source, is_true, paths_in_json
from ultravox.data.sources.text_files import file_version, is_gzipped, open_bytes, unzipped_name
from ultravox.model.chat.json_text import parse_json
from ultravox.model.input_errors import InputError

log = logging.getLogger(__name__)

_MAX_JSON_BYTES = 256 << 20
# A line over a row's limit is passed over. One that has still not ended here shows that the file is no manifest.
_MAX_LINE_BYTES = 32 << 20
_ROWS_PER_BLOCK = 32
# Only these rows are parsed on opening. Some corpora give every row an empty mark.
_MAY_BE_MARKED = re.compile(rb'"_skipme"\s*:\s*(?![\s0]|""|false|null)')


def _as_record(row: Any, path: Path, line: int) -> Record:
    if isinstance(row, dict):
        return Record(row, str(path), line, path.parent)
    return Record({}, str(path), line, problem="The row is not a JSON object.")


def _parse(text: bytes) -> Any:
    # Decimals stay text, so that a transcript written as 1.50 is not read back as 1.5.
    return parse_json(text, parse_float=WrittenNumber)


def _is_left_out(text: bytes) -> bool:
    """NeMo's curators mark a bad row, and leave it in the manifest."""
    try:
        return bool(_MAY_BE_MARKED.search(text)) and is_true(_parse(text).get("_skipme"))
    except (ValueError, AttributeError):  # reading the row will say why
        return False


class WrittenNumber(float):
    """A float that remembers how it was written."""

    written: str

    def __new__(cls, written: str) -> "WrittenNumber":
        number = super().__new__(cls, written)
        number.written = str(written)
        return number

    def __str__(self) -> str:
        return self.written


class JsonLines(Source):
    """Holds only where each line starts, and parses a row when asked: rows may differ in shape, or be broken.

    A gzip file cannot be read from the middle, so its rows are held instead, compressed in small blocks.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._starts, self._sizes, self._lines = array("q"), array("q"), array("q")
        self._blocks: list[bytes] = []
        digest, offset, holds_rows, held = hashlib.sha256(), 0, is_gzipped(path), []
        left_out = 0
        with open_bytes(path) as stream:
            for number, line in enumerate(iter(lambda: stream.readline(_MAX_LINE_BYTES), b""), 1):
                if len(line) == _MAX_LINE_BYTES:
                    raise InputError(f"{path}, line {number} is far over a row's limit, {MAX_ROW_BYTES >> 20} MiB.")
                if _is_left_out(content := line.removeprefix(codecs.BOM_UTF8).strip()):
                    left_out += 1
                elif content:
                    self._starts.append(offset)
                    self._sizes.append(len(line))
                    self._lines.append(number)
                    digest.update(content)
                    if holds_rows:
                        held.append(content)
                if len(held) == _ROWS_PER_BLOCK:
                    self._blocks.append(zlib.compress(b"\n".join(held), 1))
                    held = []
                offset += len(line)
        self._blocks += [zlib.compress(b"\n".join(held), 1)] if held else []
        self.size, self.fingerprint, self._version = len(self._starts), digest.hexdigest(), file_version(path)
        if left_out:
            log.info("%s: %d row(s) are marked with '_skipme', and are left out.", path, left_out)

    def audio_paths(self, rows: int) -> Iterator[tuple[str, str]]:
        folder = str(self.path.parent)
        with open_bytes(self.path) as stream:
            for line in itertools.islice(stream, self._lines[rows - 1] if rows else 0):
                yield from ((folder, path) for path in paths_in_json(line.decode(errors="replace")))

    def _text(self, index: int) -> bytes:
        if self._blocks:
            return zlib.decompress(self._blocks[index // _ROWS_PER_BLOCK]).split(b"\n")[index % _ROWS_PER_BLOCK]
        with self.path.open("rb") as stream:
            if file_version(self.path) != self._version:
                raise InputError(f"{self.path} changed while it was in use. Restore it, then continue with --resume.")
            stream.seek(self._starts[index])
            return stream.read(self._sizes[index])

    def record(self, index: int) -> Record:
        line = self._lines[index]
        if self._sizes[index] > MAX_ROW_BYTES:
            return Record({}, str(self.path), line, problem=f"The row is larger than {MAX_ROW_BYTES >> 20} MiB.")
        text = self._text(index)
        try:
            return _as_record(_parse(text), self.path, line)
        except UnicodeDecodeError:
            return Record({}, str(self.path), line, problem="The row is not UTF-8. Save the file as UTF-8.")
        except ValueError as error:
            return Record({}, str(self.path), line, problem=f"The row is not valid JSON: {error}.")


class JsonArray(Source):
    def __init__(self, path: Path) -> None:
        self.path = path
        with open_bytes(path) as stream:
            fits = path.stat().st_size <= _MAX_JSON_BYTES
            if not fits or len(content := stream.read(_MAX_JSON_BYTES + 1)) > _MAX_JSON_BYTES:
                raise InputError(f"{path} is a JSON array over {_MAX_JSON_BYTES >> 20} MiB. Write it as JSON Lines.")
        self.fingerprint = hashlib.sha256(content).hexdigest()
        try:
            rows = _parse(content)
        except ValueError as error:
            raise InputError(f"{path} is not valid JSON: {error}.") from error
        if isinstance(rows, dict):
            tables = [value for value in rows.values() if isinstance(value, list)]
            is_row = bool(rows.keys() & {"messages", "conversations", "audios", "supervisions"})
            is_row = is_row or any(isinstance(rows.get(name), str) for name in ("audio", "audio_filepath"))
            rows = tables[0] if len(tables) == 1 and not is_row else [rows]
        self._rows = rows if isinstance(rows, list) else [rows]
        self.size = len(self._rows)

    def record(self, index: int) -> Record:
        return _as_record(self._rows[index], self.path, index + 1)


def open_json(path: Path) -> Source:
    """NeMo writes JSON Lines under the name .json, so the first line decides."""
    with open_bytes(path) as stream:
        lines = stream.read(MAX_ROW_BYTES).removeprefix(codecs.BOM_UTF8).strip().splitlines()
    first = lines[0].strip() if lines else b"{}"
    if unzipped_name(path).suffix == ".json":
        return JsonLines(path) if len(lines) > 1 and first[:1] + first[-1:] == b"{}" else JsonArray(path)
    if first.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise InputError(f"{path} is UTF-16. Save it as UTF-8.")
    return JsonArray(path) if first.startswith(b"[") else JsonLines(path)
