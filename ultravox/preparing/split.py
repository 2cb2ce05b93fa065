"""Divides a set into train, validation and test."""

import collections
import logging
import os
import random
import unicodedata
from collections.abc import Iterable
from typing import Any

import regex
from scipy.cluster.hierarchy import DisjointSet

from ultravox.data.clips import Clip
from ultravox.data.data_set import Row
from ultravox.data.sources.records import column_name
from ultravox.model.input_errors import InputError
from ultravox.preparing.jobs import Job, Values, plain_columns
from ultravox.preparing.settings import SplitSettings

log = logging.getLogger(__name__)

_BATCH_ROWS = 500
RECORDING, SPEAKER, SENTENCE = "recording", "speaker", "sentence"
_COLUMNS = {RECORDING: ("recording", "recording_id"), SPEAKER: ("speaker", "speaker_id", "client_id", "spk", "spk_id")}
_ADVICE = "Choose what must stay together: --group_by speaker, text, another column, or audio for recordings alone."
# Rows linked through many others can leave a held-out split next to nothing.
_LEAST_OF_A_SHARE = 0.25

# What a row may share with others: its kind, and its value.
Trait = tuple[str, str]


def _sentences(values: Values) -> list[str]:
    """Apart from letter case, spacing and punctuation. A typed row is known by its conversation."""
    text = values.get("text") or ("" if values["audio"] else str(values.get("messages") or values.get("prompt") or ""))
    texts = text if isinstance(text, list) else [text]
    return [regex.sub(r"[\p{P}\s]", "", unicodedata.normalize("NFKC", str(text)).casefold()) for text in texts]


def _recording(file: str | bytes) -> str:
    """By its content, so that a copy is the same. A manifest can be split where its audio is not."""
    return Clip(file).digest() if isinstance(file, bytes) or os.path.isfile(file) else os.path.realpath(file)


def _traits(row: Row, values: Values, group_by: str | None) -> list[Trait]:
    columns = {column_name(name): value for name, value in row.record.values.items()}

    def cell(name: str) -> str:
        return "" if columns.get(name) is None else str(columns[name]).strip().casefold()

    traits = [(RECORDING, _recording(clip.file)) for clip in values["audio"]]
    traits += [(kind, cell(name)) for kind, names in _COLUMNS.items() for name in names]
    traits += [(SENTENCE, sentence) for sentence in _sentences(values)]
    if group_by and group_by not in (RECORDING, SENTENCE):
        if not (value := next(filter(None, map(cell, _COLUMNS.get(group_by, [group_by]))), None)):
            raise InputError(f"The row has no '{group_by}'. Its columns are: {', '.join(columns)}.")
        traits.insert(0, (group_by, value))
    return [(kind, value) for kind, value in traits if value]


def _groups(rows: Iterable[list[Trait]]) -> list[str]:
    """Each row's group. Rows that share a trait are in one, and so are all that either shares a trait with."""
    linked, firsts = DisjointSet(), []
    for number, traits in enumerate(rows):
        firsts.append(traits[0] if traits else ("row", str(number)))
        for trait in (firsts[-1], *traits):
            linked.add(trait)
            linked.merge(firsts[-1], trait)
    return [" ".join(linked[first]) for first in firsts]


def assign_groups(sizes: dict[str, int], shares: dict[str, float], seed: int) -> dict[str, str]:
    """Each held-out split takes at least one group, then any that brings it nearer to its share."""
    wanted = {name: share * sum(sizes.values()) for name, share in shares.items() if share}
    if len(sizes) <= len(wanted):
        raise InputError(f"{len(sizes)} group(s) cannot fill {len(wanted) + 1} splits.")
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
    job, group_by = Job(settings, into_folder=True), settings.group_by and column_name(settings.group_by)
    group_by = {"audio": RECORDING, "text": SENTENCE}.get(group_by or "", group_by)
    kept_together = {RECORDING, group_by} if group_by else {RECORDING, SPEAKER, SENTENCE}

    def read(row: Row, index: int) -> list[Any]:
        plain = plain_columns(row)
        return [_traits(row, plain, group_by), job.manifest_row(plain, index)]

    with job.run("Splitting", _BATCH_ROWS, read) as results:
        groups = _groups([(kind, value) for kind, value in traits if kind in kept_together] for traits, _ in results())
        kinds = " or ".join(sorted({kind for traits, _ in results() for kind, _ in traits} & kept_together))
        log.info("Rows that share a %s stay together.", kinds)
        try:
            homes = assign_groups(collections.Counter(groups), shares, settings.seed)
            sizes = collections.Counter(homes[group] for group in groups)
            for name, share in shares.items():
                if not group_by and sizes[name] < _LEAST_OF_A_SHARE * share * len(groups):
                    raise InputError(f"only {sizes[name]} of {len(groups)} rows are left for {name}.")
        except InputError as error:
            job.abandon()
            raise InputError(f"With rows that share a {kinds} kept together, {error} {_ADVICE}") from error
        places = collections.defaultdict(set)
        for group, (traits, _) in zip(groups, results(), strict=True):
            for kind, value in traits:
                places[kind, value].add(homes[group])
        for kind, count in collections.Counter(kind for (kind, _), names in places.items() if len(names) > 1).items():
            log.info("As --group_by allows, %d %s(s) are in more than one split.", count, kind)
        for name in sorted(sizes):
            rows = (values for group, (_, values) in zip(groups, results(), strict=True) if homes[group] == name)
            job.write(f"{name}.jsonl", rows)
            log.info("%s: %d rows in %d groups.", name, sizes[name], list(homes.values()).count(name))
