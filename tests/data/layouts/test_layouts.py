"""Rows as other trainers lay them out."""

import base64
import gzip
import json
import shutil

import numpy as np
import pytest
import soundfile

from tests import runs, tiny_models
from tests.chat_templates import NO_TOOLS_TEMPLATE, Family
from tests.data.formats import clock, write_lines, write_parquet, write_table
from tests.data.opened import conversations
from tests.recordings import read_rows, speech, spoken_rows, write_rows
from ultravox import api
from ultravox.data.conversations import read_conversation
from ultravox.data.opening import open_sets
from ultravox.data.settings import DatasetArgs, SetChoice, SetEntry
from ultravox.data.sources.records import Record
from ultravox.data.survey import checked_surveys
from ultravox.data.tokenization import ChatTokenizer
from ultravox.model.chat.messages import DEFAULT_PROMPT
from ultravox.model.input_errors import InputError
from ultravox.model.pipeline import clips_of

ASK = DEFAULT_PROMPT.replace("<|audio|>", "<audio>")


def read(row, folder=None, **entry):
    return read_conversation(Record(row, "rows", 1, folder), SetEntry("set", **entry))


def said(conversation):
    return [(turn["role"], turn["content"]) for turn in conversation.messages]


def chat(asked, reply):
    return [{"role": "user", "content": asked}, {"role": "assistant", "content": reply}]


def inline(file):
    return {"type": "input_audio", "input_audio": {"data": base64.b64encode(file.read_bytes()).decode()}}


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    """Twenty clips, each as a file and as a segment of one long recording, in every layout."""
    import lhotse

    folder = tmp_path_factory.mktemp("layouts")
    rows, parts, start = spoken_rows(folder / "beside", 20), [], 0
    for index, row in enumerate(rows):
        samples = soundfile.read(folder / "beside" / row["audio"], dtype="int16")[0]
        parts.append(samples := samples[: len(samples) // 16 * 16])  # subtitles count milliseconds
        (folder / "beside" / row["audio"]).unlink()
        soundfile.write(folder / f"beside/{index:02}.wav", samples, 16000)
        write_lines(folder / f"beside/{index:02}.txt", [row["text"]])
        row |= {"audio": f"beside/{index:02}.wav", "start": start / 16000, "end": (start + len(samples)) / 16000}
        row["duration"], start = len(samples) / 16000, start + len(samples)
    whole = np.concatenate(parts)
    soundfile.write(folder / "call.wav", np.stack([whole[::-1], whole], 1), 16000)
    for kind, mark in (("srt", ","), ("vtt", ".")):
        cues = (
            f"{n}\n{clock(r['start'], mark)} --> {clock(r['end'], mark)}\n{r['text']}\n" for n, r in enumerate(rows)
        )
        write_lines(folder / kind / f"long.{kind}", [*["WEBVTT\n"] * (kind == "vtt"), *cues])
        soundfile.write(folder / kind / "long.wav", whole, 16000)
    forms = {
        "ours": lambda r: {"audio": r["audio"], "text": r["text"]},
        "swift": lambda r: {"messages": chat(ASK, r["text"]), "audios": [r["audio"]]},
        "query": lambda r: {"query": ASK, "response": r["text"], "audios": [r["audio"]]},
        "alpaca": lambda r: {"instruction": ASK, "input": "", "output": r["text"], "audios": [r["audio"]]},
        "sharegpt": lambda r: {
            "conversations": [{"from": "human", "value": ASK}, {"from": "gpt", "value": r["text"]}],
            "audios": [r["audio"]],
        },
        "tagged": lambda r: {"messages": chat(f"{ASK}{r['audio']}</audio>", r["text"])},
        "nemo": lambda r: {
            "audio_filepath": "srt/long.wav",
            "offset": r["start"],
            "duration": r["duration"],
            "context": ASK.removesuffix(" <audio>"),
            "answer": r["text"],
        },
        "inline": lambda r: {
            "messages": chat([{"type": "text", "text": ASK[:-7]}, inline(folder / r["audio"])], r["text"])
        },
        "segments": lambda r: {
            "audio": [{"path": "call.wav", "start": r["start"], "end": r["end"], "channel": 1}],
            "text": r["text"],
        },
        "times": lambda r: {"audio": "srt/long.wav", "start_time": r["start"], "end_time": r["end"], "text": r["text"]},
        "cut": lambda r: {"audio": r["audio"], "start_time": r["start"], "end_time": r["end"], "text": r["text"]},
    }
    for name, form in forms.items():
        write_rows(folder / f"{name}.jsonl", map(form, rows))
    write_parquet(folder / "sharegpt.parquet", [*map(forms["sharegpt"], rows)])
    write_table(folder / "times.csv", [*map(forms["times"], rows)])
    (folder / "swift.json").write_text(json.dumps([*map(forms["swift"], rows)], indent=2))
    zipped = ["ours.jsonl", "swift.json", "times.csv"]
    for name in zipped:
        (folder / f"{name}.gz").write_bytes(gzip.compress((folder / name).read_bytes()))
    write_lines(folder / "kaldi/wav.scp", (f"u{n} {folder / r['audio']}" for n, r in enumerate(rows)))
    write_lines(folder / "kaldi/text", reversed([f"u{n}\t{r['text']}" for n, r in enumerate(rows)]))
    shutil.copytree(folder / "kaldi", folder / "data/train")
    write_lines(folder / "data/train/wav.scp", ["long srt/long.wav"])
    write_lines(folder / "data/train/segments", (f"u{n} long {r['start']} {r['end']}" for n, r in enumerate(rows)))
    supervisions = lhotse.SupervisionSet.from_segments(
        lhotse.SupervisionSegment(f"u{n:02}", "call", r["start"], r["duration"], 1, r["text"], speaker="ann")
        for n, r in enumerate(rows)
    )
    recordings = lhotse.RecordingSet.from_recordings([lhotse.Recording.from_file(folder / "call.wav")])
    cuts = lhotse.CutSet.from_manifests(recordings=recordings, supervisions=supervisions)
    cuts.trim_to_supervisions(keep_overlapping=False).to_file(folder / "cuts.jsonl.gz")
    names = [*(f"{name}.jsonl" for name in forms), *(f"{name}.gz" for name in zipped), "sharegpt.parquet"]
    return folder, [*names, "beside", "beside/*.wav", "srt", "vtt/long.wav", "kaldi/wav.scp", "data", "cuts.jsonl.gz"]


def test_the_same_clips_in_every_layout_give_the_same_examples(layouts, tmp_path):
    folder, names = layouts
    tokenizer = ChatTokenizer(Family(NO_TOOLS_TEMPLATE).chat)

    def examples(path):
        found = ((tokenizer(row).sequence, row.clips) for row in conversations(path))
        return [(one.ids.tolist(), one.marks.tolist(), clip.read(30).tobytes()) for one, (clip,) in found]

    wanted = examples(folder / names[0])
    assert len(wanted) == 20
    assert [name for name in names if examples(folder / name) != wanted] == []
    for number, name in enumerate(names):  # and `prepare` writes them back with the same meaning
        output = api.split(input=str(folder / name), output=tmp_path / str(number), validation=0, test=0)
        assert examples(output / "train.jsonl") == wanted, name


def test_a_manifest_that_lhotse_wrote_trains_as_ours_does_and_the_run_says_how(layouts, tmp_path, log):
    names = ("ours.jsonl", "cuts.jsonl.gz")
    ours, cuts = (runs.figures(runs.train(tmp_path / name, layouts[0] / name, max_steps=2)) for name in names)
    assert ours == cuts and len(cuts) == 2
    assert "Layout: Lhotse cuts. 20 of 20 rows have audio." in log.text and "not used: id, speaker." in log.text


def test_the_advice_for_cuts_that_overlap_works(layouts, tmp_path):
    import lhotse

    said = [lhotse.SupervisionSegment(text, "call", start, 1.0, 1, text) for text, start in (("up", 0), ("go", 0.5))]
    recordings = lhotse.RecordingSet.from_recordings([lhotse.Recording.from_file(layouts[0] / "call.wav")])
    cuts = lhotse.CutSet.from_manifests(recordings, lhotse.SupervisionSet.from_segments(said))
    cuts.trim_to_supervisions().to_file(tmp_path / "overlapping.jsonl")
    with pytest.raises(InputError, match=r"trim_to_supervisions\(keep_overlapping=False\)"):
        conversations(tmp_path / "overlapping.jsonl")
    cuts.trim_to_supervisions(keep_overlapping=False).to_file(tmp_path / "apart.jsonl")
    assert [row.transcripts for row in conversations(tmp_path / "apart.jsonl")] == [["up"], ["go"]]


def test_a_cut_that_no_file_holds_as_it_is_names_its_cause(layouts, tmp_path):
    import lhotse

    cut = next(iter(lhotse.CutSet.from_file(layouts[0] / "cuts.jsonl.gz")))
    piped = cut.to_dict()
    piped["recording"]["sources"][0] |= {"type": "command", "source": f"touch {tmp_path}/ran"}
    causes = {
        "MixedCut": cut.pad(duration=9).to_dict(),
        "changed by Speed": cut.perturb_speed(1.1).to_dict(),
        "reaches outside": cut.truncate(duration=0.05).to_dict(),
        "is a command": piped,
        "not a cut as Lhotse writes it": cut.to_dict() | {"supervisions": [3]},
    }
    for cause, row in causes.items():
        with pytest.raises(InputError, match=cause):
            write_rows(tmp_path / "cuts.jsonl", [row])
            conversations(tmp_path / "cuts.jsonl")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"wav.scp": "a a.wav\nb touch ran |"}, "line 2 is a command, which is never run"),
        ({"wav.scp": "a wav.ark:12"}, "a place in an archive"),
        ({"wav.scp": "a a.wav", "text": "a yes\na no"}, "twice, on lines 1 and 2"),
        ({"wav.scp": "a a.wav", "text": "a yes\nb no"}, "'b' is not in wav.scp"),
        ({"wav.scp": "a a.wav", "segments": "u b 0 1"}, "'b' is not in wav.scp"),
        ({"wav.scp": "a a.wav", "segments": "u a 0"}, "utterance, recording, start, end"),
        ({"a.wav": "", "a.srt": "1\n00:00:01,000 -> 00:00:02,000\nyes"}, "a.srt, line 2 must be like"),
        ({"a.wav": "", "a.srt": "yes"}, "has no subtitles"),
        ({"a.wav": "", "a.de.vtt": "", "a.en.vtt": ""}, "Both a.de.vtt and a.en.vtt"),
        ({"rows.jsonl.gz": "{}"}, "not a whole gzip file"),
    ],
)
def test_a_folder_that_cannot_be_read_names_its_cause(files, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=cause):
        conversations(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_folder_hears_every_kind_of_audio_file_and_says_what_it_leaves_out(tmp_path, log):
    for name, form in {"a.sph": "NIST", "b.aif": "AIFF", "c.au": "AU", "d.CAF": "CAF"}.items():
        soundfile.write(tmp_path / name, speech("yes"), 16000, format=form)
    soundfile.write(tmp_path / "e.gsm", speech("yes", 8000), 8000, "GSM610", format="RAW")
    for name in ("a.sph.txt", "b.txt", "b.json", "b.tsv", "lost.txt"):  # Whisper writes several beside each
        (tmp_path / name).write_text("yes\n")
    (tmp_path / "c.txt").touch()
    rows = conversations(tmp_path)
    assert [len(row.clips[0].read(1)) for row in rows] == [3200] * 5
    assert [row.transcripts for row in rows] == [["yes"], ["yes"], None, None, None]
    assert "not used: 1 .json, 1 .tsv, 1 .txt." in log.text


def test_subtitles_lose_their_markup_comments_and_scrolled_lines(tmp_path):
    (tmp_path / "a.wav").touch()
    (tmp_path / "a.en.vtt").write_text(
        "WEBVTT\n\nSTYLE\n::cue {}\n\nfirst\n00:01.000 --> 00:02.000 align:start\n \n"
        "<v Ann>fish<00:01.500><c> &amp;</c>\n\nNOTE checked\nby nobody\n\n"
        "00:02.000 --> 00:02.010\nfish &amp;\n\nthird\n00:02.010 --> 01:00:03.5\nfish &amp;\n<i>2 < 3</i>\n"
    )
    found = [(row.clips[0].start, row.clips[0].end, *row.transcripts) for row in conversations(tmp_path)]
    assert found == [(1, 2, "fish &"), (2.01, 3603.5, "2 < 3")]


def test_a_system_column_history_and_other_trainers_tool_turns_are_used():
    call = {"name": "go", "arguments": {"to": "up"}}
    turns = [("human", "<audio>Do it"), ("function_call", json.dumps(call)), ("observation", "ok"), ("gpt", "Done")]
    shared = {"audios": ["a.wav"], "system": "Be brief.", "tools": '[{"name": "go"}]'}
    sharegpt = read({"conversations": [{"from": role, "value": text} for role, text in turns]} | shared)
    roles = zip(("user", "tool_call", "tool_response", "assistant"), turns, strict=True)
    assert read({"messages": [{"role": role, "content": text} for role, (_, text) in roles]} | shared) == sharegpt
    assert [role for role, _ in said(sharegpt)] == ["system", "user", "assistant", "tool", "assistant"]
    assert sharegpt.turns[2]["tool_calls"][0]["function"] == call and sharegpt.tools == [{"name": "go"}]
    alpaca = read({"instruction": "Who?", "input": "Guess.", "output": "Ann", "history": [["Hi", "Yes?"]]} | shared)
    assert [text for _, text in said(alpaca)] == ["Be brief.", "<|audio|>Hi", "Yes?", "Who?\nGuess.", "Ann"]
    nemo = read({"audio_filepath": "a.wav", "context": "Is [a] loud?", "audio_locator": "[a]", "answer": "No"})
    assert said(nemo) == [("user", "Is <|audio|> loud?"), ("assistant", "No")]
    unlearnt = {"role": "assistant", "content": "no", "loss": False}
    assert read({"messages": [*chat("a", "yes"), chat("b", "")[0], unlearnt]}).reply["content"] == "yes"


def test_beside_our_placeholder_or_in_a_text_only_set_the_marker_is_text():
    row = {"audio": "a.wav", "prompt": "Use <audio> for <|audio|>", "response": "<audio>"}
    assert said(read(row)) == [("user", row["prompt"]), ("assistant", "<audio>")]
    assert said(read({"messages": chat("What is <audio>?", "A tag")}, text_only=True))[0][1] == "What is <audio>?"


def test_the_pipeline_hears_an_input_audio_part(layouts):
    file = layouts[0] / "beside/00.wav"
    assert clips_of({"turns": [{"role": "user", "content": [inline(file)]}]}) == [file.read_bytes()]


def test_an_empty_transcript_labels_a_silent_clip_but_a_blank_cell_is_no_label(tmp_path):
    silent = read({"audio": "a.wav", "text": ""})
    assert (silent.transcripts, silent.reply["content"]) == ([""], "")
    (tmp_path / "a.csv").write_text("audio,sentence\na.wav,\n")
    assert conversations(tmp_path / "a.csv")[0].reply is None
    api.split(input=str(tmp_path / "a.csv"), output=tmp_path / "copy", validation=0, test=0)
    assert conversations(tmp_path / "copy")[0].reply is None


def test_a_row_that_nemo_marks_is_never_used(tmp_path):
    marks = [False, True, "", "wrong language", 0, 1, None]
    rows = [{"audio_filepath": "a.wav", "text": str(number), "_skipme": mark} for number, mark in enumerate(marks)]
    write_rows(tmp_path / "a.json", [*rows, {"audio_filepath": "a.wav", "text": '"_skipme": 1'}])
    assert [row.transcripts[0] for row in conversations(tmp_path / "a.json")] == ["0", "2", "4", "6", '"_skipme": 1']
    write_table(tmp_path / "a.csv", rows[::2])
    assert len(conversations(tmp_path / "a.csv")) == 4
    write_table(tmp_path / "a.csv", rows[:2])
    with pytest.raises(InputError, match="marked with '_skipme'"):
        conversations(tmp_path / "a.csv")


@pytest.mark.parametrize(
    "columns",
    [
        {"text": "\ud800"},
        {"hot_words": ["\ud800"]},
        {"tools": [{"name": "go", "description": "\ud800"}]},
        {"messages": chat("<|audio|>\udfff", "no")},
        *(
            {"messages": [chat("<|audio|>", "")[0], {"role": "assistant", "tool_calls": [{"function": call}]}]}
            for call in ({"name": "go", "arguments": '{"to": "\\ud800"}'}, {"name": "go", "arguments": {"\ud800": 1}})
        ),
    ],
    ids=lambda columns: next(iter(columns)),
)
def test_half_a_character_anywhere_in_a_row_is_named(columns):
    with pytest.raises(InputError, match="half of a Unicode character") as caught:
        read({"audio": "a.wav", "text": "yes"} | columns)
    assert str(caught.value).isascii()


def test_the_times_of_a_call_are_no_segment():
    row = {"audio": "a.wav", "text": "yes", "start_time": "2026-01-05 10:00", "end_time": "2026-01-05 10:03"}
    assert read(row).clips[0].end is None
    assert read({"audio": "a.wav", "Start Time": "", "End Time": "2.5"}).clips[0].end == 2.5
    assert read(row | {"start_time": "00:00:01.5", "end_time": "0:01:02"}).clips[0].end == 62


def opened(folder, *sets):
    choices = []
    for number, (rows, text_only) in enumerate(sets):
        choices.append(SetChoice(write_rows(folder / f"{number}.jsonl", rows), text_only=text_only))
    return open_sets(choices, [], DatasetArgs(), "train")


HEARD, TYPED = {"audio": "a.wav", "text": "yes"}, {"id": 1, "prompt": "go", "response": "no"}


@pytest.mark.parametrize(
    ("sets", "cause"),
    [
        ([[TYPED]], "No row of .*0.jsonl has audio"),
        ([[HEARD], [TYPED | {"media": "a.mp3"}]], "Its columns are: id, prompt, response, media"),
        ([[HEARD], [TYPED]], "No row of .*1.jsonl has audio"),
        ([[HEARD], [HEARD, {"messages": chat("<audio>Who?", "Ann")}]], "line 2: The row marks a clip with <audio>"),
    ],
)
def test_a_set_whose_audio_would_go_unheard_is_refused_until_declared_text_only(sets, cause, tmp_path):
    with pytest.raises(InputError, match=cause + r".*text_only: true"):
        checked_surveys(opened(tmp_path, *((rows, False) for rows in sets)), [])
    declared = opened(tmp_path, *((rows, True) for rows in sets))
    checked_surveys(declared, [])
    assert declared[0].identity() == opened(tmp_path, (sets[0], False))[0].identity()


def test_a_scored_set_must_be_declared_too_and_one_rare_clip_is_found(tmp_path):
    with pytest.raises(InputError, match="text_only: true"):
        checked_surveys([], opened(tmp_path, ([TYPED], False)))
    checked_surveys(opened(tmp_path, ([TYPED] * 998 + [HEARD], False)), [])
    with pytest.raises(InputError, match="learn to say nothing"):
        checked_surveys(opened(tmp_path, ([HEARD | {"text": ""}], False)), [])


def test_check_reports_the_layout_and_columns_and_train_and_check_refuse_text_alone(layouts, tmp_path, capsys):
    keys = {"text_model": tiny_models.llm(), "audio_model": tiny_models.encoder(), "cache_dir": tmp_path}
    rows = [row | {"audios": [str(layouts[0] / row["audios"][0])]} for row in read_rows(layouts[0] / "swift.jsonl")]
    api.check(input=write_rows(tmp_path / "a.jsonl", [row | {"response": "no", "mood": 3} for row in rows]), **keys)
    assert (
        "  Layout: ms-swift or LLaMA-Factory. 20 of 20 rows have audio.\n"
        "  Columns used: audios (as audio), messages.\n  Columns not used: response, mood.\n"
    ) in capsys.readouterr().out
    typed = write_rows(tmp_path / "b.jsonl", [TYPED] * 8)
    for refused in (lambda: api.check(input=typed, **keys), lambda: runs.train(tmp_path / "run", typed)):
        with pytest.raises(InputError, match="text_only: true"):
            refused()
    assert runs.figures(runs.train(tmp_path / "run", {"name": typed, "text_only": True}, max_steps=1))


def test_columns_that_only_share_a_name_with_another_layouts_leave_the_row_as_it_is():
    plain = said(read({"audio": "a.wav", "text": "hello"}))
    assert said(read({"audio": "a.wav", "text": "hello", "conversation": "call-17"})) == plain
    assert said(read({"audio_filepath": "a.wav", "text": "hello", "answer": "na"})) == plain


def test_a_row_with_a_picture_is_skipped_and_a_turn_that_is_a_clip_is_heard():
    with pytest.raises(InputError, match="cannot see"):
        read({"messages": chat("<image>What is this?", "A cat."), "images": ["a.jpg"]})
    turns = [{"from": "User", "type": "audio", "value": "a.wav"}, {"from": "Assistant", "type": "text", "value": "no"}]
    conversation = read({"conversations": turns})
    assert (said(conversation), len(conversation.clips)) == ([("user", "<|audio|>"), ("assistant", "no")], 1)


def test_a_labelled_folder_that_lacks_the_split_is_not_read_whole(tmp_path):
    for split in ("training", "test"):
        write_lines(tmp_path / split / "a.txt", ["yes"])
        soundfile.write(tmp_path / split / "a.wav", speech("yes"), 16000)
    with pytest.raises(InputError, match="has no train folder, but has test, training"):
        open_sets([SetChoice(str(tmp_path))], [], DatasetArgs(), "train")


def test_a_reply_to_an_empty_transcript_is_not_distilled(tmp_path):
    rows = [row | {"text": "", "response": "yes"} for row in spoken_rows(tmp_path, 2)]
    with pytest.raises(InputError, match="teacher would reply to nothing"):
        runs.train(tmp_path / "run", write_rows(tmp_path / "rows.jsonl", rows), **runs.KL)
