import json
import os
import signal
import subprocess
import sys
import time

import jiwer
import pytest
import transformers

from tests import answering, runs, tiny_models
from tests.evaluation.scores import predicted, words
from tests.recordings import read_rows, spoken_rows, write_rows
from ultravox import evaluate
from ultravox.engine.forward.runner import ModelRunner
from ultravox.model.audio.waveforms import read_audio
from ultravox.model.chat.messages import DEFAULT_PROMPT
from ultravox.model.input_errors import InputError


def test_predictions_are_the_same_and_in_order_in_any_batch_and_under_fsdp(overfitted, tmp_path):
    rows = spoken_rows(tmp_path, 6)
    rows += [{"audio": "absent.wav", "text": "go"}, {"prompt": "go", "response": "Up <|audio|>"}]
    manifest, layouts = write_rows(tmp_path / "rows.jsonl", rows), {"one": [1], "all": [16], "fsdp": [3, "--use_fsdp"]}
    common = "--eval_references", "llm", "--max_skipped_share", 0.2
    found = [
        predicted(overfitted[0], manifest, tmp_path / name, *common, "--eval_batch_size", *flags)
        for name, flags in layouts.items()
    ]
    assert found[0] == found[1] == found[2]
    references, predictions = ([row[key] for row in found[0]] for key in ("reference", "prediction"))
    assert references == [row["text"] for row in rows[:6]] + ["Up <|audio|>"]
    assert predictions[:4] == references[:4]
    results = json.loads((tmp_path / "fsdp/results.json").read_text())[manifest]
    assert (results["samples"], results["skipped"]) == (7, 1)
    assert results["wer_raw"] == jiwer.wer([text.lower() for text in references], predictions) > 0
    assert results["wer_ci95"][0] < results["wer"] < results["wer_ci95"][1]
    assert results["real_time_factor"] == pytest.approx(results["seconds"] / sum(row["duration"] for row in rows[:6]))


@pytest.mark.parametrize("family", tiny_models.FAMILIES_TO_RUN)
def test_packed_generation_gives_the_pipelines_replies(family, varied_rows, tmp_path):
    run = runs.train(tmp_path / "run", varied_rows, text_model=tiny_models.llm(family), max_steps=8)
    found = predicted(run, varied_rows, tmp_path, "--eval_max_tokens", 40, "--eval_references", "llm")
    pipe = transformers.pipeline(model=str(run), trust_remote_code=True, device="cpu")
    pipe.model.language_model.set_attn_implementation("eager")  # the others leave out soft caps
    for row, answer in list(zip(read_rows(varied_rows), found, strict=True))[:4]:
        names = row.get("audio", [])
        clips = [varied_rows.replace("rows.jsonl", name) for name in ([names] if isinstance(names, str) else names)]
        request = {"audio": clips, "prompt": row.get("prompt"), "turns": row.get("messages", [])[:-1]}
        assert pipe(request, max_new_tokens=40) == answer["prediction"]
    assert found[1]["llm"] == found[1]["prediction"]  # the text-only row
    assert found[0]["llm"] != found[0]["prediction"]


@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
def test_sampled_replies_depend_on_the_seed_and_not_on_the_batch(family, rows, tmp_path):
    run = runs.train(tmp_path / "run", rows, text_model=tiny_models.llm(family), max_steps=20)
    options = ["--eval_batch_size", 1], ["--eval_batch_size", 16], ["--seed", 1]
    found = [predicted(run, rows, tmp_path, "--eval_temperature", 1, *flags) for flags in options]
    assert found[0] == found[1] != found[2]


def test_a_killed_evaluation_continues_where_it_was(overfitted, rows, tmp_path, log):
    listed = [row | {"audio": rows.replace("rows.jsonl", row["audio"])} for row in read_rows(rows)]
    manifest, work = (
        write_rows(tmp_path / "rows.jsonl", listed * 10),
        tmp_path / "killed/evaluate.ultravox-work/journal",
    )
    flags = words(overfitted[0], manifest, work.parents[1], "--eval_batch_size", 1)
    with subprocess.Popen([sys.executable, "-m", "ultravox.evaluate", *flags]) as process:
        while process.poll() is None and not (work.exists() and work.read_bytes().count(b"\n") > 3):
            time.sleep(0.005)
        os.kill(process.pid, signal.SIGKILL)
    with pytest.raises(InputError, match="unfinished work on other input"):
        predicted(overfitted[0], manifest, work.parents[1], "--eval_max_tokens", 3)
    assert predicted(overfitted[0], manifest, work.parents[1]) == predicted(
        overfitted[0], manifest, tmp_path / "straight"
    )
    assert "Continuing" in log.text and not work.exists()


def test_a_row_that_ends_in_a_tool_call_has_the_call_as_its_reference(overfitted, tmp_path):
    call = {"type": "function", "function": {"name": "go", "arguments": '{"to": "up"}'}}
    messages = [{"role": "user", "content": "go"}, {"role": "assistant", "tool_calls": [call]}]
    entry = {"name": "calls", "path": write_rows(tmp_path / "rows.jsonl", [{"messages": messages}])}
    entry |= {"eval_config": {"metric": "tool_call_match"}, "text_only": True}
    (row,) = predicted(overfitted[0], "calls", tmp_path, "--data_sets", json.dumps(entry))
    assert json.loads(row["reference"]) == [{"name": "go", "arguments": {"to": "up"}}]


def test_train_scores_eval_sets_at_the_end_and_logs_them(overfitted, tmp_path):
    folder, manifest = overfitted
    run = runs.train(tmp_path, manifest, model_load_dir=folder, eval_sets=manifest, max_steps=1, lr=0)
    assert runs.figures(run, f"eval/{manifest}/wer") == [0]


def test_a_runs_own_config_does_not_send_scores_into_its_folder(rows, tmp_path, monkeypatch):
    run = runs.train(tmp_path / "run", rows, do_train=False)
    monkeypatch.chdir(tmp_path)
    given = ["--config_path", run / "train_config.yaml", "--model", run, "--eval_sets", rows, "--eval_max_tokens", 1]
    evaluate.main(list(map(str, given)))
    assert (tmp_path / "runs/evaluation/results.json").exists() and not (run / "results.json").exists()


def test_the_whisper_line_is_whispers_own_transcript_and_the_cascade_reads_it(shared, tmp_path):
    row = read_rows(shared / "speech/librispeech-mini/validation.jsonl")[0]
    row["audio"] = str(shared / "speech/librispeech-mini" / row["audio"])
    manifest = write_rows(tmp_path / "rows.jsonl", [row])
    run = runs.train(tmp_path / "run", manifest, audio_model="openai/whisper-tiny", do_train=False)
    (found,) = predicted(run, manifest, tmp_path, "--eval_references", "whisper", "cascade", "llm")
    results = json.loads((tmp_path / "results.json").read_text())[manifest]
    assert results["references"]["whisper"]["wer"] < 0.3 < results["wer"]
    assert results["references"]["cascade"]["samples"] == 1
    heard = write_rows(tmp_path / "heard.jsonl", [row | {"text": found["whisper"]}])
    assert found["cascade"] == predicted(run, heard, tmp_path, "--eval_references", "llm")[0]["llm"] != found["llm"]


@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
def test_the_loop_guard_is_saved_with_the_model_and_applies_everywhere(family, rows, tmp_path):
    clip, everything = rows.replace("rows.jsonl", "0.wav"), {"unfreeze_layers": [".*"]}
    endless = write_rows(tmp_path / "rows.jsonl", [{"audio": clip, "text": "go" + " up" * 70}])
    keys = {"text_model_lora_config": everything, "max_response_tokens": 64, "max_steps": 20, "batch_size": 1}
    run = runs.train(tmp_path / "run", endless, text_model=tiny_models.llm(family), loop_guard_tokens=2, **keys)
    pipe = transformers.pipeline(model=str(run), trust_remote_code=True, device="cpu")
    inputs = pipe.processor(pipe.processor.chat.render([{"role": "user", "content": DEFAULT_PROMPT}]), clip)
    for flags, options, guarded in ([], {}, True), (["--loop_guard_tokens", 0], {"loop_guard_tokens": 0}, False):
        written = pipe.model.generate(**inputs, max_new_tokens=60, **options).shape[1] - inputs["input_ids"].shape[1]
        assert (written < 60) == guarded
        (found,) = predicted(run, endless, tmp_path, "--eval_max_tokens", 60, *flags)
        assert found["prediction"] == pipe(clip, max_new_tokens=60, **options)
        assert (found["prediction"] == "go up", found["message"]["finish_reason"]) == (guarded, "length")
    session = answering.session(ModelRunner(pipe.model), pipe.processor)
    assert "".join(session.reply(None, [read_audio(clip)])) == "go up"


def test_a_reference_line_that_no_row_allows_does_not_cost_the_scores(overfitted, tmp_path, log):
    rows = [{"audio": row["audio"], "response": row["text"]} for row in spoken_rows(tmp_path, 2)]
    manifest = write_rows(tmp_path / "rows.jsonl", rows)
    predicted(overfitted[0], manifest, tmp_path / "out", "--eval_references", "llm")
    results = json.loads((tmp_path / "out/results.json").read_text())[manifest]
    assert results["samples"] == 2 and "references" not in results
    assert "gets no llm line" in log.text


def test_a_set_that_loses_more_rows_than_training_allows_gets_no_score(overfitted, tmp_path):
    rows = spoken_rows(tmp_path, 1) + [{"audio": "absent.wav", "text": "go"}] * 3
    manifest = write_rows(tmp_path / "rows.jsonl", rows)
    with pytest.raises(InputError, match=r"3 of 4 rows .* max_skipped_share"):
        predicted(overfitted[0], manifest, tmp_path / "out")
    assert not (tmp_path / "out/results.json").exists()
    assert len(predicted(overfitted[0], manifest, tmp_path / "out", "--max_skipped_share", 0.75)) == 1
