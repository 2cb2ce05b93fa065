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
_ROWS_WARNED_OF = 5
# A share of fewer rows than this says little about the whole.
_ROWS_TO_JUDGE = 1000


def too_many_skipped(count: int, total: int, limit: float, example: SkippedRow) -> InputError:
    return InputError(
        f"{count} of {total} rows of {example.set} cannot be used, which is over max_skipped_share ({limit:g}). "
        f"For example, {example}"
    )


class SkipLog:
    """Each row is listed once, however many passes meet it. Every rank keeps the list, and one writes it."""

    def __init__(self, folder: Path, writes: bool, max_share: float) -> None:
        self.path, self.writes, self.max_share = folder / SKIPPED_FILE, writes, max_share
        self.rows: dict[tuple[str, str, int], SkippedRow] = {}

    def keep_earlier(self) -> None:
        """For a resumed run, whose earlier steps will not be met again."""
        lines = self.path.read_bytes().splitlines() if self.path.exists() else []
        for line in lines:
            with contextlib.suppress(ValueError):  # a kill may have cut the last line
                row = SkippedRow(**json.loads(line))
                self.rows[row.set, row.file, row.line] = row

    def start(self) -> None:
        if self.writes and (self.rows or self.path.exists()):
            self.path.write_text("".join(map(self._line, self.rows.values())), encoding="utf-8")

    @staticmethod
    def _line(row: SkippedRow) -> str:
        return json.dumps(dataclasses.asdict(row)) + "\n"

    def add(self, skipped: Iterable[SkippedRow]) -> None:
        for row in skipped:
            if (row.set, row.file, row.line) not in self.rows:
                self.rows[row.set, row.file, row.line] = row
                if len(self.rows) <= _ROWS_WARNED_OF:
                    log.warning("Skipped %s", row)
                if self.writes:
                    with self.path.open("a", encoding="utf-8") as file:
                        file.write(self._line(row))

    def check(self, set_names: set[str], rows_met: int, rows_in_all: int) -> None:
        judged = min(max(rows_met, _ROWS_TO_JUDGE), rows_in_all)
        if len(self.rows) > self.max_share * judged:
            lost = [row for row in self.rows.values() if row.set in set_names]
            if len(lost) > self.max_share * judged:
                error = too_many_skipped(len(lost), judged, self.max_share, lost[-1])
                raise InputError(f"{error} All are listed in {self.path}.")
