"""Seeded properties of the file readers: what was written is read, and nothing that is not makes them crash."""

import contextlib
import csv
import gzip
import io
import json
import os
import pickle
import tracemalloc

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.data.formats import clock, write_lines
from tests.data.opened import conversations
from ultravox.data.conversations import read_conversation
from ultravox.data.data_set import Row
from ultravox.data.layouts.columns import COLUMNS, LAYOUTS
from ultravox.data.opening import open_sets
from ultravox.data.settings import DatasetArgs, SetChoice, SetEntry
from ultravox.data.sources.records import Record, estimated_seconds
from ultravox.data.survey import Survey
from ultravox.model.input_errors import InputError
from ultravox.preparing.jobs import plain_columns


def seeded(examples):
    return settings(max_examples=examples, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))


def phrases(awkward):
    pieces = st.sampled_from(["go", "007", "NA", "é", "中", "'", "\\", "#", " ", *awkward])
    return st.lists(st.lists(pieces, max_size=6).map("".join).map(str.strip).filter(bool), min_size=1, max_size=5)


def texts_in(path):
    return [row.transcripts[0] for row in conversations(path)]


@seeded(80)
@given(phrases('",;|\t\n'), st.sampled_from(",;|\t"), st.booleans(), st.booleans(), st.sampled_from(["", ".gz"]))
def test_any_sheet_that_a_spreadsheet_writes_is_read_back(tmp_path, texts, delimiter, text_first, quotes_all, zipped):
    rows = [("audio", "text"), *((f"{number}.wav", text) for number, text in enumerate(texts))]
    writer = csv.writer(sheet := io.StringIO(), delimiter=delimiter, quoting=csv.QUOTE_ALL * quotes_all)
    writer.writerows(row[::-1] if text_first else row for row in rows)
    content = sheet.getvalue().encode("utf-8-sig")
    (path := tmp_path / f"rows.csv{zipped}").write_bytes(gzip.compress(content) if zipped else content)
    try:
        assert texts_in(path) == texts
    except InputError as error:  # a cell's lines can look just like rows with stray quotes
        assert delimiter == "\t" and any("\t" in text and "\n" in text for text in texts), error


@seeded(80)
@given(phrases(['"go', 'up" ', ","]), st.booleans())
def test_a_tsv_written_with_no_quoting_keeps_every_row(tmp_path, texts, text_first):
    rows = [("audio", "text"), *((f"{number}.wav", text) for number, text in enumerate(texts))]
    write_lines(tmp_path / "rows.tsv", ("\t".join(row[::-1] if text_first else row) for row in rows))
    # A cell that is quoted whole cannot be told from a spreadsheet's.
    wanted = [text[1:-1].strip() if text[0] == text[-1] == '"' and text.count('"') == 2 else text for text in texts]
    assert texts_in(tmp_path / "rows.tsv") == wanted


def test_a_quotation_across_rows_keeps_them_apart_in_a_tsv_and_is_refused_in_a_csv(tmp_path):
    lines = ["audio\ttext", 'a.wav\t"Go', "b.wav\tup", 'c.wav\tnow"']
    write_lines(tmp_path / "rows.tsv", lines)
    assert texts_in(tmp_path / "rows.tsv") == ['"Go', "up", 'now"']
    write_lines(tmp_path / "rows.csv", (line.replace("\t", ",") for line in lines))
    with pytest.raises(InputError, match="line 2: a quote that opens here"):
        conversations(tmp_path / "rows.csv")


@seeded(30)
@given(phrases('"\n\u2028'), st.integers(1, 30), st.sampled_from(["\n", "\r\n", "\n\n"]), st.booleans())
def test_any_json_lines_are_read_back_zipped_or_not(tmp_path, texts, times, ending, zipped):
    rows = (json.dumps({"audio": "a.wav", "text": text}, ensure_ascii=False) for text in texts * times)
    content = ending.join(rows).encode()
    (path := tmp_path / f"rows.jsonl{'.gz' * zipped}").write_bytes(gzip.compress(content) if zipped else content)
    assert texts_in(path) == texts * times


@seeded(60)
@given(phrases(['"', "-", ">", "42"]), st.sampled_from(["srt", "vtt"]), st.sampled_from(["\n", "\r\n"]), st.booleans())
def test_any_subtitles_and_kaldi_text_are_read_back(tmp_path_factory, texts, kind, ending, is_named):
    folder, mark = tmp_path_factory.mktemp("cues"), "," if kind == "srt" else "."
    lines = ["WEBVTT", ""] * (kind == "vtt")
    for number, text in enumerate(texts):
        name = [str(number + 1)] if is_named or kind == "srt" else []
        lines += [*name, f"{clock(number * 31.5, mark)} --> {clock(number * 31.5 + 1, mark)}", text, ""]
    (folder / f"a.{kind}").write_bytes(ending.join(lines).encode())
    (folder / "a.wav").touch()
    found = [(row.clips[0].start, *row.transcripts) for row in conversations(folder)]
    assert found == [(number * 31.5, text) for number, text in enumerate(texts)]
    write_lines(folder / "wav.scp", (f"u{number} a.wav" for number in range(len(texts))))
    (folder / "text").write_bytes(ending.join(f"u{number}  {text}" for number, text in enumerate(texts)).encode())
    assert texts_in(folder) == texts


WORDS = ["", "a.wav", "~nobody.wav", "<audio>", "<|audio|>", "user", "human", "tool_call", "audio", "input_audio", "["]
KEYS = ["role", "content", "from", "value", "type", "text", "path", "start", "bytes", "input_audio", "url", "loss"]
VALUES = st.recursive(
    st.sampled_from([None, True, 0, -1, 1.5, 1e300, 10**400, "\ud800", *WORDS]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3),
    max_leaves=5,
)
TURNS = st.lists(
    st.fixed_dictionaries({"role": st.sampled_from(["user", "assistant", "tool_call"]), "content": VALUES}), max_size=3
)
NAMES = sorted({names[0] for table in (COLUMNS, *(one.columns for one in LAYOUTS)) for names in table.values()})


@seeded(300)
@given(
    st.sampled_from([sign for layout in LAYOUTS for sign in layout.signs] + [("audio", "start_time", "end_time")]),
    st.lists(TURNS | VALUES, min_size=3, max_size=3),
    st.dictionaries(st.sampled_from(NAMES), VALUES, max_size=3),
)
def test_any_row_is_a_conversation_or_an_input_error(sign, values, others):
    record = Record({"audio": "a.wav"} | others | dict(zip(sign, values, strict=False)), "rows", 1)
    row = Row(record, SetEntry("set"), "", 30, ())
    assert 0 <= estimated_seconds(record.values) < 1e6
    Survey(None).add(row)
    with contextlib.suppress(InputError):
        plain_columns(row)
        conversation = read_conversation(record, row.entry)
        assert sum(turn["content"].count("<|audio|>") for turn in conversation.turns) == len(conversation.clips)


def test_a_file_whose_name_starts_with_a_tilde_is_found(tmp_path):
    (tmp_path / "~tmp12.wav").touch()
    write_lines(tmp_path / "a.csv", ["audio,text", "~tmp12.wav,yes"])
    assert conversations(tmp_path / "a.csv")[0].clips[0].file == str(tmp_path / "~tmp12.wav")


@pytest.mark.parametrize("depth", [400, 100_000])
def test_deeply_nested_json_is_a_row_that_cannot_be_used(depth, tmp_path):
    nest = "[" * depth + "]" * depth
    write_lines(tmp_path / "a.jsonl", [f'{{"audio": "a.wav", "x": {nest}}}', json.dumps({"messages": nest})])
    source = open_sets([SetChoice(str(tmp_path / "a.jsonl"))], [], DatasetArgs(), "train")[0].source
    for index in range(2):
        with pytest.raises(InputError, match="nested more than 100 deep"):
            read_conversation(pickle.loads(pickle.dumps(source.record(index))), SetEntry("a"))


def test_a_line_of_a_gigabyte_is_refused_without_being_held(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"text": "')
    os.truncate(path, 1 << 30)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="line 1 is far over a row's limit, 1 MiB"):
            conversations(path)
        assert tracemalloc.get_traced_memory()[1] < 100 << 20
    finally:
        tracemalloc.stop()
