"""Writes Parquet shards with the audio inside."""

import io
import json
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet
import soundfile

from ultravox.data.clips import Clip
from ultravox.data.data_set import Row
from ultravox.model.audio.waveforms import SAMPLE_RATE
from ultravox.preparing.jobs import Job, Values, plain_columns
from ultravox.preparing.settings import PackSettings

_ROWS_PER_GROUP = 64
_HEADERLESS = (".gsm", ".g722", ".sln")


def _embedded(clip: Clip, max_seconds: float) -> tuple[Values, float]:
    """A whole file keeps its bytes. A segment, a channel or a file with no header becomes 24-bit FLAC."""
    samples, name = clip.read(max_seconds), None if isinstance(clip.file, bytes) else Path(clip.file).name
    if clip == Clip(clip.file) and Path(name or "").suffix.lower() not in _HEADERLESS:
        content = clip.file if isinstance(clip.file, bytes) else Path(clip.file).read_bytes()
    else:
        soundfile.write(buffer := io.BytesIO(), samples, SAMPLE_RATE, "PCM_24", format="FLAC")
        content, name = buffer.getvalue(), name and f"{Path(name).stem}.flac"
    return {"bytes": content, "path": name}, len(samples) / SAMPLE_RATE


def _column(name: str, values: list[Any]) -> pa.Array:
    """A Parquet column has one type, so structures and mixtures are stored as JSON text."""
    if name == "audio":
        clip = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
        if any(len(clips) > 1 for clips in values):
            return pa.array(values, pa.list_(clip))
        return pa.array([clips[0] if clips else None for clips in values], clip)
    kinds = {type(value) for value in values if value is not None}
    if kinds in ({bool}, {float}, {int, float}) or (
        kinds == {int} and all(abs(value or 0) < 2**63 for value in values)
    ):
        return pa.array(values)
    return pa.array([value if isinstance(value, str | None) else json.dumps(value) for value in values], pa.string())


def run(settings: PackSettings) -> None:
    job = Job(settings, into_folder=True)

    def read(row: Row, index: int) -> tuple[int, Values]:
        values = plain_columns(row)
        clips = [_embedded(clip, row.max_seconds) for clip in values["audio"]]
        if cut := [clip for clip in values["audio"] if clip != Clip(clip.file)]:
            values.setdefault("recording_id", Clip(cut[0].file).digest()[:16])  # by which `split` keeps them together
        return index, values | {"audio": [clip for clip, _ in clips], "duration": sum(seconds for _, seconds in clips)}

    def finish(batch: list[Any]) -> list[str]:
        names = dict.fromkeys(name for _, values in batch for name in values)
        table = pa.table({name: _column(name, [values.get(name) for _, values in batch]) for name in names})
        shard = job.staged / f"shard-{batch[0][0] // settings.rows_per_shard:05}.parquet"
        pyarrow.parquet.write_table(table, shard, row_group_size=_ROWS_PER_GROUP)
        return [shard.name]

    with job.run("Packing", settings.rows_per_shard, read, finish) as results:
        for shard in set(job.staged.glob("*.parquet")) - {job.staged / name for name in results()}:
            shard.unlink()  # a killed job's, of rows that can no longer be used
