"""Reads SubRip and WebVTT subtitles. FFmpeg's readers would pass over a mistyped cue in silence."""

import html
import re
from pathlib import Path
from typing import NamedTuple

from ultravox.data.sources.text_files import text_lines
from ultravox.model.input_errors import InputError

SUBTITLE_SUFFIXES = (".srt", ".vtt")
_TIME = r"(?:(\d{1,4}):)?(\d\d?):(\d\d?(?:[.,]\d{1,6})?)"
_TIMING = re.compile(rf"{_TIME}\s*-->\s*{_TIME}(?:\s.*)?")
_LIKE_A_TIMING = re.compile(r"\d+:\d+[\d:.,]*\s*\S{0,2}>|\d\s*-->\s*\d+:")
_WORD_TIME = r"<\d+:[\d:.]+>"
_TAG = r"</?(?:[ibuscv]|font|lang|ruby)(?:[ .][^<>]*)?>|<rt>[^<]*</rt>"
_MARKUP = re.compile("|".join([_TAG, _WORD_TIME, r"\{\\[^{}]*\}"]), re.IGNORECASE)
_NOT_A_CUE = re.compile(r"(NOTE|STYLE|REGION|WEBVTT)(\s|$)")


class Cue(NamedTuple):
    start: float
    end: float
    text: str
    line: int


def _seconds(hours: str | None, minutes: str, seconds: str) -> float:
    return round(int(hours or 0) * 3600 + int(minutes) * 60 + float(seconds.replace(",", ".")), 6)


def _spoken(body: list[str], is_last: bool, is_vtt: bool) -> list[str]:
    """A cue's own lines, of those up to the next timing: not the next cue's number or name, and no comments."""
    blocks = [block.split("\n") for block in re.split(r"\n{2,}", "\n".join(["", *body]).rstrip("\n"))]
    if not is_last and (blocks[-1][-1].isdecimal() if not is_vtt else len(blocks) > 1 and body[-1]):
        blocks[-1].pop()
    kept = [blocks[0], *(block for block in blocks[1:] if block and not (is_vtt and _NOT_A_CUE.match(block[0])))]
    lines = (html.unescape(_MARKUP.sub("", line)).strip() for block in kept for line in block)
    return list(filter(None, lines))


def read_cues(path: Path) -> list[Cue]:
    """The cues that have words, in order of time."""
    timings: list[tuple[int, re.Match[str]]] = []
    lines = [line.strip() for line in text_lines(path)]
    for place, line in enumerate(lines):
        if timing := _TIMING.fullmatch(line):
            timings.append((place, timing))
        elif _LIKE_A_TIMING.match(line) or re.match(r"[\d:.,\s]*-->\s*\d", line):
            raise InputError(f"{path}, line {place + 1} must be like 00:01:02,500 --> 00:01:04,000, not {line!r:.60}.")
    # YouTube's own captions scroll, so each cue starts with the last line of the one before.
    scrolls = any(re.search(_WORD_TIME + "<c", line) for line in lines)
    cues, shown = [], [""]
    for (place, timing), end in zip(timings, [*(place for place, _ in timings[1:]), len(lines)], strict=False):
        spoken = _spoken(lines[place + 1 : end], end == len(lines), path.suffix.lower() == ".vtt")
        if new := spoken[1:] if scrolls and spoken[:1] == shown[-1:] else spoken:
            times = _seconds(*timing.groups()[:3]), _seconds(*timing.groups()[3:])
            cues.append(Cue(*times, " ".join(new), place + 1))
        shown = spoken
    if not cues:
        raise InputError(f"{path} has no subtitles.")
    return sorted(cues, key=lambda cue: cue.start)
