"""Cuts long recordings into rows: by their subtitles, or else where nobody speaks. No audio is copied."""

import collections
import functools
import itertools
import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ultravox.cli.value_checks import at_least
from ultravox.data.clips import Clip
from ultravox.data.data_set import Row
from ultravox.data.sources.recordings import SUBTITLED, Labels, labelled_records
from ultravox.data.sources.subtitles import SUBTITLE_SUFFIXES
from ultravox.model.audio.audio_files import LENGTH_SLACK_SECONDS, open_track
from ultravox.model.audio.waveforms import SAMPLE_RATE
from ultravox.model.input_errors import InputError
from ultravox.preparing.jobs import Job, Values, plain_columns
from ultravox.preparing.settings import SegmentSettings
from ultravox.preparing.speech_spans import SpeechFinder, join_spans

log = logging.getLogger(__name__)

BY_SUBTITLES, BY_PAUSES, UNCUT = "by subtitles", "at pauses", "left whole"
# How a row was cut, and the row.
Piece = tuple[str, Values]


def _timed(values: Values, start: float, end: float) -> Values:
    start, end = round(start, 3), round(end, 3)
    return values | {"start": start, "end": end, "duration": round(end - start, 3)}


class Cutter:
    def __init__(self, settings: SegmentSettings, job: Job) -> None:
        self.settings, self.job = settings, job
        # Each cue of a recording asks for the same length, and each row of a manifest for the same folder's files.
        self._seconds = functools.lru_cache(maxsize=1)(lambda file, track: Clip(file, track=track).stated_seconds())
        self._labels = functools.lru_cache(maxsize=16)(lambda folder: Labels(sorted(folder.iterdir())))

    @functools.cached_property
    def finder(self) -> SpeechFinder:
        return SpeechFinder(self.settings.threshold, self.settings.max_seconds, self.settings.pause_seconds)

    def _cue(self, values: Values, clip: Clip) -> Piece:
        """The last cue often stays on the screen after the sound has ended."""
        start, end = values.get("start", 0), min(values["end"], self._seconds(clip.file, clip.track) or values["end"])
        if end <= start:
            raise InputError(f"The cue from {start:g} to {values['end']:g} s is empty, or after the recording's end.")
        return BY_SUBTITLES, _timed(values, start, end)

    def files_of(self, recording: Path) -> list[Path]:
        """A recording, and any labels beside it."""
        return [recording, *(self._labels(recording.parent).of(recording) if recording.is_file() else [])]

    def _subtitles_beside(self, clip: Clip) -> list[Values]:
        if isinstance(clip.file, bytes) or clip != Clip(clip.file, track=clip.track):
            return []
        labels = self._labels(Path(clip.file).parent).of(Path(clip.file))
        if not labels or labels[0].suffix.lower() not in SUBTITLE_SUFFIXES:
            return []
        records = list(labelled_records(Path(clip.file), labels, clip.track))
        if records[0].problem:
            raise InputError(records[0].problem)
        return [{name: record.values[name] for name in ("start", "end", "text")} for record in records]

    def _at_pauses(self, values: Values, clip: Clip) -> list[Piece]:
        sides = [clip]
        if self.settings.by_channel and clip.channel is None:
            with open_track(clip.file, clip.track) as stream:
                sides = [replace(clip, channel=number) for number in range(stream.channels)]
        spans = sorted((*span, side.channel) for side in sides for span in self.finder(side))
        if not spans:
            raise InputError("No speech was found in the recording.")
        return [
            (BY_PAUSES, _timed(values, start, end) | ({} if channel is None else {"channel": channel}))
            for start, end, channel in spans
        ]

    def __call__(self, row: Row, index: int) -> list[Piece]:
        plain = plain_columns(row)
        if len(plain["audio"]) != 1:
            raise InputError(f"The row has {len(plain['audio'])} clips, and a row to be cut must have one.")
        (clip,), limit = plain["audio"], self.settings.max_seconds
        if row.record.layout == SUBTITLED:
            return [self._cue(self.job.manifest_row(plain, index), clip)]
        clip.check_header(float("inf"))
        values = self.job.manifest_row(plain, index)
        # An empty text is the label of a clip with no speech.
        if values.get("text") == "" or any(values.get(name) for name in ("text", "response", "messages")):
            if (clip.stated_seconds() or len(clip.read(limit)) / SAMPLE_RATE) <= limit + LENGTH_SLACK_SECONDS:
                return [(UNCUT, values)]
            raise InputError(
                f"The recording is over {limit:g} s, and its text has no times to cut it by. "
                f"Give subtitles, or remove the text and let `prepare transcribe` label the segments."
            )
        values.pop("text", None)
        return [self._cue(values | cue, clip) for cue in self._subtitles_beside(clip)] or self._at_pauses(values, clip)

    def joined(self, pieces: Iterable[Piece]) -> Iterator[Piece]:
        """A cue is a line on a screen, not a sentence, so cues that follow closely become one row."""
        for (way, _), run in itertools.groupby(pieces, lambda piece: (piece[0], piece[1]["audio"])):
            if way != BY_SUBTITLES:
                yield from run
                continue
            cues = sorted((values for _, values in run), key=lambda cue: cue["start"])
            spans = [(cue["start"], cue["end"]) for cue in cues]
            for group in join_spans(spans, self.settings.max_seconds, self.settings.pause_seconds):
                first, text = cues[group[0]], " ".join(cues[place]["text"] for place in group)
                yield way, _timed(first | {"text": text}, first["start"], max(spans[place][1] for place in group))


def run(settings: SegmentSettings) -> None:
    at_least(1, settings, "max_seconds")
    at_least(0, settings, "pause_seconds")
    if not 0 < settings.threshold < 1:
        raise InputError(f"threshold must lie between 0 and 1, not {settings.threshold:g}.")
    job = Job(settings)
    cutter, ways, lengths = Cutter(settings, job), collections.Counter[str](), []

    def rows(results: Iterable[Any]) -> Iterator[Values]:
        for way, values in cutter.joined(piece for pieces in results for piece in pieces):
            ways[way] += 1
            if way == BY_SUBTITLES:
                lengths.append(values["duration"])
            yield values

    with job.run("Segmenting", 1, cutter, files_of=cutter.files_of) as results:
        job.write(job.output.name, rows(results()))
        log.info("Made %d rows: %s.", ways.total(), ", ".join(f"{count} {way}" for way, count in ways.items()))
        if too_long := sum(length > settings.max_seconds for length in lengths):
            log.warning("%d cue(s) are longer than --max_seconds by themselves, and were kept whole.", too_long)
        if ways[BY_PAUSES]:
            log.info("The rows that were cut at pauses have no text. `prepare transcribe` labels them.")
