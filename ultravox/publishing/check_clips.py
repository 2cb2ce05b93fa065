"""Chooses the clips on which an export is compared with its source. No labels are needed."""

import dataclasses
import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ultravox.cli.typed_values import convert
from ultravox.data.catalog import resolve_entry
from ultravox.data.conversations import read_conversation
from ultravox.data.data_set import Row, SkippedRow
from ultravox.data.opening import local_files, open_sets
from ultravox.data.settings import CORPUS, DatasetArgs, SetChoice, SetEntry
from ultravox.evaluation.questions import request_for
from ultravox.model.audio.processor import UltravoxProcessor
from ultravox.model.input_errors import InputError
from ultravox.model.request import Request, with_defaults
from ultravox.publishing.settings import ExportSettings
from ultravox.runs.records import recorded_settings

log = logging.getLogger(__name__)

_LIMITS = DatasetArgs(max_audio_duration_secs=30)
# Rows that the model never trained on come first.
_RUN_SETS = {"val_sets": "validation", "eval_sets": "test", "train_sets": "train"}
_SPARE_ROWS = 4  # for each that is wanted, as some may be too long, or text alone


@dataclass(frozen=True)
class CheckClips:
    """`origin` tells the user where the requests are from."""

    requests: list[Request]
    origin: str


def _request(row: Row, processor: UltravoxProcessor) -> Request:
    conversation = read_conversation(row.record, row.entry)
    if not conversation.clips:
        raise InputError("The row has no audio.")
    waveforms = [clip.read(row.max_seconds) for clip in conversation.clips]
    request = dataclasses.replace(request_for(conversation, processor.config), waveforms=waveforms)
    processor.chat.render(*with_defaults(processor.config, request))
    return request


def _requests(
    choices: Sequence[SetChoice], entries: Sequence[SetEntry], use: str, count: int, processor: UltravoxProcessor
) -> list[Request]:
    """Spread over the sets, and over the rows of each."""
    samples = [one.sample(count * _SPARE_ROWS) for one in open_sets(choices, entries, _LIMITS, use)]
    spread = [[row for start in range(_SPARE_ROWS) for row in rows[start::_SPARE_ROWS]] for rows in samples]
    skipped: list[SkippedRow] = []

    def usable() -> Iterator[Request]:
        for row in filter(None, itertools.chain.from_iterable(itertools.zip_longest(*spread))):
            try:
                yield _request(row, processor)
            except InputError as error:
                skipped.append(SkippedRow.of(row, error))

    if not (requests := list(itertools.islice(usable(), count))):
        raise InputError(f"No row of {_names(choices)} can check the export. For example, {skipped[0]}")
    return requests


def _names(choices: Sequence[SetChoice]) -> str:
    return ", ".join(choice.name for choice in choices)


def choose_clips(settings: ExportSettings, processor: UltravoxProcessor) -> CheckClips:
    """From `check_sets`, or else the run's own data if it is on this machine, or else the demo corpus."""
    recorded, count = recorded_settings(settings.model[0]), settings.check_samples
    entries = convert(recorded.get("data_sets"), list[SetEntry], "data_sets")
    if settings.check_sets:
        requests = _requests(settings.check_sets, entries, "test", count, processor)
        return CheckClips(requests, _names(settings.check_sets))
    for key, use in _RUN_SETS.items():
        try:
            choices = convert(recorded.get(key), list[SetChoice], key)
            if local := [choice for choice in choices if local_files(resolve_entry(choice.name, entries))]:
                return CheckClips(_requests(local, entries, use, count, processor), f"the run's {key}, {_names(local)}")
        except InputError as error:
            log.info("The check cannot use the run's %s. %s", key, error)
    requests = _requests([SetChoice(str(CORPUS / "test.jsonl"))], [], "test", count, processor)
    return CheckClips(requests, "the built-in demo corpus, as no data of the run is at hand; --check_sets names yours")
