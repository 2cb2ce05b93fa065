"""Checksums of the audio that a run hears, so that a resumed run notices a change. A copy elsewhere has the same.

Reading a whole corpus would delay every start. So every file's size counts, and the content of an even sample.
"""

import contextlib
import functools
import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from ultravox.data.augment.augmentation import Augmentation
from ultravox.data.conversations import columns_of
from ultravox.data.data_set import DataSet
from ultravox.data.layouts.clip_columns import locate, read_clips
from ultravox.data.sources.arrow import file_fingerprint
from ultravox.model.input_errors import InputError
from ultravox.runtime.progress import tracked

_SAMPLED_FILES = 1000
# From each end of a file: together, half a minute of 16 kHz WAV.
_SAMPLED_BYTES = 1 << 19


def _checksum(sampled: Iterable[str], sizes: Iterable[int]) -> str:
    readable = [Path(file) for file in dict.fromkeys(sampled) if os.path.isfile(file) and os.access(file, os.R_OK)]
    digest = hashlib.sha256(file_fingerprint(readable, _SAMPLED_BYTES).encode())
    for size in sizes:
        digest.update(b"%d," % size)
    return digest.hexdigest()[:12]


def _size(folder: str, written: str) -> int:
    """-1 if there is no such file."""
    # The usual places first, as `locate` takes many times longer.
    for place in (folder, f"{folder}/clips", ""):
        try:
            return os.stat(os.path.join(place, written)).st_size
        except (OSError, ValueError):
            continue
    with contextlib.suppress(OSError, InputError):
        return os.stat(locate(written, Path(folder), is_foreign=True)).st_size
    return -1


def clips_checksum(data_set: DataSet) -> str | None:
    """None if the set's own files hold its audio, as their fingerprint then covers it."""
    sampled: list[str] = []
    for row in [] if data_set.source.is_stream else data_set.spread(_SAMPLED_FILES):
        with contextlib.suppress(InputError):  # the run lists the rows that it cannot use
            clips = read_clips(columns_of(row.record, row.entry), row.record.folder)
            sampled += [clip.file for clip in clips if isinstance(clip.file, str)]
    if not sampled:
        return None
    size = functools.lru_cache(maxsize=16)(_size)  # the segments of a recording come together
    paths = tracked(
        data_set.source.audio_paths(data_set.size), f"Checking {data_set.entry.name}", data_set.size, "clip"
    )
    return _checksum(sampled, (size(*named) for named in paths))


def noise_checksum(augmentations: list[Augmentation]) -> str | None:
    files = [(file, size) for one in augmentations for file, (size, _) in one.files]
    sampled = [file for file, _ in files[:: 1 + len(files) // _SAMPLED_FILES]]
    return _checksum(sampled, (size for _, size in files)) if files else None
