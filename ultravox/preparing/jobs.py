"""What the tasks share: opening the input, going through it in resumable batches, and writing manifests."""

import contextlib
import dataclasses
import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from ultravox.cli.value_checks import at_least, one_of
from ultravox.data.clips import Clip
from ultravox.data.conversations import columns_of, read_whole_conversation
from ultravox.data.data_set import Row, SkippedRow
from ultravox.data.layouts.clip_columns import read_clips
from ultravox.data.opening import open_sets
from ultravox.data.settings import DatasetArgs, SetChoice
from ultravox.data.skip_log import SKIPPED_FILE
from ultravox.data.sources.records import TEXT_COLUMNS, column_name
from ultravox.model.audio.audio_files import open_audio
from ultravox.model.chat.messages import TOKEN_BREAK
from ultravox.model.input_errors import InputError, MissingPackage
from ultravox.preparing.settings import TaskSettings
from ultravox.runtime.durable_files import PARTIAL_SUFFIX, remove, write_atomically
from ultravox.runtime.journal import journal

log = logging.getLogger(__name__)

Values = dict[str, Any]
_STANDARD_COLUMNS = (
    *("text", "system", "prompt", "response", "response_was_cut", "messages", "tools", "hot_words", "duration"),
)
_COUNTS = ("batch_size", "max_tokens", "rows_per_shard", "max_samples")
_SPAN_COLUMNS = ("start", "end", "channel", "audio_track")


def write_jsonl(path: Path, rows: Iterable[Any]) -> None:
    write_atomically(path, (json.dumps(row, ensure_ascii=False) + "\n" for row in rows))


def new_manifest(output: str) -> Path:
    path = Path(output).expanduser().absolute()
    if path.suffix != ".jsonl":
        raise InputError(f"--output must be a .jsonl file, not {output}.")
    _refuse_used(path)
    return path


def _refuse_used(output: Path) -> None:
    if output.is_file() or (output.is_dir() and any(output.iterdir())):
        raise InputError(f"{output} already exists, and is never overwritten. Choose another --output.")


def _as_json(value: Any) -> Any:
    return json.loads(json.dumps(value, default=lambda odd: None if isinstance(odd, bytes) else str(odd)))


def plain_columns(row: Row) -> Values:
    """A row in the standard columns, with its set's templates applied and its other columns kept.

    `audio` is left as a list of clips.
    """
    record, entry = row.record, row.entry
    columns = columns_of(record, entry)
    values: Values = {"audio": read_clips(columns, record.folder)}
    values |= {name: _as_json(columns.values[name]) for name in _STANDARD_COLUMNS if name in columns.values}
    if isinstance(values.get("text"), int | float):
        values["text"] = str(columns.values["text"])
    taken = {*columns.origins.values(), *_STANDARD_COLUMNS, "audio", "audio_filepath", *_SPAN_COLUMNS, "offset"}
    for name, value in record.values.items():
        if column_name(name) not in taken:
            # A sheet's blank must not come back as the empty text that labels a silent clip.
            is_blank = record.is_from_sheet and value == "" and column_name(name) in TEXT_COLUMNS
            values["speaker" if column_name(name) == "speaker" else name] = None if is_blank else _as_json(value)
    if entry.transcript_template or entry.user_template or entry.assistant_template or entry.system_prompt_template:
        conversation = read_whole_conversation(record, entry)
        texts = [text.replace(TOKEN_BREAK, "") for text in conversation.transcripts or []]
        values |= {"text": texts[0] if len(texts) == 1 else texts} if texts else {}
        values["messages"] = [*conversation.turns, *filter(None, [conversation.reply])]
    return values


def _span_of(clip: Clip) -> Values:
    span = zip(_SPAN_COLUMNS, (clip.start or None, clip.end, clip.channel, clip.track), strict=True)
    return {name: value for name, value in span if value is not None}


class Job:
    def __init__(self, settings: TaskSettings, into_folder: bool = False) -> None:
        if not (settings.input and settings.output):
            raise InputError("Give --input and --output.")
        at_least(1, settings, *(key for key in _COUNTS if hasattr(settings, key)))
        self.settings, self.output = settings, Path(settings.output).expanduser().absolute()
        self.folder = self.output if into_folder else self.output.parent
        self._journal_path = (self.output / "work" if into_folder else self.output).with_suffix(
            PARTIAL_SUFFIX + "-work"
        )
        if not into_folder and not self._journal_path.exists():
            new_manifest(settings.output)
        elif not self._journal_path.exists():
            _refuse_used(self.output)
        use = one_of("input_split", settings.input_split, ("train", "validation", "test"))
        args = DatasetArgs(max_samples=settings.max_samples)
        (self.data_set,) = open_sets(
            [SetChoice(settings.input)], settings.data_sets, args, use, cache_dir=settings.cache_dir
        )
        self.audio_folder = self.output / "audio" if into_folder else self.output.with_name(f"{self.output.stem}_audio")

    def manifest_row(self, values: Values, index: int) -> Values:
        """`plain_columns`, with paths relative to the output. Embedded audio is written out as files."""
        clips, paths = values["audio"], []
        for number, clip in enumerate(clips):
            file = clip.file
            if isinstance(file, bytes):
                with open_audio(file) as container:
                    extension = container.format.name.split(",")[0].replace("mov", "m4a").replace("matroska", "webm")
                self.audio_folder.mkdir(parents=True, exist_ok=True)
                (path := self.audio_folder / f"{index:08}-{number}.{extension}").write_bytes(file)
                file = str(path)
            paths.append(os.path.relpath(os.path.realpath(file), self.folder.resolve()))
        if not clips:
            return {name: value for name, value in values.items() if name != "audio"}
        if len(clips) == 1:
            return values | {"audio": paths[0]} | _span_of(clips[0])
        spans = zip(paths, map(_span_of, clips), strict=True)
        return values | {"audio": [{"path": path} | span if span else path for path, span in spans]}

    def abandon(self) -> None:
        """For work that cannot be finished with these options, so that the corrected command finds the output free."""
        self._journal_path.unlink()
        if self.folder == self.output:  # it was empty at the start, so its audio is this job's
            remove(self.audio_folder)

    @contextlib.contextmanager
    def run(
        self,
        label: str,
        batch_size: int,
        read: Callable[[Row, int], Any],
        finish: Callable[[list[Any]], list[Any]] = list,
    ) -> Iterator[Callable[[], Iterator[Any]]]:
        """`read` takes each row, and `finish` each batch of what it gave. Yields a way to go through the results.

        A row for which `read` raises InputError is left out, and listed beside the output.
        """

        def work(indices: range) -> Values:
            kept, skipped = [], []
            for index in indices:
                row = self.data_set.row(index)
                try:
                    kept.append(read(row, index))
                except MissingPackage:
                    raise
                except InputError as error:
                    skipped.append(dataclasses.asdict(SkippedRow.of(row, error)))
            return {"rows": finish(kept) if kept else [], "skipped": skipped}

        identity = [type(self.settings).__name__, dataclasses.asdict(self.settings), self.data_set.source.fingerprint]
        with journal(self._journal_path, identity) as opened:
            opened.work_through(self.data_set.size, batch_size, work, label)
            skipped = [row for batch in opened.results() for row in batch["skipped"]]
            if len(skipped) == self.data_set.size:
                self.abandon()
                raise InputError(f"No row can be used. For example, {SkippedRow(**skipped[0])}")
            yield lambda: (row for batch in opened.results() for row in batch["rows"])
            if skipped:
                name = SKIPPED_FILE if self.folder == self.output else f"{self.output.stem}.{SKIPPED_FILE}"
                write_jsonl(self.folder / name, skipped)
                log.warning("%d row(s) were left out, and are listed in %s.", len(skipped), self.folder / name)
        log.info("Used %d rows, and wrote %s.", self.data_set.size - len(skipped), self.output)
