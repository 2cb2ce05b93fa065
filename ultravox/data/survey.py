"""Says how each set was understood, and refuses one whose audio would go unheard."""

import collections
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import jinja2

from ultravox.data.conversations import Conversation, columns_of, read_whole_conversation
from ultravox.data.data_set import DataSet, Row, SkippedRow
from ultravox.data.layouts.columns import Columns
from ultravox.data.layouts.foreign_turns import MarkerWithoutClip, clip_list
from ultravox.data.layouts.templates import TEMPLATE_KEYS
from ultravox.data.settings import SetEntry
from ultravox.data.sources.records import column_name, is_present
from ultravox.model.input_errors import InputError
from ultravox.runtime.progress import tracked

log = logging.getLogger(__name__)

SAMPLED_ROWS = 200
# Looked through for one clip, if the sample has none.
_SEARCHED_ROWS = 20_000


def _template_columns(entry: SetEntry) -> set[str]:
    trees = (jinja2.Environment().parse(getattr(entry, key) or "") for key in TEMPLATE_KEYS)
    return {column_name(node.name) for tree in trees for node in tree.find_all(jinja2.nodes.Name)}


def _overruled(columns: Columns, entry: SetEntry, conversation: Conversation) -> set[str]:
    """Our columns that the row has, but that something else takes the place of."""
    values, asks = columns.values, entry.user_template is not None
    messages = [] if asks else [turn["role"] for turn in values.get("messages", [])]
    when = {
        ("text", "start", "end", "channel", "audio_track", "duration", "hot_words"): not conversation.clips,
        ("text",): entry.transcript_template is not None,
        ("prompt",): asks or "messages" in columns.origins,
        ("messages",): asks,
        ("response",): entry.assistant_template is not None or messages[-1:] == ["assistant"],
        ("system",): entry.system_prompt_template is not None or "system" in messages,
    }
    return {name for names, holds in when.items() if holds for name in names}


@dataclass
class Survey:
    """What some rows of a set hold. `used` gives each used column's meaning."""

    data_set: DataSet
    rows: int = 0
    readable: int = 0
    with_audio: int = 0
    silent: int = 0
    layouts: collections.Counter[str] = field(default_factory=collections.Counter)
    used: dict[str, str] = field(default_factory=dict)
    seen: dict[str, None] = field(default_factory=dict)
    lone_marker: SkippedRow | None = None

    def add(self, row: Row) -> None:
        self.rows += 1
        self.seen |= {column_name(name): None for name, value in row.record.values.items() if is_present(value)}
        try:
            columns = columns_of(row.record, row.entry)
            self.layouts[columns.layout] += 1
            self.readable += 1
            self.with_audio += bool(clip_list(columns.values.get("audio")))
        except InputError:
            return  # whatever uses the row lists it
        try:
            conversation = read_whole_conversation(row.record, row.entry)
            overruled = _overruled(columns, row.entry, conversation)
            reply = conversation.reply or {}
            says_nothing = "response" not in columns.values and not (reply.get("content") or reply.get("tool_calls"))
            self.silent += says_nothing and set(conversation.transcripts or []) == {""}
        except InputError as error:
            overruled = set()
            if isinstance(error, MarkerWithoutClip):
                self.lone_marker = self.lone_marker or SkippedRow.of(row, error)
        self.used |= {theirs: ours for ours, theirs in columns.origins.items() if ours not in overruled}

    def lines(self) -> list[str]:
        used = dict.fromkeys(sorted(_template_columns(self.data_set.entry) & self.seen.keys()), " (in a template)")
        used |= {theirs: "" if theirs == ours else f" (as {ours})" for theirs, ours in self.used.items()}
        meanings = [name + meaning for name, meaning in used.items()]
        looked_at = f"{self.rows} rows" if self.rows == self.data_set.size else f"{self.rows} sampled rows"
        return [
            f"Layout: {', '.join(self.layouts) or 'unknown'}. {self.with_audio} of {looked_at} have audio.",
            f"Columns used: {', '.join(meanings) or 'none'}.",
            f"Columns not used: {', '.join(name for name in self.seen if name not in used) or 'none'}.",
            *([f"{self.silent} have an empty transcript, which means that nothing is said."] if self.silent else []),
        ]

    def check(self) -> None:
        data_set, name = self.data_set, self.data_set.entry.name
        if data_set.entry.text_only:
            return
        declare = f"If the set is meant to be text-only, declare it so: name it as '{{name: {name}, text_only: true}}'."
        if self.lone_marker:
            raise InputError(f"{self.lone_marker} {declare}")
        if self.readable and not self.with_audio:
            looked_at = f", of {self.rows} looked at" if self.rows < data_set.size else ""
            raise InputError(
                f"No row of {name} has audio{looked_at}. Its columns are: {', '.join(self.seen)}. The one with the "
                f"audio must be called 'audio', or be the audio_field of an entry in data_sets. {declare}"
            )


def survey(data_set: DataSet, rows: Iterable[Row] | None = None) -> Survey:
    found = Survey(data_set)
    for row in data_set.sample(SAMPLED_ROWS) if rows is None else rows:
        found.add(row)
    if not (found.with_audio or data_set.entry.text_only) and found.rows < data_set.size:
        found = Survey(data_set)
        count = min(data_set.size, _SEARCHED_ROWS)
        for row in tracked(data_set.spread(count), f"Looking for audio in {data_set.entry.name}", count, "row"):
            found.add(row)
            if found.with_audio and found.rows >= SAMPLED_ROWS:
                break
    return found


def check_surveys(training: Sequence[Survey], others: Sequence[Survey]) -> None:
    for one in (*training, *others):
        one.check()
    if any(one.with_audio for one in training) and all(one.silent == one.with_audio for one in training):
        raise InputError(
            "Every training clip's transcript is empty, so the model would learn to say nothing. "
            "`prepare transcribe` labels them."
        )


def checked_surveys(training: Sequence[DataSet], others: Sequence[DataSet]) -> list[Survey]:
    """For the start of a run."""
    sets = [*training, *others]
    surveys = [survey(data_set) for data_set in tracked(sets, "Surveying the data", len(sets), "set")]
    check_surveys(surveys[: len(training)], surveys[len(training) :])
    return surveys


def log_surveys(surveys: Sequence[Survey]) -> None:
    for one in surveys:
        log.info("%s: %s", one.data_set.entry.name, " ".join(one.lines()))
