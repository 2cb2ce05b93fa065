"""Opens the sets that a command names, whatever their format."""

import bisect
import collections
import functools
import glob
import hashlib
import itertools
import logging
import operator
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from braceexpand import braceexpand

from ultravox.cli.typed_values import suggestion
from ultravox.data.catalog import catalog_examples, resolve_entry
from ultravox.data.data_set import DataSet
from ultravox.data.layouts.lhotse_cuts import LhotseCuts, is_cut
from ultravox.data.settings import CROSS_ENTROPY, LONGEST_CLIP_SECONDS, DatasetArgs, SetChoice, SetEntry
from ultravox.data.sources.arrow import is_saved_dataset, open_parquet, open_saved_dataset
from ultravox.data.sources.delimited import DelimitedText
from ultravox.data.sources.hub import repository_splits, shards_of
from ultravox.data.sources.json_files import open_json
from ultravox.data.sources.kaldi_folders import INDEX_FILE, KaldiFolder
from ultravox.data.sources.recordings import LABEL_SUFFIXES, Labels, Recordings, is_recording
from ultravox.data.sources.records import Record, Source
from ultravox.data.sources.streams import Stream, shard_sizes
from ultravox.data.sources.text_files import unzipped_name
from ultravox.model.input_errors import InputError
from ultravox.runtime.progress import tracked

log = logging.getLogger(__name__)

# Runs a function on one rank, and gives every rank its result: `Ranks.on_first`.
OnOneRank = Callable[[Callable[[], Any]], Any]

_TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz")
_TABLE_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet")
_SPLIT_USES = {"train": "train", "val": "validation", "dev": "validation", "test": "test"}
_SPLIT_FOLDER = re.compile(r"(train(ing)?|val(id|idation)?|dev|test(ing)?)(?![a-z])", re.IGNORECASE)


class Concatenation(Source):
    def __init__(self, sources: list[Source]) -> None:
        self._sources = sources
        self._starts = [0, *itertools.accumulate(source.size for source in sources)]
        self.size = self._starts[-1]
        self.fingerprint = hashlib.sha256("".join(source.fingerprint for source in sources).encode()).hexdigest()

    def _find(self, index: int) -> tuple[Source, int]:
        part = bisect.bisect_right(self._starts, index) - 1
        return self._sources[part], index - self._starts[part]

    def record(self, index: int) -> Record:
        source, row = self._find(index)
        return source.record(row)

    def audio_paths(self, rows: int) -> Iterator[tuple[str, str]]:
        for source, start in zip(self._sources, self._starts, strict=False):
            yield from source.audio_paths(min(max(rows - start, 0), source.size))

    def metadata(self, index: int) -> dict[str, Any]:
        source, row = self._find(index)
        return source.metadata(row)


def _is_table(file: Path) -> bool:
    return unzipped_name(file).suffix in _TABLE_SUFFIXES


def _open_file(path: Path, entry: SetEntry) -> Source:
    suffix = unzipped_name(path).suffix
    if path.name == INDEX_FILE:
        return KaldiFolder(path.parent)
    if suffix not in _TABLE_SUFFIXES:
        advice = " Save the sheet as 'CSV UTF-8'." if suffix in (".xlsx", ".xls", ".ods") else ""
        advice = " Name the recording that it belongs to, or its folder." if suffix in LABEL_SUFFIXES else advice
        raise InputError(f"{path} is not one of: {', '.join((*_TABLE_SUFFIXES, '.tar', INDEX_FILE))}.{advice}")
    try:
        if suffix == ".parquet":
            return open_parquet(path)
        if "json" not in suffix:
            return DelimitedText(path, entry.audio_field)
        rows = open_json(path)
        return LhotseCuts(rows) if any(is_cut(rows.metadata(index)) for index in range(min(rows.size, 10))) else rows
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def _open_recordings(files: list[Path], name: str) -> Source:
    recordings = Recordings(files)
    if left_out := collections.Counter(file.suffix.lower() or file.name for file in recordings.left_out):
        kinds = ", ".join(f"{count} {kind}" for kind, count in left_out.most_common(8))
        log.warning("%s: files that are neither audio nor a recording's text are not used: %s.", name, kinds)
    return recordings


def _open_files(files: list[Path], entry: SetEntry, cache_folder: Path) -> Source:
    if all(file.name.lower().endswith(_TAR_SUFFIXES) for file in files):
        return Stream([str(file) for file in files], cache_folder)
    others = [file for file in files if not is_recording(file)]
    if others != files and all(file.suffix.lower() in LABEL_SUFFIXES for file in others):
        labels = Labels(beside for folder in {file.parent for file in files} for beside in sorted(folder.iterdir()))
        beside = (label for file in files if is_recording(file) for label in labels.of(file))
        return _open_recordings(list(dict.fromkeys([*files, *beside])), entry.name)
    sources = [_open_file(file, entry) for file in files]
    return sources[0] if len(sources) == 1 else Concatenation(sources)


def split_names(entry: SetEntry, use: str) -> list[str]:
    """The source's splits that serve `use`: train, validation or test."""
    if not entry.splits:
        return [use]

    def use_of(name: str) -> str | None:
        return next((meant for start, meant in _SPLIT_USES.items() if name.lower().startswith(start)), None)

    names = [split.name for split in entry.splits if use_of(split.split or split.name) == use]
    if not names:
        have = ", ".join(split.name for split in entry.splits)
        raise InputError(
            f"The set '{entry.name}' has no {use} split, only: {have}. Give one `split: {use}` in data_sets."
        )
    return names


def _open_folder(folder: Path, entry: SetEntry, use: str, cache_folder: Path) -> Source:
    if is_saved_dataset(folder):
        return Concatenation([open_saved_dataset(folder, split) for split in split_names(entry, use)])
    if (folder / INDEX_FILE).is_file():
        return KaldiFolder(folder)
    files = sorted(path for path in folder.rglob("*") if not path.name.startswith(".") and path.is_file())
    # Whisper writes a.json and a.tsv beside a.srt, and they are no manifests.
    labels = Labels(files)
    labelled = {file.with_suffix("") for file in files if is_recording(file) and labels.of(file)}
    tables = [file for file in files if _is_table(file) and unzipped_name(file).suffix != ".txt"]
    tables = [file for file in tables if file.with_suffix("") not in labelled]
    kaldi = [file for file in files if file.name == INDEX_FILE]
    shards = [file for file in files if file.name.lower().endswith((".parquet", *_TAR_SUFFIXES))]
    if shards and (entry.subset or entry.splits or (folder / "README.md").exists()):
        by_split = repository_splits(str(folder), entry.subset)
        return Stream(shards_of(str(folder), by_split, split_names(entry, use)), cache_folder)
    # Never all of a folder's manifests at once, as that would train on its test split.
    for name in ("metadata", *split_names(entry, use)):
        beside = [file for file in tables if file.parent == folder and unzipped_name(file).stem == name]
        within = [file for file in tables if file.parent == folder / name and unzipped_name(file).stem == "metadata"]
        within += [file for file in kaldi if file.parent == folder / name]
        if chosen := (beside + within)[:1]:
            return _open_files(chosen, entry, cache_folder)
    if shards and all(file.parent == folder and not file.name.startswith(tuple(_SPLIT_USES)) for file in shards):
        return _open_files(shards, entry, cache_folder)
    if len(tables) == 1 and not tables[0].name.lower().startswith(tuple(_SPLIT_USES)):
        return _open_files(tables, entry, cache_folder)
    if found := sorted({*tables, *shards, *kaldi}):
        listed = ", ".join(str(file.relative_to(folder)) for file in found[:4])
        raise InputError(f"{folder} has no metadata or {use} file. Name a file or a glob; it holds {listed}.")
    # Labelled recordings in train/ and test/ are splits too.
    for name in split_names(entry, use) if labelled else ():
        if (folder / name).is_dir():
            return _open_recordings([file for file in files if file.is_relative_to(folder / name)], entry.name)
    others = sorted(path.name for path in folder.iterdir() if path.is_dir() and _SPLIT_FOLDER.match(path.name))
    if labelled and others:
        raise InputError(f"{folder} has no {use} folder, but has {', '.join(others)}. Name the one that you mean.")
    return _open_recordings(files, entry.name)


def _matches(pattern: str) -> list[Path]:
    """A glob, or WebDataset's `shard-{000..127}.tar`. A name that matches nothing stays, to be reported."""
    try:
        patterns = braceexpand(pattern, escape=False)
    except ValueError as error:
        raise InputError(f"The data file {pattern} does not exist, and its braces do not match.") from error
    return [Path(name) for one in patterns for name in sorted(glob.glob(one, recursive=True)) or [one]]


def local_files(entry: SetEntry) -> list[Path] | None:
    """The folder or files that an entry names, or None if it names a Hub data set."""
    path = Path(os.path.expanduser(str(entry.path)))
    files = [path] if path.exists() else _matches(str(path))
    missing = [file for file in files if not file.exists()]
    if not missing:
        return [file.absolute() for file in files]
    has_suffix = path.name.lower().endswith((*_TABLE_SUFFIXES, *_TAR_SUFFIXES, ".gz", ".scp"))
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(entry.path)) and not has_suffix and not path.parent.is_dir():
        return None
    if "/" in str(entry.path) or has_suffix:
        raise InputError(f"The data file {missing[0]} does not exist. Paths are relative to the working directory.")
    raise InputError(f"'{entry.path}' is not a file or a known set. {suggestion(str(path), catalog_examples())}")


def _open_on_hub(
    entry: SetEntry, use: str, cache_folder: Path, splits_of: Callable[..., Any], on_one_rank: OnOneRank
) -> Source:
    """One rank asks, as the Hub limits the rate of requests. All ranks then also read the same commit."""

    def ask() -> tuple[list[str], list[int]]:
        splits = split_names(entry, use)
        files = shards_of(str(entry.path), splits_of(str(entry.path), entry.subset), splits)
        return files, shard_sizes(files, cache_folder)

    files, sizes = on_one_rank(ask)
    return Stream(files, cache_folder, sizes)


def _open_locally(files: list[Path], entry: SetEntry, use: str, cache_folder: Path) -> Source:
    if len(files) == 1 and files[0].is_dir():
        return _open_folder(files[0], entry, use, cache_folder)
    return _open_files(files, entry, cache_folder)


def cache_folder_of(cache_dir: str | None) -> Path:
    return Path(cache_dir or "~/.cache/ultravox").expanduser()


def open_sets(
    choices: Sequence[SetChoice],
    entries: Sequence[SetEntry],
    args: DatasetArgs,
    use: str,
    loss_function: str = CROSS_ENTROPY,
    cache_dir: str | None = None,
    on_one_rank: OnOneRank = operator.call,
) -> list[DataSet]:
    sets, cache_folder = [], cache_folder_of(cache_dir)
    splits_of = functools.cache(repository_splits)  # a corpus often makes two sets
    for choice in tracked(choices, "Opening the data", len(choices), "set"):
        entry = resolve_entry(choice.name, entries)
        entry = replace(entry, text_only=True) if choice.text_only else entry
        entry = replace(entry, system_prompt_template="") if args.ignore_system_prompt else entry
        if (files := local_files(entry)) is None:
            source = _open_on_hub(entry, use, cache_folder, splits_of, on_one_rank)
        else:
            source = _open_locally(files, entry, use, cache_folder)
        if source.size == 0:
            raise InputError(f"{choice.name} has no rows.")
        size, loss = min(source.size, args.max_samples or source.size), choice.loss_function or loss_function
        limit = args.max_audio_duration_secs or LONGEST_CLIP_SECONDS
        sets.append(DataSet(entry, source, size, choice.weight, loss, limit))
    return sets
