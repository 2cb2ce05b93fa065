"""Local Parquet files and saved `datasets` folders. Rows are memory-mapped, so embedded audio stays on disk."""

import hashlib
from pathlib import Path
from typing import Any

from ultravox.data.records import Record, without_padding
from ultravox.model.input_errors import InputError, first_line

_SAMPLED_BYTES = 1 << 16


def file_fingerprint(files: list[Path]) -> str:
    """From each file's size and two ends, as reading a whole corpus would delay every start."""
    digest = hashlib.sha256()
    for file in files:
        with file.open("rb") as stream:
            digest.update(stream.read(_SAMPLED_BYTES))
            size = stream.seek(0, 2)
            stream.seek(max(size - _SAMPLED_BYTES, 0))
            digest.update(stream.read() + str(size).encode())
    return digest.hexdigest()


class ArrowRows:
    is_stream = False

    def __init__(self, rows: Any, path: Path, fingerprint: str) -> None:
        # As Arrow, so that `datasets` does not decode audio, which would need FFmpeg installed.
        self._rows, self.path, self.fingerprint = rows.with_format("arrow"), path, fingerprint
        light = [field.name for field in rows.data.schema if "binary" not in str(field.type)]
        self._light_rows = rows.select_columns(light).with_format("arrow") if light else None

    def __len__(self) -> int:
        return len(self._rows)

    def record(self, index: int) -> Record:
        return Record(without_padding(self._rows[index].to_pylist()[0]), str(self.path), index + 1, self.path.parent)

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
