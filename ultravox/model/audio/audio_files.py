"""Opens audio files, and finds what can be known of them with nothing decoded."""

import contextlib
import io
import os
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from ultravox.model.input_errors import InputError, require

AudioFile = str | os.PathLike[str] | bytes

# Headers count a lossy codec's padding, and users round a segment's end.
LENGTH_SLACK_SECONDS = 0.25
# Telephone audio has no header, so only its name tells: FFmpeg's format, and the same encoding's number in an AU file.
TELEPHONE_FORMATS = dict.fromkeys((".ulaw", ".mulaw", ".ul"), ("mulaw", 1)) | dict.fromkeys(
    (".alaw", ".al"), ("alaw", 27)
)
BARE_SAMPLE_SUFFIXES = (".raw", ".pcm")
_TELEPHONE_RATE = 8000
_SIGNATURES = (b"RIFF", b".snd", b"NIST")
_MAX_END_TAG_BYTES = 512
_MAX_OGG_PAGE_BYTES = 65_307
# No recording lasts four months, and FFmpeg's clock overflows some way past that.
_LATEST_SECONDS = 1e7


def describe(file: AudioFile) -> str:
    return "The audio" if isinstance(file, bytes) else f"The audio file {file}"


def _bytes_of(file: AudioFile) -> BinaryIO:
    return io.BytesIO(file) if isinstance(file, bytes) else open(file, "rb")


def signature(file: AudioFile) -> bytes:
    with _bytes_of(file) as stream:
        return stream.read(4)


def with_header(content: bytes, name: str) -> bytes:
    """A file's bytes, in a form that can be read without its name."""
    if (known := TELEPHONE_FORMATS.get(Path(name).suffix.lower())) is None or content[:4] in _SIGNATURES:
        return content
    return struct.pack(">4s5I", b".snd", 24, len(content), known[1], _TELEPHONE_RATE, 1) + content


def open_audio(file: AudioFile) -> Any:
    """A PyAV container with at least one audio stream."""
    av = require("av", "Reading audio files")
    if not isinstance(file, bytes) and not os.path.isfile(file):
        raise InputError(f"The audio file {file} does not exist.")
    # An absolute path and one protocol, so that no name or playlist makes FFmpeg open a URL.
    source = io.BytesIO(file) if isinstance(file, bytes) else os.path.abspath(file)
    suffix, form = "" if isinstance(file, bytes) else Path(file).suffix.lower(), None
    # Bytes may be an upload, and a playlist among them must not open a file either.
    options = {"protocol_whitelist": "none" if isinstance(file, bytes) else "file"}
    try:
        if suffix in TELEPHONE_FORMATS and signature(file) not in _SIGNATURES:
            form, options["sample_rate"] = TELEPHONE_FORMATS[suffix][0], str(_TELEPHONE_RATE)
        container = av.open(source, format=form, options=options, metadata_errors="ignore")
    except (av.FFmpegError, OSError) as error:
        if suffix in BARE_SAMPLE_SUFFIXES:
            raise InputError(f"{describe(file)} has no header to give its sample rate. Convert it to WAV.") from error
        raise InputError(f"{describe(file)} is empty, damaged or not audio ({error.strerror}).") from error
    if not container.streams.audio:
        container.close()
        raise InputError(f"{describe(file)} has no audio track.")
    return container


@contextlib.contextmanager
def open_track(file: AudioFile, track: int | None = None) -> Iterator[Any]:
    """A PyAV stream. Of several, none is taken unasked: each may be another language, or one side of a call."""
    with open_audio(file) as container:
        tracks = container.streams.audio
        if (track is None and len(tracks) > 1) or not 0 <= (track or 0) < len(tracks):
            listed = ", ".join(f"{n} ({one.language})" if one.language else str(n) for n, one in enumerate(tracks))
            raise InputError(
                f"{describe(file)} has {len(tracks)} audio track(s): {listed:.200}. Choose one with audio_track, "
                "or copy it out with `ffmpeg -i FILE -map 0:a:NUMBER TRACK.flac`."
            )
        if tracks[track or 0].codec_context is None:
            raise InputError(f"{describe(file)} is in a codec that FFmpeg cannot decode.")
        yield tracks[track or 0]


def first_sound_seconds(stream: Any) -> float:
    """When the track begins, on its file's clock. A segment's times count from here."""
    return float(max(stream.start_time or 0, 0) * stream.time_base)


def stated_seconds(stream: Any) -> float | None:
    """The track's length by the header. See `length_is_guessed`."""
    if stream.duration is not None:
        return float(stream.duration * stream.time_base)
    # WebM states when a track ends, and the file's own length is that of its longest track.
    container, origin = stream.container, first_sound_seconds(stream)
    if clock := re.fullmatch(r"(\d{1,9}):(\d\d):(\d\d\.?\d*)", stream.metadata.get("DURATION", "")):
        return int(clock[1]) * 3600 + int(clock[2]) * 60 + float(clock[3]) - origin
    return None if container.duration is None or len(container.streams) > 1 else container.duration / 1e6 - origin


def id3_size(head: bytes) -> int:
    """The bytes taken by an ID3v2 tag at the start of `head`, whose size is written seven bits to a byte."""
    return 10 + sum(byte << 7 * (3 - place) for place, byte in enumerate(head[6:10])) if head[:3] == b"ID3" else 0


def _mp3_surplus(file: AudioFile) -> int | None:
    """How many more bytes an MP3 has than its first frame states, if it states any."""
    with _bytes_of(file) as stream:
        first = stream.seek(id3_size(stream.read(10)))
        frame, size = stream.read(64), stream.seek(0, os.SEEK_END)
    stated = re.search(rb"(?s)(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f].{4}(.{4})|VBRI.{6}(.{4})", frame)
    return size - first - int.from_bytes(stated[1] or stated[2]) if stated else None


def length_is_guessed(container: Any, file: AudioFile) -> bool:
    """FFmpeg guesses from the first frames' bit rate for raw AAC, and for an MP3 that is joined or has no index."""
    if container.format.name == "mp3":
        return (surplus := _mp3_surplus(file)) is None or surplus > _MAX_END_TAG_BYTES
    return container.format.name == "aac"


def known_seconds(stream: Any, file: AudioFile, enough: float = float("inf")) -> float | None:
    """The header's length or, where that is a guess, the sum of the packets' until they come to `enough`."""
    if not length_is_guessed(stream.container, file):
        return stated_seconds(stream)
    av, seconds = require("av", "Reading audio files"), 0.0
    with open_track(file) as again:
        tick = float(again.time_base)
        try:
            for packet in again.container.demux(again):
                if (seconds := seconds + (packet.duration or 0) * tick) > enough:
                    break
        except av.FFmpegError:
            return None  # decoding names the damage
    return seconds


def check_length(file: AudioFile, seconds: float, max_seconds: float) -> None:
    if seconds > max_seconds:
        raise InputError(f"{describe(file)} is too long: the limit is {max_seconds:g} s (max_audio_duration_secs).")


def _is_truncated(file: AudioFile) -> bool:
    """FFmpeg reads a WAV or Ogg file that was cut short as if it were whole, so only its own framing tells."""
    with _bytes_of(file) as stream:
        head, size = stream.read(8), stream.seek(0, os.SEEK_END)
        if head[:4] in (b"RIFF", b"RIFX"):
            # A writer that could not seek back leaves a huge length, and some miscount the header.
            return size + 64 < int.from_bytes(head[4:], "little" if head[:4] == b"RIFF" else "big") < 0x7FFF0000
        stream.seek(max(size - _MAX_OGG_PAGE_BYTES, 0) if head[:4] == b"OggS" else size)
        _, found, page = stream.read().rpartition(b"OggS\0")
    # After its signature, a page has 21 more bytes of header, a count of segments, and their sizes.
    return bool(found) and (len(page) < 22 or len(page) < 22 + page[21] + sum(page[22 : 22 + page[21]]))


def check_header(
    stream: Any, file: AudioFile, span: tuple[float, float | None], channel: int | None, max_seconds: float
) -> None:
    (start, end), channels = span, stream.channels
    if channel is not None and not 0 <= channel < channels:
        raise InputError(f"{describe(file)} has no channel {channel:g}: it has {channels}, counted from 0.")
    if _is_truncated(file):
        raise InputError(f"{describe(file)} is truncated.")
    if start > _LATEST_SECONDS:
        raise InputError(f"{describe(file)} ends before the segment from {start:g} s starts.")
    if max_seconds < float("inf"):
        last = end or known_seconds(stream, file, start + max_seconds + 1) or 0
        check_length(file, last - start - LENGTH_SLACK_SECONDS, max_seconds)


def check_wav_ends(file: AudioFile, place: int, slack_bytes: float) -> None:
    """FFmpeg stops at `place`, where the header says that the audio ends. Only chunks and tags may follow."""
    with _bytes_of(file) as stream:
        left = stream.seek(0, os.SEEK_END) - place
        stream.seek(place)
        after = stream.read(9).removeprefix(bytes(place % 2))
    if after.startswith((b"RIFF", b"RIFX")):
        raise InputError(f"{describe(file)} is several WAV files in a row. Join them with ffmpeg or sox.")
    is_chunk = re.match(rb"[\w ]{4}", after) and int.from_bytes(after[4:8], "little") <= left
    if left > slack_bytes and not (is_chunk or after.startswith((b"ID3", b"APETAGEX"))):
        mend = "ffmpeg -ignore_length 1 -i FILE MENDED.wav"
        raise InputError(f"{describe(file)} holds more audio than its header says. Mend it with `{mend}`.")
