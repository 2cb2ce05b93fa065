"""CSV and TSV manifests, as spreadsheets and other tools write them. Every cell stays text."""

import csv
import hashlib
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute

from ultravox.data.clips import AUDIO_SUFFIXES
from ultravox.data.layouts.columns import TELLING_COLUMNS
from ultravox.data.sources.records import MAX_ROW_BYTES, Record, Source, column_name, paths_in_json
from ultravox.data.sources.text_files import text_lines
from ultravox.model.input_errors import InputError

_DELIMITERS = ",\t;|"
_LINES_TO_FIND_HEADER = 20
_ROWS_PER_BATCH = 20_000


def _find_header(lines: list[str], audio_field: str | None) -> tuple[int, str] | None:
    """The line that names the most known columns, and the delimiter that shows them. Titles may come before it."""
    known = TELLING_COLUMNS | {column_name(audio_field)}
    candidates = [
        (len(known.intersection(map(column_name, cells))), len(cells), -index, delimiter)
        for delimiter in _DELIMITERS
        for index, line in enumerate(lines)
        for cells in csv.reader([line.strip("\r\n")], delimiter=delimiter, skipinitialspace=True)
    ]
    count, _, index, delimiter = max(candidates, key=lambda found: found[:3], default=(0, 0, 0, ","))
    return (-index, delimiter) if count else None


def _unquoted(cell: str) -> str:
    """A spreadsheet quotes a whole cell and doubles the quotes inside. Common Voice's stray quotes are text."""
    inner = cell[1:-1]
    whole = len(cell) > 1 and cell[0] == cell[-1] == '"' and '"' not in inner.replace('""', "")
    return inner.replace('""', '"') if whole else cell


def _has_stray_quotes(line: str, following: str, columns: int) -> bool:
    """Most tools write a TSV with no quoting. A spreadsheet's cell that goes on has no whole row on its next line."""
    if line.count("\t") != columns - 1:
        return False
    try:
        next(csv.reader([line], delimiter="\t", strict=True))
    except csv.Error as error:
        return "end of data" not in str(error) or not following or following.count("\t") == columns - 1
    return False


def _quoted(line: str) -> str:
    return "\t".join('"' + _unquoted(cell).replace('"', '""') + '"' for cell in line.rstrip("\r\n").split("\t"))


class DelimitedText(Source):
    """Rows are held as Arrow strings, which take little more memory than the file's size."""

    def __init__(self, path: Path, audio_field: str | None = None) -> None:
        self.path = path
        with path.open("rb") as stream:
            self.fingerprint = hashlib.file_digest(stream, "sha256").hexdigest()
        csv.field_size_limit(MAX_ROW_BYTES)
        rows = self._rows(text_lines(path, "'CSV UTF-8'"), audio_field)
        schema = pa.schema([("line", pa.int64()), ("cells", pa.list_(pa.string()))])
        batches = []
        while batch := list(itertools.islice(rows, _ROWS_PER_BATCH)):
            batches.append(pa.record_batch(list(zip(*batch, strict=True)), schema=schema))
        self._table = pa.Table.from_batches(batches, schema)
        self.size = self._table.num_rows

    def _rows(self, lines: Iterator[str], audio_field: str | None) -> Iterator[tuple[int, list[str]]]:
        first_lines = list(itertools.islice(lines, _LINES_TO_FIND_HEADER))
        if (found := _find_header(first_lines, audio_field)) is None:
            raise InputError(f"{self.path} needs a header row that names its columns, such as audio and text.")
        above, delimiter = found
        header, lines_before = first_lines[above].split("\t"), above
        # Common Voice never quotes a cell.
        is_bare = {"path", "sentence"} <= set(map(column_name, header))

        def body() -> Iterator[str]:
            pairs = itertools.pairwise(itertools.chain(first_lines[above:], lines, [""]))
            for number, (line, following) in enumerate(pairs, above):
                has_quote = delimiter == "\t" and number == lines_before and '"' in line
                is_stray = has_quote and (is_bare or _has_stray_quotes(line, following, len(header)))
                yield _quoted(line) if is_stray else line

        reader = csv.reader(body(), delimiter=delimiter, strict=True)
        suffixes, separator = "|".join(map(re.escape, AUDIO_SUFFIXES)), re.escape(delimiter)
        swallowed_row = re.compile(rf"(?i)[\r\n][^\r\n]*(?:{suffixes}){separator}|{separator}\S*(?:{suffixes})[\r\n]")
        try:
            self._columns = self._name_columns(next(reader))
            while True:
                lines_before = above + reader.line_num
                if (cells := next(reader, None)) is None:
                    return
                if above + reader.line_num > lines_before + 1 and any(map(swallowed_row.search, cells)):
                    raise csv.Error("a quote that opens here takes in the rows after it")
                if any(cell.strip() for cell in cells) and [cell.strip() for cell in cells] != self._header:
                    yield lines_before + 1, cells
        except csv.Error as error:
            raise InputError(
                f"{self.path}, line {lines_before + 1}: {error}. A cell that starts with a quote must end with one and "
                f"double those inside it, and a row may take up to {MAX_ROW_BYTES >> 20} MiB."
            ) from error

    def _name_columns(self, header: list[str]) -> list[str]:
        self._header = [cell.strip() for cell in header]
        names = [_unquoted(cell).strip() for cell in self._header]
        lowered = [column_name(name) for name in names if name]
        if repeated := [name for name in lowered if lowered.count(name) > 1]:
            raise InputError(f"{self.path} has two columns named '{repeated[0]}'. Rename or remove one.")
        return names

    def audio_paths(self, rows: int) -> Iterator[tuple[str, str]]:
        folder = str(self.path.parent)
        for batch in self._table["cells"][:rows].chunks:
            cells = batch.flatten()
            has_suffix = pyarrow.compute.match_substring_regex(cells, r"\.\d?[A-Za-z]")
            for cell in cells.filter(has_suffix).to_pylist():
                yield from ((folder, path.strip()) for path in paths_in_json(cell.rstrip()))

    def record(self, index: int) -> Record:
        line, cells = self._table["line"][index].as_py(), self._table["cells"][index].as_py()
        if any(cell.strip() for cell in cells[len(self._columns) :]):
            problem = (
                f"The row has {len(cells)} cells for {len(self._columns)} columns. Quote text that holds the separator."
            )
            return Record({}, str(self.path), line, problem=problem)
        padded = itertools.chain(cells, itertools.repeat(""))
        values: dict[str, Any] = {name: cell for name, cell in zip(self._columns, padded, strict=False) if name}
        # A sheet has no null, so its blank response is a missing one, not a wish for silence.
        values |= {name: None for name, cell in values.items() if column_name(name) == "response" and not cell.strip()}
        return Record(values, str(self.path), line, self.path.parent, is_from_sheet=True)
