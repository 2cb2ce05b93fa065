"""Records finished batches of a long job, so that the same command continues after a kill."""

import contextlib
import itertools
import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from ultravox.model.input_errors import InputError
from ultravox.runtime.durable_files import explained_write_errors, locked
from ultravox.runtime.progress import Progress

log = logging.getLogger(__name__)


class Journal:
    """A line for the job's `identity`, then a line for each batch's result."""

    def __init__(self, path: Path, identity: Any) -> None:
        self.path, header = path, json.dumps(identity, sort_keys=True, default=str).encode() + b"\n"
        self.batches_done = max(sum(1 for _ in self._lines()) - 1, 0)
        if not self.batches_done:
            with explained_write_errors(path):
                path.write_bytes(header)
        elif next(self._lines()) != header:
            raise InputError(f"{path} is unfinished work on other input or options. Restore them, or delete it.")
        self.keep_first(self.batches_done)

    def _lines(self) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            yield from (line for line in file if line.endswith(b"\n"))  # a kill may have cut the last

    def keep_first(self, batches: int) -> None:
        os.truncate(self.path, sum(map(len, itertools.islice(self._lines(), 1 + batches))))
        self.batches_done = batches

    def add(self, result: Any) -> None:
        with explained_write_errors(self.path), self.path.open("ab") as file:
            file.write(json.dumps(result).encode() + b"\n")
        self.batches_done += 1

    def results(self) -> Iterator[Any]:
        return map(json.loads, itertools.islice(self._lines(), 1, None))

    def work_through(
        self, rows: int, batch_size: int, work: Callable[[Iterator[range]], Iterable[Any]], label: str
    ) -> None:
        """`work` takes the batches that are left, and gives their results in order."""
        done = min(self.batches_done * batch_size, rows)
        if done:
            log.info("Continuing after row %d of %d.", done, rows)
        batches = (range(start, min(start + batch_size, rows)) for start in range(done, rows, batch_size))
        with contextlib.closing(Progress(label, rows, "row", done)) as progress:
            for result in work(batches):
                self.add(result)
                progress.advance(min(batch_size, rows - progress.done))


@contextlib.contextmanager
def journal(path: Path, identity: Any) -> Iterator[Journal]:
    """The journal is deleted once the block has ended without an error."""
    with locked(path):
        opened = Journal(path, identity)
        try:
            yield opened
        except BaseException:
            if not opened.batches_done:
                path.unlink(missing_ok=True)
            raise
        path.unlink(missing_ok=True)
