"""A reference to some audio, which is decoded only when it is needed."""

import functools
import hashlib
import os
from dataclasses import dataclass

import numpy as np

from ultravox.model.audio.audio_files import (
    TELEPHONE_FORMATS,
    check_header,
    describe,
    known_seconds,
    open_track,
)
from ultravox.model.audio.waveforms import SAMPLE_RATE, read_audio
from ultravox.model.input_errors import InputError

AUDIO_SUFFIXES = (
    *(".wav", ".w64", ".flac", ".aif", ".aiff", ".aifc", ".au", ".snd", ".caf", ".sph", ".nist", ".wv", ".ape"),
    *(".mp3", ".mp2", ".ogg", ".oga", ".opus", ".spx", ".m4a", ".m4b", ".aac", ".ac3", ".wma", ".mka"),
    *(".mp4", ".webm", ".mkv", ".mov", ".3gp", ".amr", ".awb", ".gsm", ".g722", ".sln", *TELEPHONE_FORMATS),
)
# One frame of an encoder's features.
_SHORTEST_SAMPLES = SAMPLE_RATE // 100


@functools.lru_cache(maxsize=4096)
def _file_digest(path: str, _version: tuple[int, ...]) -> str:
    with open(path, "rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


@dataclass(frozen=True)
class Clip:
    file: str | bytes
    start: float = 0.0
    end: float | None = None
    channel: int | None = None
    track: int | None = None

    def read(self, max_seconds: float) -> np.ndarray:
        samples = read_audio(self.file, self.start, self.end, self.channel, max_seconds, self.track)
        if len(samples) < _SHORTEST_SAMPLES:
            raise InputError(f"{describe(self.file)} gives a clip of under 10 ms, which is too short to hear.")
        return samples

    def stated_seconds(self) -> float | None:
        """The length, with nothing decoded."""
        with open_track(self.file, self.track) as stream:
            end = self.end or known_seconds(stream, self.file)
        return None if end is None else end - self.start

    def check_header(self, max_seconds: float) -> None:
        """Raises InputError for what can be known to be wrong with nothing decoded."""
        with open_track(self.file, self.track) as stream:
            check_header(stream, self.file, (self.start, self.end), self.channel, max_seconds)

    def digest(self) -> str:
        """Names the sound itself: the same for a copy, and different once the file is overwritten."""
        if isinstance(self.file, bytes):
            content = hashlib.sha256(self.file).hexdigest()
        else:
            try:
                status = os.stat(self.file)
                content = _file_digest(self.file, (status.st_ino, status.st_size, status.st_ctime_ns))
            except FileNotFoundError as error:
                raise InputError(f"The audio file {self.file} does not exist.") from error
            except OSError as error:
                raise InputError(f"The audio file {self.file} cannot be read: {error.strerror}.") from error
        return f"{content}:{self.start}:{self.end}:{self.channel}" + (f":{self.track}" if self.track else "")
