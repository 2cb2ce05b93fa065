"""Reads the clips that a row's columns name."""

import contextlib
import math
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from ultravox.data.clips import Clip
from ultravox.data.layouts.columns import Columns
from ultravox.data.layouts.foreign_turns import clip_list
from ultravox.data.sources.records import is_present
from ultravox.model.audio.audio_files import with_header
from ultravox.model.input_errors import InputError

_SPAN_KEYS = ("start", "offset", "start_time", "end", "end_time")
_SAME_LENGTH_SECONDS = 0.1


def _number(values: dict[str, Any], *names: str) -> float | None:
    value = next((values[name] for name in names if is_present(values.get(name))), None)
    if value is None or not str(value).strip():
        return None
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        clock = re.fullmatch(r"\s*(\d{1,3}):(\d\d):(\d\d(?:\.\d+)?)\s*", str(value))
        number = int(clock[1]) * 3600 + int(clock[2]) * 60 + float(clock[3]) if clock else math.nan
    if not 0 <= number < math.inf:
        raise InputError(f"'{names[0]}' must be a number from 0 up, such as 1.5, not {value!r:.60}.")
    return number


def locate(value: Any, folder: Path, is_foreign: bool) -> str | bytes:
    if isinstance(value, dict):
        if isinstance(value.get("bytes"), bytes):
            return with_header(value["bytes"], str(value.get("path")))
        value = value["bytes"] if value.get("bytes") is not None else value.get("path")
    if isinstance(value, bytes):
        return value
    if not isinstance(value, str) or "\0" in value:
        raise InputError(f"'audio' must be a path or {{bytes, path}}, not {value!r:.60}.")
    if re.match(r"[a-z]\w+://", written := value.strip().removeprefix("file://")):
        raise InputError(f"The audio {written:.80} is a URL, which is never fetched. Download it, and give its path.")
    try:
        # A manifest made on Windows, and Common Voice, which keeps its audio in clips/.
        candidates = [folder / os.path.expanduser(written), folder / written, folder / written.replace("\\", "/")]
        candidates += [folder / "clips" / written, *([Path(written).absolute()] if is_foreign else [])]
        return str(next((path for path in candidates if path.is_file()), candidates[0]))
    except (OSError, UnicodeError) as error:
        raise InputError(f"The audio path {written!r:.80} cannot be read: {error}.") from error


def _span(values: dict[str, Any], duration_ends: bool) -> tuple[float, float | None]:
    start, end = _number(values, *_SPAN_KEYS[:3]), _number(values, *_SPAN_KEYS[3:])
    if end is None and (start is not None or duration_ends) and (length := _number(values, "duration")):
        end = (start or 0.0) + length
    if end is not None and end <= (start or 0.0):
        raise InputError(f"The segment from {start or 0:g} to {end:g} s is empty.")
    return start or 0.0, end


def _index(name: str, own: dict[str, Any], row: dict[str, Any]) -> int | None:
    """A clip's own channel or track, or else its row's."""
    if (index := _number(own if is_present(own.get(name)) else row, name)) is not None and not index.is_integer():
        raise InputError(f"'{name}' must be a whole number, not {index:g}.")
    return None if index is None else int(index)


def _unless_already_cut(clip: Clip) -> Clip:
    """Many corpora give a clip that is already cut, with the times that it had in its recording."""
    whole = replace(clip, start=0.0, end=None)
    with contextlib.suppress(InputError):  # reading the clip will say why
        seconds = whole.stated_seconds() if clip.start > _SAME_LENGTH_SECONDS else None
        if seconds and clip.end and abs(clip.end - clip.start - seconds) < _SAME_LENGTH_SECONDS:
            return whole
    return clip


def read_clips(columns: Columns, folder: Path | None) -> list[Clip]:
    """A clip may have its own segment, channel and track, in place of the row's."""
    if not (files := clip_list(columns.values.get("audio"))):
        return []
    # In NeMo's manifests a duration is always a segment's.
    span = _span(columns.values, columns.origins.get("audio") == "audio_filepath" and len(files) == 1)
    if len(files) > 1 and any(span):
        raise InputError("'start' and 'end' apply to a row with one clip. Write each clip as {path, start, end}.")
    clips = []
    for file in files:
        own = file if isinstance(file, dict) else {}
        has_span = any(is_present(own.get(key)) for key in _SPAN_KEYS)
        if has_span and any(span):
            raise InputError("Both the row and its 'audio' give a segment. Remove one.")
        channel, track = (_index(name, own, columns.values) for name in ("channel", "audio_track"))
        start, end = _span(own, False) if has_span else span
        clips.append(Clip(locate(file, folder or Path(), columns.is_foreign), start, end, channel, track))
    return list(map(_unless_already_cut, clips)) if columns.origins.get("start") == "start_time" else clips
