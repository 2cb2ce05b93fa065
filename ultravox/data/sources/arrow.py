"""Local Parquet files and saved `datasets` folders. Rows are memory-mapped, so embedded audio stays on disk."""

import contextlib
import hashlib
from pathlib import Path
from typing import Any

from ultravox.data.sources.records import Record, Source, column_name
from ultravox.model.chat.json_text import parse_json
from ultravox.model.input_errors import InputError, first_line


def file_fingerprint(files: list[Path], end_bytes: int = 1 << 16) -> str:
    """From each file's size and two ends, as reading a whole corpus would delay every start."""
    digest = hashlib.sha256()
    for file in files:
        with file.open("rb") as stream:
            digest.update(stream.read(end_bytes))
            size = stream.seek(0, 2)
            stream.seek(max(size - end_bytes, 0))
            digest.update(stream.read() + str(size).encode())
    return digest.hexdigest()


def _as_written(value: Any, kind: Any) -> Any:
    """Arrow gives a struct the fields of all the other rows, as null, or else holds it as JSON text."""
    if isinstance(value, dict):
        return {key: _as_written(item, kind.field(key).type) for key, item in value.items() if item is not None}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_as_written(item, kind.value_type) for item in value]
    if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        with contextlib.suppress(ValueError):  # left as text, which the row's reader then names
            return parse_json(value)
    return value


def rows_of(table: Any) -> list[dict[str, Any]]:
    """The rows of an Arrow table or batch, with each conversation as JSONL would give it."""
    nested = [field for field in table.schema if column_name(field.name) in ("messages", "tools", "conversations")]
    return [row | {one.name: _as_written(row[one.name], one.type) for one in nested} for row in table.to_pylist()]


class ArrowRows(Source):
    def __init__(self, rows: Any, path: Path, fingerprint: str) -> None:
        # As Arrow, so that `datasets` does not decode audio, which would need FFmpeg installed.
        self._rows, self.path, self.size, self.fingerprint = rows.with_format("arrow"), path, len(rows), fingerprint
        light = [field.name for field in rows.data.schema if "binary" not in str(field.type)]
        self._light_rows = rows.select_columns(light).with_format("arrow") if light else None

    def record(self, index: int) -> Record:
        return Record(rows_of(self._rows[index])[0], str(self.path), index + 1, self.path.parent)

    def metadata(self, index: int) -> dict[str, Any]:
        return {} if self._light_rows is None else self._light_rows[index].to_pylist()[0]


def open_parquet(path: Path) -> ArrowRows:
    import datasets

    try:
        rows = datasets.Dataset.from_parquet(str(path))
    except (ValueError, OSError, datasets.exceptions.DatasetsError) as error:
        raise InputError(f"Cannot read {path} as Parquet: {first_line(error.__cause__ or error)}") from error
    return ArrowRows(rows, path, file_fingerprint([path]))


def is_saved_dataset(folder: Path) -> bool:
    return (folder / "state.json").is_file() or (folder / "dataset_dict.json").is_file()


def open_saved_dataset(folder: Path, split: str) -> ArrowRows:
    import datasets

    rows = datasets.load_from_disk(str(folder))
    if isinstance(rows, datasets.DatasetDict):
        if split not in rows:
            raise InputError(f"{folder} has no split '{split}'. Name the folder of one of: {', '.join(rows)}.")
        rows, folder = rows[split], folder / split
    return ArrowRows(rows, folder, file_fingerprint(sorted(folder.glob("*.arrow"))))
