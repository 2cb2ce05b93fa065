"""Stores the frozen encoder's frames and the teacher's final hidden states, one file for each input."""

import contextlib
import hashlib
import os
import uuid
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save

from ultravox.data.clips import Clip
from ultravox.data.tokenization import TokenSequence

_SUFFIX = ".safetensors"


@dataclass(frozen=True)
class FrozenCache:
    """An identity names all that an output depends on besides its input. None turns that half of the cache off."""

    folder: Path
    encoder_identity: str | None
    teacher_identity: str | None

    def clip_key(self, clip: Clip) -> str:
        return hashlib.sha256(f"{self.encoder_identity}\0{clip.digest()}".encode()).hexdigest()

    def teacher_key(self, sequence: TokenSequence) -> str:
        parts = (str(self.teacher_identity).encode(), sequence.ids.tobytes(), sequence.marks.astype(bool).tobytes())
        return hashlib.sha256(b"\0".join(parts)).hexdigest()

    def _path(self, key: str) -> Path:
        return self.folder / key[:2] / (key + _SUFFIX)

    def holds(self, key: str) -> bool:
        try:
            with safe_open(self._path(key), framework="pt"):
                return True
        except (OSError, SafetensorError):
            return False

    def read(self, key: str) -> dict[str, torch.Tensor] | None:
        """None if the entry is absent or damaged; the step then computes it."""
        try:
            return load(self._path(key).read_bytes())
        except (OSError, SafetensorError):
            return None

    def write(self, key: str, tensors: dict[str, torch.Tensor]) -> int:
        """Returns the entry's size. Readers see it whole or not at all."""
        path = self._path(key)
        path.parent.mkdir(parents=True, exist_ok=True)
        content = save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()})
        partial = path.with_name(f"{key}.{uuid.uuid4().hex}.partial")
        try:
            partial.write_bytes(content)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        return len(content)

    def make_room(self, wanted: set[str], new_bytes: float, limit: float) -> float:
        """Delete the longest unused entries, other than `wanted`, until `new_bytes` fit. Returns the room left."""
        used, others = 0, []
        for path in self.folder.glob("??/" + "?" * 64 + ".*"):
            with contextlib.suppress(FileNotFoundError):  # another run may be pruning too
                status = path.stat()
                used += status.st_size
                if path.name.removesuffix(_SUFFIX) in wanted:
                    os.utime(path)
                else:
                    others.append((status.st_mtime, status.st_size, path))
        for _, size, path in sorted(others):
            if used + new_bytes <= limit:
                break
            path.unlink(missing_ok=True)
            used -= size
        return limit - used
