"""Stores the frozen encoder's frames and the teacher's final hidden states, one file for each input."""

import collections
import contextlib
import hashlib
import os
import uuid
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load, save

from ultravox.data.clips import Clip
from ultravox.data.tokenization import TokenSequence

# An entry is a safetensors file with its checksum at the end.
_SUFFIX = ".entry"
_CHECKSUM_BYTES = 4
_WRITES_IN_FLIGHT = 128

Tensors = dict[str, torch.Tensor]


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(_CHECKSUM_BYTES)


def entries_in(folder: Path) -> Iterator[tuple[Path, os.stat_result]]:
    for path in folder.glob("??/" + "?" * 64 + ".*"):
        with contextlib.suppress(FileNotFoundError):  # another run may be pruning
            yield path, path.stat()


@dataclass(frozen=True)
class FrozenCache:
    """An identity names all that an output depends on besides its input. None turns that half of the cache off."""

    folder: Path
    encoder_identity: str | None
    teacher_identity: str | None

    def clip_key(self, clip: Clip, variant: int) -> str:
        return hashlib.sha256(f"{self.encoder_identity}\0{clip.digest()}\0{variant}".encode()).hexdigest()

    def teacher_key(self, sequence: TokenSequence) -> str:
        parts = (str(self.teacher_identity).encode(), sequence.ids.tobytes(), sequence.marks.astype(bool).tobytes())
        return hashlib.sha256(b"\0".join(parts)).hexdigest()

    def _path(self, key: str) -> Path:
        return self.folder / key[:2] / (key + _SUFFIX)

    def holds(self, key: str) -> bool:
        return self.read(key) is not None

    def read(self, key: str) -> Tensors | None:
        """None if the entry is absent or damaged; it is then computed anew."""
        try:
            content = self._path(key).read_bytes()
        except OSError:
            return None
        body = content[:-_CHECKSUM_BYTES]
        return load(body) if body and content[-_CHECKSUM_BYTES:] == _checksum(body) else None

    def write(self, key: str, tensors: Tensors) -> None:
        """Readers see the entry whole or not at all."""
        path = self._path(key)
        path.parent.mkdir(parents=True, exist_ok=True)
        content = save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()})
        partial = path.with_name(f"{key}.{uuid.uuid4().hex}.partial")
        try:
            partial.write_bytes(content + _checksum(content))
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    @contextlib.contextmanager
    def writing_behind(self) -> Iterator[Callable[[str, Tensors], None]]:
        """A `write` that returns at once, so that the device works meanwhile. A later call raises its error."""
        pending: collections.deque[Future[None]] = collections.deque()
        with ThreadPoolExecutor(1) as writer:

            def write(key: str, tensors: Tensors) -> None:
                while pending and (pending[0].done() or len(pending) >= _WRITES_IN_FLIGHT):
                    pending.popleft().result()
                pending.append(writer.submit(self.write, key, tensors))

            yield write
            for future in pending:
                future.result()

    def make_room(self, wanted: set[str], new_bytes: float, limit: float) -> float:
        """Delete the longest unused entries, other than `wanted`, until `new_bytes` fit. Returns the room left."""
        used, others = 0, []
        for path, status in entries_in(self.folder):
            used += status.st_size
            if path.name.removesuffix(_SUFFIX) in wanted:
                with contextlib.suppress(FileNotFoundError):
                    os.utime(path)
            else:
                others.append((status.st_mtime, status.st_size, path))
        for _, size, path in sorted(others):
            if used + new_bytes <= limit:
                break
            path.unlink(missing_ok=True)
            used -= size
        return limit - used
