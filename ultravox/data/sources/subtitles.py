"""Reads SubRip and WebVTT subtitles. FFmpeg's readers would pass over a mistyped cue in silence."""

import html
import itertools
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
# A file scrolls if this share of its cues of several lines begin with the end of the cue before.
_SCROLLING_SHARE = 0.25
_TOUCHING_SECONDS = 0.1


class Cue(NamedTuple):
    start: float
    end: float
    text: str
    line: int


def _seconds(hours: str | None, minutes: str, seconds: str) -> float:
    return int(hours or 0) * 3600 + int(minutes) * 60 + float(seconds.replace(",", "."))


def _spoken(body: list[str], is_last: bool, is_vtt: bool) -> list[str]:
    """A cue's own lines, of those up to the next timing: not the next cue's number or name, and no comments."""
    blocks = [block.split("\n") for block in re.split(r"\n{2,}", "\n".join(["", *body]).rstrip("\n"))]
    if not is_last and (blocks[-1][-1].isdecimal() if not is_vtt else len(blocks) > 1 and body[-1]):
        blocks[-1].pop()
    kept = [blocks[0], *(block for block in blocks[1:] if block and not (is_vtt and _NOT_A_CUE.match(block[0])))]
    lines = (html.unescape(_MARKUP.sub("", line)).strip() for block in kept for line in block)
    return list(filter(None, lines))


def _lines_carried(before: Cue, cue: Cue) -> int:
    """How many of a cue's first lines, short of all of them, were the last lines of the cue before."""
    shown, lines = before.text.split("\n"), cue.text.split("\n")
    return max((count for count in range(1, len(lines)) if shown[-count:] == lines[:count]), default=0)


def _unscrolled(cues: list[Cue], has_word_times: bool) -> list[Cue]:
    """Scrolling captions show a line in several cues, or keep its cue up through the next. It is said only once."""
    pairs = list(itertools.pairwise(cues))
    carried = [_lines_carried(*pair) for pair in pairs]
    if has_word_times or sum(map(bool, carried)) > _SCROLLING_SHARE * sum("\n" in cue.text for cue in cues):
        cues = cues[:1]
        for (before, cue), count in zip(pairs, carried, strict=True):
            stays = f"\n{before.text}".endswith(f"\n{cue.text}") and cue.start - before.end < _TOUCHING_SECONDS
            if count or not stays:
                cues.append(cue._replace(text=cue.text.split("\n", count)[-1]))
    elif sum(before.start < cue.start < before.end for before, cue in pairs) > max(len(pairs) / 2, 1):
        ends = [min(before.end, cue.start) if before.start < cue.start else before.end for before, cue in pairs]
        cues = [cue._replace(end=end) for cue, end in zip(cues, [*ends, cues[-1].end], strict=True)]
    return cues


def read_cues(path: Path, delay: float = 0.0) -> list[Cue]:
    """The cues that have words, in order of time, counted from `delay` seconds in."""
    timings: list[tuple[int, re.Match[str]]] = []
    lines = [line.strip() for line in text_lines(path)]
    for place, line in enumerate(lines):
        if timing := _TIMING.fullmatch(line):
            timings.append((place, timing))
        elif _LIKE_A_TIMING.match(line) or re.match(r"[\d:.,\s]*-->\s*\d", line):
            raise InputError(f"{path}, line {place + 1} must be like 00:01:02,500 --> 00:01:04,000, not {line!r:.60}.")
    cues = []
    for (place, timing), end in zip(timings, [*(place for place, _ in timings[1:]), len(lines)], strict=False):
        spoken = _spoken(lines[place + 1 : end], end == len(lines), path.suffix.lower() == ".vtt")
        times = [max(round(_seconds(*clock) - delay, 6), 0.0) for clock in (timing.groups()[:3], timing.groups()[3:])]
        cues.append(Cue(times[0], times[1], "\n".join(spoken), place + 1))
    cues = _unscrolled(sorted(cues, key=lambda cue: cue.start), any(re.search(_WORD_TIME + "<c", one) for one in lines))
    if not (cues := [cue._replace(text=cue.text.replace("\n", " ")) for cue in cues if cue.text]):
        raise InputError(f"{path} has no subtitles.")
    return cues
