import time

import numpy as np
import pytest
import soundfile

from tests import runs
from tests.data.formats import embedded, every_format, write_repository
from tests.data.opened import conversations
from tests.recordings import read_rows, speech, spoken_rows, write_encoded, write_rows
from ultravox.data.opening import open_sets
from ultravox.data.settings import DatasetArgs, SetChoice, SetEntry
from ultravox.model.audio.waveforms import read_audio
from ultravox.model.input_errors import InputError


def test_the_same_real_rows_in_every_format_give_the_same_losses(shared, tmp_path):
    rows = read_rows(shared / "speech/an4/train.jsonl")[:32]
    for index, row in enumerate(rows):
        soundfile.write(tmp_path / f"{index}.wav", read_audio(shared / "speech/an4" / row["audio"]), 16000)
        row["audio"] = f"{index}.wav"
    names = every_format(tmp_path, rows)
    losses = [
        runs.figures(runs.train(tmp_path / f"run{i}", name, cache_dir=tmp_path / "cache"))
        for i, name in enumerate(names)
    ]
    assert dict(zip(names, losses, strict=True)) == dict.fromkeys(names, losses[0])


def test_every_common_audio_format_trains(tmp_path):
    names = []
    for index, (rate, channels) in enumerate([(8000, 1), (16000, 2), (48000, 2), (44100, 1)]):
        samples = np.stack([speech("yes no go", rate)] * channels)
        for subtype in ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "ULAW"):
            names.append(f"{index}-{subtype}.wav")
            soundfile.write(tmp_path / names[-1], samples.T, rate, subtype)
        names.append(f"{index}-vorbis.ogg")
        soundfile.write(tmp_path / names[-1], samples.T, rate)
        for suffix in ("flac", "mp3", "m4a", *(("ogg", "webm") if rate != 44100 else ())):
            names.append(f"{index}.{suffix}")
            write_encoded(tmp_path / names[-1], samples, rate)
    wanted = np.abs(np.fft.rfft(speech("yes no go"), 16000))
    for name in names:
        heard = np.abs(np.fft.rfft(read_audio(tmp_path / name), 16000))
        assert np.linalg.norm(heard - wanted) < 0.2 * np.linalg.norm(wanted), name
    manifest = write_rows(tmp_path / "rows.jsonl", [{"audio": name, "text": "yes no go"} for name in names])
    assert runs.figures(runs.train(tmp_path / "run", manifest, max_steps=0), "samples")[-1] == len(names)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.csv", "audio,text\n0.wav,007\n1.wav,NA\n2.wav,null\n3.wav,1.50\n"),
        (
            "excel.csv",
            '\ufeffCalls;;\r\n\r\n Audio ;TEXT;\r\n0.wav;007;\r\n;;\r\n1.wav;"NA";\r\n2.wav;null;\r\n3.wav;1.50;\r\n',
        ),
        ("tabs.txt", "text\tfile_name\n007\t0.wav\nNA\t1.wav\nnull\t2.wav\n1.50\t3.wav"),
        (
            "rows.jsonl",
            '\ufeff{"audio":"0.wav","text":"007"}\n\n{"Audio":"1.wav","Text":"NA"}\n{"audio":"2.wav","text":"null"}\n{"audio":"3.wav","text":1.50}',
        ),
    ],
)
def test_transcripts_stay_the_text_that_was_written(name, content, tmp_path):
    (tmp_path / name).write_text(content, encoding="utf-8", newline="")
    found = conversations(tmp_path / name)
    assert [row.transcripts for row in found] == [["007"], ["NA"], ["null"], ["1.50"]]
    assert found[3].clips[0].file == str(tmp_path / "3.wav")


def test_a_no_break_space_is_a_space(tmp_path):
    (tmp_path / "a.csv").write_text("audio,text\n0.wav,go\xa0up\xa0\n", encoding="utf-8")
    assert conversations(tmp_path / "a.csv")[0].transcripts == ["go up"]


def test_common_voices_unbalanced_quotes_are_text(tmp_path):
    (tmp_path / "train.tsv").write_text(
        'path\tsentence\na.mp3\t"Go, he said\nb.mp3\tand "left".\nc.mp3\t"Stop," I said\n'
    )
    assert [row.reply["content"] for row in conversations(tmp_path / "train.tsv")] == [
        '"Go, he said',
        'and "left".',
        '"Stop," I said',
    ]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", b"0.wav,yes\n", "needs a header"),
        ("a.csv", b"audio,text,Text\n0.wav,yes,no\n", "two columns named 'text'"),
        ("a.csv", b'audio,text\n0.wav,"yes\n1.wav,no\n', "line 2"),
        ("a.csv", b"audio,text\n0.wav,yes, no\n", "3 cells for 2 columns"),
        ("a.csv", b"audio,text\n0.wav,caf\xe9\n", "not UTF-8"),
        ("a.csv", b'audio,text,start\n0.wav,yes,"1,5"\n', "must be a number"),
        ("a.csv", b"audio,text\n", "no rows"),
        ("a.csv", b"audio,text\n0.wav," + b"x" * (3 << 20), "1 MiB"),
        ("a.jsonl", b'{"text": "' + b"x" * (3 << 20), "larger than 1 MiB"),
        ("a.jsonl", b"[" * 100_000, "not valid JSON"),
        ("a.parquet", b"junk", "Parquet"),
        ("a.tar", b"junk", "Cannot read"),
        ("a.xlsx", b"PK", "CSV UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_file_names_its_cause(name, content, cause, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=cause):
        conversations(tmp_path / name)


def test_braces_name_several_files_and_each_must_exist(tmp_path):
    for name in ("de-08", "de-09", "en-08", "en-09"):
        write_rows(tmp_path / f"{name}.jsonl", [{"audio": "0.wav", "text": name}])
    found = conversations(tmp_path / "{en,de}-{08..09}.jsonl")
    assert [row.transcripts[0] for row in found] == ["en-08", "en-09", "de-08", "de-09"]
    for pattern, cause in {"en-{08..10}.jsonl": "en-10.jsonl does not exist", "en-{08.jsonl": "braces"}.items():
        with pytest.raises(InputError, match=cause):
            conversations(tmp_path / pattern)


def test_a_folder_never_mixes_its_splits(tmp_path):
    for name in ("train", "test"):
        write_rows(tmp_path / f"{name}.jsonl", [{"audio": "0.wav", "text": name}])
    assert [row.transcripts for row in conversations(tmp_path)] == [["train"]]
    with pytest.raises(InputError, match="no metadata or validation file"):
        conversations(tmp_path, use="validation")


def test_a_catalog_set_reads_a_local_copy_of_its_layout(tmp_path):
    row = embedded(tmp_path, spoken_rows(tmp_path, 1))[0] | {"continuation": "and {{ 7 * 7 }}"}
    splits = {
        name: [[row | {"text": f"I SAID {name.upper()} <PERIOD> GO"}]] for name in ("train.100", "train.360", "test")
    }
    write_repository(tmp_path / "copy", "clean", splits)
    entries = [SetEntry("mine", base="librispeech-clean-continuation", path=str(tmp_path / "copy"))]
    found = conversations(type(tmp_path)("mine"), entries)
    assert [row.transcripts for row in found] == [["I said train.100. Go"], ["I said train.360. Go"]]
    assert found[0].reply["content"] == "and {{ 7 * 7 }}"
    assert "English" in found[0].turns[0]["content"]


def test_a_template_cannot_leave_the_sandbox(tmp_path):
    entry = SetEntry(
        "mine", path=write_rows(tmp_path / "a.jsonl", [{"text": "a"}]), user_template="{{ text.__class__.__mro__ }}"
    )
    with pytest.raises(InputError, match="unsafe"):
        conversations(type(tmp_path)("mine"), [entry])


def test_opening_a_manifest_takes_time_in_proportion_to_its_rows(tmp_path):
    seconds = []
    for count in (20_000, 200_000):
        (tmp_path / f"{count}.jsonl").write_text('{"audio": "0.wav", "text": "yes"}\n' * count)
        began = time.process_time()
        assert open_sets([SetChoice(str(tmp_path / f"{count}.jsonl"))], [], DatasetArgs(), "train")[0].size == count
        seconds.append(time.process_time() - began)
    assert seconds[1] < 30 * seconds[0]
