"""Lists the rows that could not be used, and stops a run that loses too many."""

import contextlib
import dataclasses
import json
import logging
from collections.abc import Iterable
from pathlib import Path

from ultravox.data.data_set import SkippedRow
from ultravox.model.input_errors import InputError

log = logging.getLogger(__name__)

SKIPPED_FILE = "skipped.jsonl"
TRAIN = "train"
_ROWS_WARNED_OF = 5
# A share of fewer rows than this says little about the whole.
_ROWS_TO_JUDGE = 1000


class DataFailed(InputError):
    """Raised on every rank between the same two steps, so that they can still save together."""


def too_many_skipped(count: int, total: int, limit: float, example: SkippedRow) -> InputError:
    return InputError(
        f"{count} of {total} rows of {example.set} cannot be used, which is over max_skipped_share ({limit:g}). "
        f"For example, {example}"
    )


class SkipLog:
    """Each row is listed once, however many passes meet it. Every rank keeps the list, and one writes it."""

    def __init__(self, folder: Path, writes: bool, max_share: float, training_rows: int) -> None:
        self.path, self.writes, self.max_share = folder / SKIPPED_FILE, writes, max_share
        self.training_rows, self._has_grown = training_rows, False
        self.rows: dict[tuple[str, str, int], tuple[SkippedRow, str]] = {}

    def keep_earlier(self) -> None:
        """For a resumed run, whose earlier steps will not be met again."""
        lines = self.path.read_bytes().splitlines() if self.path.exists() else []
        for line in lines:
            with contextlib.suppress(ValueError):  # a kill may have cut the last line
                values = json.loads(line)
                # Format 1 did not note the use. Such a row counts again once training meets it.
                use, row = values.pop("use", ""), SkippedRow(**values)
                self.rows[row.set, row.file, row.line] = row, use

    def start(self) -> None:
        if self.writes and (self.rows or self.path.exists()):
            self.path.write_text("".join(self._line(*entry) for entry in self.rows.values()), encoding="utf-8")

    @staticmethod
    def _line(row: SkippedRow, use: str) -> str:
        return json.dumps(dataclasses.asdict(row) | {"use": use}) + "\n"

    def add(self, skipped: Iterable[SkippedRow], use: str = TRAIN) -> None:
        for row in skipped:
            self._has_grown |= use == TRAIN
            if (key := (row.set, row.file, row.line)) not in self.rows:
                self.rows[key] = row, use
                if len(self.rows) <= _ROWS_WARNED_OF:
                    log.warning("Skipped %s", row)
                if self.writes:
                    with self.path.open("a", encoding="utf-8") as file:
                        file.write(self._line(row, use))
            elif use == TRAIN != self.rows[key][1]:
                self.rows[key] = row, use
                self.start()

    def check(self, rows_met: int) -> None:
        """Only the rows that training lost count against its limit, which is checked when it has lost one."""
        grew, self._has_grown = self._has_grown, False
        judged = min(max(rows_met, _ROWS_TO_JUDGE), self.training_rows)
        if grew and len(self.rows) > self.max_share * judged:
            lost = [row for row, use in self.rows.values() if use == TRAIN]
            if len(lost) > self.max_share * judged:
                error = too_many_skipped(len(lost), judged, self.max_share, lost[-1])
                raise DataFailed(f"{error} All are listed in {self.path}.")
