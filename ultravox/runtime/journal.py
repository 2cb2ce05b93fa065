"""Records finished batches of a long job, so that the same command continues after a kill."""

import contextlib
import json
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from tqdm import tqdm

from ultravox.model.input_errors import InputError
from ultravox.runtime.durable_files import explained_write_errors, locked

log = logging.getLogger(__name__)


class Journal:
    """A line for the job's `identity`, then a line for each batch's result."""

    def __init__(self, file: BinaryIO, identity: Any) -> None:
        self._file, self.path = file, Path(file.name)
        header = json.dumps(identity, sort_keys=True, default=str).encode() + b"\n"
        self._file.seek(0)
        first, *sizes = [self._file.readline(), *(len(line) for line in self._file if line.endswith(b"\n"))]
        if first != header and sizes:
            raise InputError(f"{self.path} is unfinished work on other input or options. Restore them, or delete it.")
        # A kill may have cut the last line.
        self._file.truncate(len(header) + sum(sizes) if first == header else 0)
        if first != header:
            self._file.write(header)
        self.batches_done = len(sizes)

    def add(self, result: Any) -> None:
        with explained_write_errors(self.path, discard=False):
            self._file.write(json.dumps(result).encode() + b"\n")
            self._file.flush()
        self.batches_done += 1

    def results(self) -> Iterator[Any]:
        self._file.seek(0)
        self._file.readline()
        return map(json.loads, self._file)

    def work_through(
        self, rows: int, batch_size: int, work: Callable[[range], Any], label: str, unit: str = "row"
    ) -> None:
        done = min(self.batches_done * batch_size, rows)
        if done:
            log.info("Continuing after %s %d of %d.", unit, done, rows)
        with tqdm(desc=label, initial=done, total=rows, unit=unit, disable=None) as bar:
            for start in range(done, rows, batch_size):
                batch = range(start, min(start + batch_size, rows))
                self.add(work(batch))
                bar.update(len(batch))


@contextlib.contextmanager
def journal(path: Path, identity: Any) -> Iterator[Journal]:
    """The journal is deleted once the block has ended without an error."""
    with locked(path), path.open("a+b") as file:
        opened = Journal(file, identity)
        try:
            yield opened
        except BaseException:
            if not opened.batches_done:
                path.unlink(missing_ok=True)
            raise
        path.unlink()
