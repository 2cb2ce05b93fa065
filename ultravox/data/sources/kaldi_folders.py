"""Kaldi's data folders: wav.scp and text, with segments and utt2spk if they are there."""

import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

from ultravox.data.sources.records import Record, Source
from ultravox.data.sources.text_files import text_lines
from ultravox.model.input_errors import InputError

INDEX_FILE = "wav.scp"

# By id: the line's number, and the rest of the line.
Table = dict[str, tuple[int, str]]


def _table(path: Path) -> Table:
    table: Table = {}
    for number, line in enumerate(text_lines(path) if path.is_file() else (), 1):
        if line.strip():
            key, rest = [*line.split(maxsplit=1), ""][:2]
            if key in table:
                raise InputError(f"{path} has the id '{key:.80}' twice, on lines {table[key][0]} and {number}.")
            table[key] = number, rest.strip()
    return table


class KaldiFolder(Source):
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        tables = [_table(folder / name) for name in (INDEX_FILE, "segments", "text", "utt2spk")]
        self._files, self._segments, self._texts, self._speakers = tables
        for line, written in self._files.values():
            if written.endswith("|") or re.search(r"\.ark:\d+", written):
                kind = "a command, which is never run" if written.endswith("|") else "a place in an archive"
                raise InputError(
                    f"{folder / INDEX_FILE}, line {line} is {kind}. Name the audio file itself: "
                    f"FLAC, MP3 and SPHERE are read as they are, at any rate."
                )
        self._index_name = "segments" if self._segments else INDEX_FILE
        # An id that only `text` has is kept, so that it is listed among the rows that cannot be used.
        self._ids = list((self._segments or self._files) | self._texts)
        self.size = len(self._ids)
        self.fingerprint = hashlib.sha256(json.dumps([[*table.items()] for table in tables]).encode()).hexdigest()

    def _path(self, written: str) -> str:
        """Kaldi's scripts run in the recipe's folder, two above data/train."""
        places = (place / written for place in (self.folder, Path.cwd(), self.folder.parent.parent))
        return str(next((path for path in places if os.path.isfile(path)), written))

    def _audio(self, key: str) -> dict[str, Any]:
        if not self._segments:
            return {"audio": self._path(self._files[key][1])}
        if len(fields := self._segments[key][1].split()) not in (3, 4):
            raise InputError("A line of segments must be: utterance, recording, start, end.")
        recording, start, end, *channel = fields
        if recording not in self._files:
            raise InputError(f"The recording '{recording}' is not in {INDEX_FILE}.")
        span = {"start": start, "end": None if re.fullmatch(r"-1(\.0*)?", end) else end}
        return {"audio": self._path(self._files[recording][1])} | span | ({"channel": channel[0]} if channel else {})

    def record(self, index: int) -> Record:
        key, listed = self._ids[index], self._segments or self._files
        name, line = (self._index_name, listed[key][0]) if key in listed else ("text", self._texts[key][0])
        try:
            if key not in listed:
                raise InputError(f"The utterance '{key}' is not in {self._index_name}.")
            values = {"id": key} | self._audio(key)
        except InputError as error:
            return Record({}, str(self.folder / name), line, problem=str(error))
        labels = {"text": self._texts, "speaker": self._speakers}
        values |= {column: table[key][1] for column, table in labels.items() if key in table}
        return Record(values, str(self.folder / name), line, self.folder, layout="Kaldi")
