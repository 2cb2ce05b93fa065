"""Recordings with no manifest. Subtitles beside one give a row for each cue, and a .txt file gives its transcript."""

import collections
import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from ultravox.data.clips import AUDIO_SUFFIXES
from ultravox.data.sources.records import MAX_ROW_BYTES, Record, Source
from ultravox.data.sources.subtitles import SUBTITLE_SUFFIXES, read_cues
from ultravox.data.sources.text_files import text_lines
from ultravox.model.audio.audio_files import BARE_SAMPLE_SUFFIXES, first_sound_seconds, open_track
from ultravox.model.input_errors import InputError

LABEL_SUFFIXES = (*SUBTITLE_SUFFIXES, ".txt", ".lab")
SUBTITLED = "recordings with subtitles"
_VIDEO_SUFFIXES = (".mp4", ".webm", ".mkv", ".mov", ".3gp", ".mka", ".m4a", ".ogg")
_MAX_SUBTITLE_BYTES = 16 << 20


def is_recording(file: Path) -> bool:
    """Bare samples cannot be read, and count so that they are listed with the reason."""
    return file.suffix.lower() in (*AUDIO_SUFFIXES, *BARE_SAMPLE_SUFFIXES)


class Labels:
    """Finds a recording's label among `files`: for a.wav that is a.srt, a.wav.srt or a.en.srt, and so on."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._named: dict[tuple[Path, str, str], list[Path]] = collections.defaultdict(list)
        for file in files:
            if (suffix := file.suffix.lower()) in LABEL_SUFFIXES and file.is_file():
                self._named[file.parent, file.stem, suffix].append(file)
                tagged = re.fullmatch(r"(.+)\.[a-z]{2,3}(-\w+)?", file.stem)
                if tagged and suffix in SUBTITLE_SUFFIXES and not is_recording(Path(file.stem)):
                    self._named[file.parent, f"{tagged[1]}.*", suffix].append(file)

    def of(self, recording: Path) -> list[Path]:
        """More than one only if they are equally likely, as subtitles in two languages are."""
        stems = (recording.name, recording.stem, f"{recording.stem}.*")
        keys = ((recording.parent, stem, suffix) for suffix in LABEL_SUFFIXES for stem in stems)
        return next((self._named[key] for key in keys if key in self._named), [])


def _sound_delay(recording: Path, track: int | None) -> float:
    """Subtitles count from the file's start, and a segment from its sound's, which may come after the picture's."""
    if recording.suffix.lower() not in _VIDEO_SUFFIXES:
        return 0.0
    with open_track(recording, track) as stream:
        return round(first_sound_seconds(stream) - max(stream.container.start_time or 0, 0) / 1e6, 3)


def labelled_records(recording: Path, labels: list[Path], track: int | None = None) -> Iterator[Record]:
    row = {"audio": str(recording)}
    try:
        if not labels:
            yield Record(row, str(recording), 1, layout="recordings")
            return
        label, has_cues = labels[0], labels[0].suffix.lower() in SUBTITLE_SUFFIXES
        if len(labels) > 1:
            raise InputError(f"Both {label.name} and {labels[1].name} could be the recording's text. Keep one.")
        if label.stat().st_size > (limit := _MAX_SUBTITLE_BYTES if has_cues else MAX_ROW_BYTES):
            raise InputError(f"{label} is larger than {limit >> 20} MiB.")
        if has_cues:
            for start, end, text, line in read_cues(label, _sound_delay(recording, track)):
                yield Record(row | {"start": start, "end": end, "text": text}, str(label), line, layout=SUBTITLED)
        else:
            # An empty file is more often a failed export than the label of a silent clip.
            text = " ".join(filter(None, (line.strip() for line in text_lines(label))))
            yield Record(row | {"text": text or None}, str(recording), 1, layout="recordings with transcripts")
    except InputError as error:
        yield Record({}, str(recording), 1, problem=str(error))


class Recordings(Source):
    """`left_out` is those of `files` that are neither a recording nor the label of one."""

    def __init__(self, files: list[Path]) -> None:
        labels = Labels(files)
        found = {file: labels.of(file) for file in files if is_recording(file)}
        self._records = [record for file in found for record in labelled_records(file, found[file])]
        used = {*found, *(label for own in found.values() for label in own)}
        self.left_out = [file for file in files if file not in used]
        digest = hashlib.sha256("\0".join(map(str, found)).encode(errors="replace"))
        for record in self._records:
            digest.update(json.dumps(record.values).encode() if "text" in record.values else b"")
        self.size, self.fingerprint = len(self._records), digest.hexdigest()

    def record(self, index: int) -> Record:
        return self._records[index]
