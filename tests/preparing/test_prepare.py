import json

import jiwer
import pytest
import soundfile

from tests import runs, tiny_models
from tests.mock_servers import chat_server, serving
from tests.recordings import manifest, read_rows, speech, spoken_rows, write_rows
from ultravox import prepare
from ultravox.model.audio.waveforms import read_audio
from ultravox.model.input_errors import InputError


def run(task, source, output, *flags):
    prepare.main([task, "--input", str(source), "--output", str(output), *map(str, flags)])
    return output


def test_check_reports_hours_overlap_and_an_example(tmp_path, capsys):
    train, test = manifest(tmp_path / "a", 6), manifest(tmp_path / "b", 3, seed=1)
    soundfile.write(tmp_path / "b/copy.flac", soundfile.read(tmp_path / "a/4.wav", dtype="int16")[0], 16000)
    write_rows(
        test, [*read_rows(test), {"audio": "copy.flac", "text": "go " * 60}, {"audio": "absent.wav", "text": "go"}]
    )
    models = ["--text_model", tiny_models.llm(), "--audio_model", tiny_models.encoder(), "--cache_dir", str(tmp_path)]
    prepare.main(["check", "--input", train, test, *models])
    report = capsys.readouterr().out
    assert f"{train}: 6 of 6 rows usable, 0.001 hours" in report
    assert "16000 Hz x 6" in report
    assert f"Unusable: {test}, line 5" in report
    assert f"tokens/s): {test}, line 4" in report
    assert f"{test}, line 4 is also {train}, line 5" in report
    assert f"<2 audio tokens><|im_end|>\n<|im_start|>assistant\n[[{read_rows(train)[0]['text']}<|im_end|>]]" in report
    with pytest.raises(ValueError, match="never overwritten"):
        prepare.main(["check", "--input", train, "--output", test, *models])


def test_split_keeps_groups_together_and_paths_working(tmp_path):
    rows = [
        row | {"Speaker": f"s{index % 10}", "id": index} for index, row in enumerate(spoken_rows(tmp_path / "data", 40))
    ]
    folder = run(
        "split",
        write_rows(tmp_path / "data/rows.jsonl", rows),
        tmp_path / "splits",
        "--group_by",
        "speaker",
        "--test",
        0.2,
    )
    splits = [read_rows(folder / f"{name}.jsonl") for name in ("train", "validation", "test")]
    assert [len(rows) for rows in splits] == [28, 4, 8]
    assert sum(len({row["speaker"] for row in rows}) for rows in splits) == 10
    assert sorted(row["id"] for rows in splits for row in rows) == list(range(40))
    assert all((folder / row["audio"]).samefile(tmp_path / f"data/{row['id']}.wav") for row in splits[0])
    with pytest.raises(InputError, match="never overwritten"):
        run("split", tmp_path / "data/rows.jsonl", folder)


def test_split_keeps_rows_with_the_same_embedded_audio_together(tmp_path):
    rows = [row | {"clip": row["audio"]} for row in spoken_rows(tmp_path, 6)] * 5
    packed = run("pack", write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "packed")
    folder = run("split", packed, tmp_path / "splits", "--test", 0.3)
    assert sum(len({row["clip"] for row in read_rows(file)}) for file in folder.glob("*.jsonl")) == 6


@pytest.mark.parametrize(("column", "message"), [("speaker", "cannot fill"), ("absent", "has no 'absent'")])
def test_a_refused_split_can_be_corrected(column, message, tmp_path):
    rows = [row | {"speaker": "only"} for row in spoken_rows(tmp_path, 6)]
    packed = run("pack", write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "packed")
    with pytest.raises(InputError, match=message):
        run("split", packed, tmp_path / "splits", "--group_by", column)
    assert len(read_rows(run("split", packed, tmp_path / "splits", "--group_by", "audio") / "train.jsonl")) == 4


def test_packed_shards_train_as_their_manifest_does_and_unpack(varied_rows, tmp_path):
    folder = run("pack", varied_rows, tmp_path / "packed", "--rows_per_shard", 3)
    assert sorted(path.name for path in folder.iterdir()) == [f"shard-0000{index}.parquet" for index in range(3)]
    wanted = runs.figures(runs.train(tmp_path / "plain", varied_rows, **runs.KL))
    assert runs.figures(runs.train(tmp_path / "run", folder, **runs.KL)) == wanted
    unpacked = run("split", folder, tmp_path / "unpacked", "--test", 0, "--validation", 0)
    assert runs.figures(runs.train(tmp_path / "again", unpacked, **runs.KL)) == wanted


def test_pack_cuts_out_a_segment(tmp_path):
    soundfile.write(tmp_path / "call.wav", speech("yes no go up down"), 16000)
    rows = write_rows(tmp_path / "rows.jsonl", [{"audio": "call.wav", "start": 0.2, "end": 0.6, "text": "no go"}])
    unpacked = run("split", run("pack", rows, tmp_path / "packed"), tmp_path / "out", "--test", 0, "--validation", 0)
    (row,) = read_rows(unpacked / "train.jsonl")
    assert read_audio(unpacked / row["audio"]) == pytest.approx(speech("no go"), abs=1e-4)
    assert "start" not in row


def test_respond_stores_its_prompt_and_is_the_same_in_any_batch(varied_rows, tmp_path):
    flags = ["--model", tiny_models.llm(), "--max_tokens", 5, "--data_type", "float32"]
    rows = read_rows(run("respond", varied_rows, tmp_path / "a.jsonl", *flags))
    assert rows == read_rows(run("respond", varied_rows, tmp_path / "b.jsonl", *flags, "--batch_size", 1))
    assert [row.get("prompt") for row in rows[:2]] == ["<|audio|>", "go up"]
    assert rows[3]["messages"][-1]["role"] == "user"
    assert len({row["response"] for row in rows}) > 1
    assert runs.figures(runs.train(tmp_path / "run", tmp_path / "a.jsonl", **runs.KL, max_steps=1), "samples") == [8]


def test_respond_retries_a_server_and_continues_after_it_fails(rows, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    asked, statuses = [], {3: 503, 7: 401}

    def answer(request, headers):
        assert headers["Authorization"] == "Bearer secret"
        asked.append(request["messages"][0]["content"])
        return statuses.get(len(asked)) or asked[-1].upper()

    with chat_server(answer) as url:
        flags = ["--model", "m", "--server_url", f"{url}/v1", "--continuation", "--language", "de", "--batch_size", 1]
        with pytest.raises(InputError, match="Set OPENAI_API_KEY"):
            run("respond", rows, tmp_path / "out.jsonl", *flags)
        with pytest.raises(InputError, match="other input or options"):
            run("respond", rows, tmp_path / "out.jsonl", *flags, "--max_tokens", 5)
        with (tmp_path / "out.jsonl.ultravox-work/journal").open("a") as journal:
            journal.write('{"rows": [{"cut by a ki')
        written = read_rows(run("respond", rows, tmp_path / "out.jsonl", *flags))
    assert len(asked) == 22
    assert [row["text"] for row in written] == [row["text"] for row in read_rows(rows)]
    assert all(row["continuation"] == row["prompt"].replace("<|audio|>", row["text"]).upper() for row in written)
    assert "German" in written[0]["prompt"]
    assert [path.name for path in tmp_path.iterdir()] == ["out.jsonl"]


def test_respond_retries_a_cut_off_answer_and_drops_an_earlier_cut_mark(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [spoken_rows(tmp_path, 1)[0] | {"response_was_cut": True}])
    whole = json.dumps({"choices": [{"message": {"content": "yes"}}]}).encode()
    bodies = iter([whole[:9], whole])
    with serving(lambda *_: (200, next(bodies), {"Content-Length": len(whole)})) as url:
        (row,) = read_rows(run("respond", rows, tmp_path / "out.jsonl", "--model", "m", "--server_url", url))
    assert row["response"] == "yes" and "response_was_cut" not in row


def test_whisper_understands_what_piper_says(shared, tmp_path):
    """Downloads a voice and whisper-tiny, so it runs with the other tests on real models."""
    sentences = ["Please open the kitchen window.", "What time is it now?"]
    (tmp_path / "text.csv").write_text("\n".join(["text", *sentences, "..."]))
    spoken = read_rows(run("speak", tmp_path / "text.csv", tmp_path / "spoken.jsonl", "--voices", "en_US-john-medium"))
    assert [row["text"] for row in spoken][:2] == sentences
    (tmp_path / "spoken_audio/broken.wav").write_bytes(b"not audio")
    heard = read_rows(
        run(
            "transcribe",
            tmp_path / "spoken_audio",
            tmp_path / "heard.jsonl",
            "--model",
            "openai/whisper-tiny",
            "--language",
            "en",
        )
    )
    assert jiwer.cer([text.lower() for text in sentences], [row["text"].lower() for row in heard[:2]]) < 0.3
    assert heard[0]["text_source"] == "model-labelled: openai/whisper-tiny"
    assert "broken.wav" in read_rows(tmp_path / "heard.skipped.jsonl")[-1]["reason"]
