"""Divides a set into train, validation and test."""

import collections
import logging
import random
from typing import Any

from ultravox.data.data_set import Row
from ultravox.data.sources.records import column_name
from ultravox.model.input_errors import InputError
from ultravox.preparing.jobs import Job, plain_columns
from ultravox.preparing.settings import SplitSettings

log = logging.getLogger(__name__)

_BATCH_ROWS = 500


def assign_groups(sizes: dict[str, int], shares: dict[str, float], seed: int) -> dict[str, str]:
    """Each held-out split takes at least one group, then any that brings it nearer to its share."""
    wanted = {name: share * sum(sizes.values()) for name, share in shares.items() if share}
    if len(sizes) <= len(wanted):
        raise InputError(
            f"{len(sizes)} group(s) cannot fill {len(wanted) + 1} splits. Change --group_by or the shares."
        )
    free = sorted(sizes)
    random.Random(seed).shuffle(free)
    homes = {}
    for place, (name, target) in enumerate(wanted.items()):
        taken, spare = 0, len(free) - (len(wanted) - place)
        for group in free:
            if spare and abs(taken + sizes[group] - target) < abs(taken - target):
                homes[group], taken, spare = name, taken + sizes[group], spare - 1
        if not taken:
            homes[min(free, key=sizes.__getitem__)] = name
        free = [group for group in free if group not in homes]
    return homes | dict.fromkeys(free, "train")


def run(settings: SplitSettings) -> None:
    shares = {"test": settings.test, "validation": settings.validation}
    if min(shares.values()) < 0 or sum(shares.values()) >= 1:
        raise InputError("--validation and --test are shares from 0 that add up to less than 1, such as 0.1.")
    job = Job(settings, into_folder=True)

    def read(row: Row, index: int) -> list[Any]:
        plain = plain_columns(row)
        values = job.manifest_row(plain, index)
        if settings.group_by is None:
            # Rows that use the same audio stay together, or the test set would hold training speech.
            if any(isinstance(clip.file, bytes) for clip in plain["audio"]):
                return [str([clip.digest() for clip in plain["audio"]]), values]
            return [str([values.get(key) for key in ("audio", "start", "end")] if "audio" in values else index), values]
        columns = {column_name(name): value for name, value in row.record.values.items()}
        if (group := columns.get(column_name(settings.group_by))) is None or not str(group).strip():
            raise InputError(f"The row has no '{settings.group_by}'. Its columns are: {', '.join(columns)}.")
        return [str(group).strip().casefold(), values]

    with job.run("Splitting", _BATCH_ROWS, read) as results:
        sizes = collections.Counter(group for group, _ in results())
        try:
            homes = assign_groups(sizes, shares, settings.seed)
        except InputError:
            job.abandon()
            raise
        for name in sorted(set(homes.values())):
            job.write(f"{name}.jsonl", (values for group, values in results() if homes[group] == name))
            groups = [group for group, home in homes.items() if home == name]
            log.info("%s: %d rows in %d groups.", name, sum(map(sizes.__getitem__, groups)), len(groups))
