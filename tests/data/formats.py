"""Writes the same rows in every source format."""

import csv
import io
import json
import shutil
import tarfile

import datasets
import pyarrow as pa
import pyarrow.parquet

from tests.recordings import write_rows


def write_table(path, rows, **options):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]), **options)
        writer.writeheader()
        writer.writerows(rows)


def embedded(folder, rows):
    return [row | {"audio": {"bytes": (folder / row["audio"]).read_bytes(), "path": row["audio"]}} for row in rows]


def write_parquet(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows), path, row_group_size=100)


def write_tar(path, rows):
    with tarfile.open(path, "w") as archive:
        for index, row in enumerate(rows):
            for suffix, content in (
                ("wav", row["audio"]["bytes"]),
                ("json", json.dumps({"text": row["text"]}).encode()),
            ):
                member = tarfile.TarInfo(f"clips/{index:04}.{suffix}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))


def write_repository(folder, subset, splits):
    """The layout of a Hub data set: Parquet shards that the README's header assigns to subsets and splits."""
    files = "".join(f"  - split: {name}\n    path: {subset}/{name}-*\n" for name in splits)
    for name, shards in splits.items():
        for index, rows in enumerate(shards):
            write_parquet(folder / subset / f"{name}-{index:05}.parquet", rows)
    (folder / "README.md").write_text(f"---\nconfigs:\n- config_name: {subset}\n  data_files:\n{files}---\n")


def every_format(folder, rows):
    """`rows` name WAV files in `folder`. Returns each format's name for train_sets."""
    whole, half = embedded(folder, rows), len(rows) // 2
    write_rows(folder / "rows.jsonl", rows)
    (folder / "rows.json").write_text(json.dumps(rows, indent=1))
    write_table(folder / "rows.csv", rows)
    write_table(folder / "rows.tsv", rows, delimiter="\t")
    write_parquet(folder / "rows.parquet", whole)
    for index, part in enumerate((slice(half), slice(half, None))):
        write_rows(folder / f"part{index}.jsonl", rows[part])
        write_tar(folder / f"shard-{index:03}.tar", whole[part])
    write_rows(
        folder / "nemo.json",
        [
            {"audio_filepath": r["audio"], "offset": 0, "duration": round(r["duration"], 2), "text": r["text"]}
            for r in rows
        ],
    )
    for name in ("audiofolder", "voice/clips"):
        (folder / name).mkdir(parents=True)
        for row in rows:
            shutil.copy(folder / row["audio"], folder / name)
    write_table(
        folder / "audiofolder/metadata.csv", [{"file_name": r["audio"], "transcription": r["text"]} for r in rows]
    )
    write_table(
        folder / "voice/train.tsv",
        [{"client_id": "a", "path": r["audio"], "sentence": r["text"]} for r in rows],
        delimiter="\t",
    )
    features = datasets.Dataset.from_list(whole).features | {"audio": datasets.Audio()}
    datasets.Dataset(
        pa.Table.from_pylist(whole), datasets.DatasetInfo(features=datasets.Features(features))
    ).save_to_disk(folder / "saved")
    write_repository(folder / "repository", "default", {"train": [whole[:half], whole[half:]]})
    names = ["rows.jsonl", "rows.json", "rows.csv", "rows.tsv", "rows.parquet", "part*.jsonl", "shard-{000..001}.tar"]
    return [
        str(folder / name) for name in (*names, "nemo.json", "audiofolder", "voice/train.tsv", "saved", "repository")
    ]


def clock(seconds, mark=","):
    return f"00:{int(seconds) // 60:02}:{seconds % 60:06.3f}".replace(".", mark)


def write_lines(path, lines):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
