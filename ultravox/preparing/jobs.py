"""What the tasks share: opening the input, going through it in resumable batches, and writing manifests."""

import contextlib
import dataclasses
import itertools
import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from ultravox.cli.value_checks import at_least, one_of
from ultravox.data.clips import Clip
from ultravox.data.conversations import columns_of, read_whole_conversation
from ultravox.data.data_set import DataSet, Row, SkippedRow
from ultravox.data.layouts.clip_columns import read_clips
from ultravox.data.opening import open_sets
from ultravox.data.settings import DatasetArgs, SetChoice
from ultravox.data.skip_log import SKIPPED_FILE
from ultravox.data.sources.records import TEXT_COLUMNS, column_name
from ultravox.model.audio.audio_files import open_audio
from ultravox.model.chat.messages import TOKEN_BREAK
from ultravox.model.input_errors import InputError, MissingPackage
from ultravox.model.weights.model_files import current_revision
from ultravox.preparing.settings import TaskSettings
from ultravox.runtime.durable_files import explained_write_errors
from ultravox.runtime.journal import journal
from ultravox.runtime.outputs import JOURNAL, STAGED, publish, refuse_taken, work_folder, workspace
from ultravox.runtime.ranks import Ranks
from ultravox.runtime.shared_work import assist, leading, map_on_ranks

log = logging.getLogger(__name__)

Values = dict[str, Any]
_STANDARD_COLUMNS = (
    *("text", "system", "prompt", "response", "response_was_cut", "messages", "tools", "hot_words", "duration"),
)
_COUNTS = ("batch_size", "max_tokens", "rows_per_shard", "max_samples")
_SPAN_COLUMNS = ("start", "end", "channel", "audio_track")
_ALONE = Ranks(torch.device("cpu"))


def _write_rows(path: Path, rows: Iterable[Any]) -> None:
    with explained_write_errors(path), path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def write_jsonl(path: Path, rows: Iterable[Any]) -> None:
    """For a task with no `Job`."""
    with workspace(path.parent, path.name) as work:
        _write_rows(work / STAGED / path.name, rows)
        publish(work)


def manifest_path(output: str) -> Path:
    if (path := Path(output).expanduser().absolute()).suffix != ".jsonl":
        raise InputError(f"--output must be a .jsonl file, not {output}.")
    return path


def free_name(folder: Path, stem: str, ending: str) -> str:
    """A manifest that was renamed leaves its clips and its list of skipped rows under its old name."""
    names = (f"{stem}{'' if number == 1 else f'_{number}'}{ending}" for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(folder / name))


def file_version(file: str | Path) -> list[int]:
    """Changes when the file is edited or replaced, even by one with its size and time."""
    with contextlib.suppress(OSError):
        status = os.stat(file)
        return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return []


def model_version(source: str) -> list[Any]:
    """A local model's template and generation config count too."""
    files = sorted(file for kind in ("json", "jinja", "safetensors") for file in Path(source).glob(f"*.{kind}"))
    return [current_revision(source, "model"), *map(file_version, files)]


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


def open_input(settings: TaskSettings, ranks: Ranks = _ALONE) -> DataSet:
    if not (settings.input and settings.output):
        raise InputError("Give --input and --output.")
    at_least(1, settings, *(key for key in _COUNTS if hasattr(settings, key)))
    use = one_of("input_split", settings.input_split, ("train", "validation", "test"))
    choices, args = [SetChoice(settings.input)], DatasetArgs(max_samples=settings.max_samples)
    return open_sets(choices, settings.data_sets, args, use, cache_dir=settings.cache_dir, on_one_rank=ranks.on_first)[
        0
    ]


class Job:
    """The first rank owns the work folder, and reads the rows. The others work on batches, and stage their clips."""

    def __init__(self, settings: TaskSettings, into_folder: bool = False, ranks: Ranks = _ALONE) -> None:
        self.data_set = open_input(settings, ranks)
        self.settings, self._into_folder, self._ranks = settings, into_folder, ranks
        self.output = Path(settings.output).expanduser().absolute() if into_folder else manifest_path(settings.output)
        self.folder, self._name = (self.output, "prepare") if into_folder else (self.output.parent, self.output.name)
        self.staged = work_folder(self.folder, self._name) / STAGED
        self._audio_name = ranks.on_first(self._claim_audio_folder)  # before any model loads

    def _claim_audio_folder(self) -> str:
        with workspace(self.folder, self._name) as work:
            refuse_taken(*sorted(set(self.output.iterdir()) - {work}) if self._into_folder else [self.output])
            # The rows that a killed job finished already name its folder of clips.
            begun = [path.name for path in self.staged.iterdir() if path.is_dir()]
        return "audio" if self._into_folder else next(iter(begun), free_name(self.folder, self.output.stem, "_audio"))

    def write(self, name: str, rows: Iterable[Any]) -> None:
        if self._ranks.is_first:
            _write_rows(self.staged / name, rows)

    def save_audio(self, name: str, content: bytes) -> str:
        """Returns the path that a row gives for it."""
        (self.staged / self._audio_name).mkdir(exist_ok=True)
        (self.staged / self._audio_name / name).write_bytes(content)
        return f"{self._audio_name}/{name}"

    def manifest_row(self, values: Values, index: int) -> Values:
        """`plain_columns`, with paths relative to the output. Embedded audio is written out as files."""
        clips, paths = values["audio"], []
        for number, clip in enumerate(clips):
            if isinstance(clip.file, bytes):
                with open_audio(clip.file) as container:
                    extension = container.format.name.split(",")[0].replace("mov", "m4a").replace("matroska", "webm")
                paths.append(self.save_audio(f"{index:08}-{number}.{extension}", clip.file))
            else:
                paths.append(os.path.relpath(os.path.realpath(clip.file), self.folder.resolve()))
        if not clips:
            return {name: value for name, value in values.items() if name != "audio"}
        if len(clips) == 1:
            return values | {"audio": paths[0]} | _span_of(clips[0])
        spans = zip(paths, map(_span_of, clips), strict=True)
        return values | {"audio": [{"path": path} | span if span else path for path, span in spans]}

    def abandon(self) -> None:
        """For work that cannot be finished with these options, so that the corrected command finds the output free."""
        self.staged.with_name(JOURNAL).unlink()

    def _versions(self, rows: Iterable[Row], files_of: Callable[[Path], list[Path]]) -> list[list[int]]:
        """Of the files that the rows name. The set's fingerprint covers the rows, and any audio inside them."""
        files: list[Path] = []
        for row in [] if self.data_set.source.is_stream else rows:
            with contextlib.suppress(InputError):
                clips = read_clips(columns_of(row.record, row.entry), row.record.folder)
                files += [file for clip in clips if isinstance(clip.file, str) for file in files_of(Path(clip.file))]
        return list(map(file_version, files))

    def _batch(
        self, rows: dict[int, Row], read: Callable[[Row, int], Any], finish: Callable[[list[Any]], list[Any]]
    ) -> Values:
        kept, problems = {}, {}
        for index, row in rows.items():
            try:
                kept[index] = read(row, index)
            except MissingPackage:
                raise
            except InputError as error:
                problems[index] = error
        try:
            results = dict(zip(kept, finish(list(kept.values())) if kept else [], strict=False))
        except InputError as error:
            first = rows[min(rows)].record
            raise InputError(f"In the {len(rows)} row(s) from {first.file}, line {first.line}: {error}") from error
        problems |= {index: result for index, result in results.items() if isinstance(result, InputError)}
        skipped = [dataclasses.asdict(SkippedRow.of(rows[index], problems[index])) for index in sorted(problems)]
        return {"rows": [result for index, result in results.items() if index not in problems], "skipped": skipped}

    @contextlib.contextmanager
    def run(
        self,
        label: str,
        batch_size: int,
        read: Callable[[Row, int], Any],
        finish: Callable[[list[Any]], list[Any]] = list,
        tools: Any = None,
        files_of: Callable[[Path], list[Path]] = lambda recording: [recording],
    ) -> Iterator[Callable[[], Iterator[Any]]]:
        """`read` takes each row, and `finish` each batch of what it gave. Yields a way to go through the results.

        A row is left out, and listed, if `read` raises InputError, or `finish` gives one in its place. `tools` is the
        version of the model or voices, and `files_of` is what the task reads for a recording. Only the first rank
        gets results.
        """

        def work(batch: dict[int, Row]) -> Values:
            with explained_write_errors(self.output):
                return {"versions": self._versions(batch.values(), files_of)} | self._batch(batch, read, finish)

        def work_on_ranks(batches: Iterator[range]) -> Iterator[Values]:
            return map_on_ranks(self._ranks, work, ({at: self.data_set.row(at) for at in one} for one in batches))

        def changed(batches: Iterator[Values]) -> Iterator[int]:
            for number, batch in enumerate(batches):
                own = map(self.data_set.row, rows[number * batch_size :][:batch_size])
                if batch["versions"] != self._versions(own, files_of):
                    yield number

        if not self._ranks.is_first:
            assist(self._ranks, work)
            yield lambda: iter(())
            return
        rows, options = range(self.data_set.size), dataclasses.asdict(self.settings)
        options.pop("num_processes", None)  # the batches are the same on any number
        identity = [type(self.settings).__name__, options, self.data_set.source.fingerprint, tools]
        with (
            leading(self._ranks),
            workspace(self.folder, self._name) as folder,
            explained_write_errors(self.output),
            journal(folder / JOURNAL, identity) as opened,
        ):
            opened.keep_first(next(changed(opened.results()), opened.batches_done))
            for manifest in self.staged.glob("*.jsonl"):
                manifest.unlink()  # a killed job's, which is written anew, perhaps under another name
            opened.work_through(len(rows), batch_size, work_on_ranks, label)
            skipped = [row for batch in opened.results() for row in batch["skipped"]]
            if len(skipped) == len(rows):
                self.abandon()
                raise InputError(f"No row can be used. For example, {SkippedRow(**skipped[0])}")
            yield lambda: (row for batch in opened.results() for row in batch["rows"])
            if skipped:
                name = (
                    SKIPPED_FILE if self._into_folder else free_name(self.folder, self.output.stem, f".{SKIPPED_FILE}")
                )
                self.write(name, skipped)
                log.warning("%d row(s) were left out, and are listed in %s.", len(skipped), self.folder / name)
            publish(folder)
        log.info("Used %d rows, and wrote %s.", len(rows) - len(skipped), self.output)
