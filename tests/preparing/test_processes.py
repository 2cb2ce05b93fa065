"""`transcribe`, `respond` and `speak` on several processes give what one gives."""

import json
import os
import signal
from types import SimpleNamespace

import psutil
import pytest
import torch

from tests import runs, tiny_models
from tests.mock_servers import chat_server
from tests.preparing import tasks_on_ranks
from tests.recordings import read_rows, write_rows
from ultravox import api
from ultravox.cli.launcher import launch
from ultravox.cli.terminal import RankFailed
from ultravox.data.settings import CORPUS
from ultravox.preparing import processes
from ultravox.preparing.settings import RespondSettings, SpeakSettings, TranscribeSettings


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_two_ranks_write_the_bytes_that_one_does_and_meet_errors_together(rows, tmp_path):
    spoken = [{"audio": str(CORPUS / "example.opus"), "end": end} for end in (0.8, 1.0, 1.2)]
    spoken = write_rows(tmp_path / "spoken.jsonl", [*spoken[:2], {"audio": "absent.wav"}, spoken[2]])
    typed = write_rows(tmp_path / "typed.jsonl", [{"text": "" if row == 20 else "go"} for row in range(40)])
    asked = write_rows(tmp_path / "asked.jsonl", [{"prompt": text} for text in ("up", "up", "up", "bad", "up")])
    tasks = {
        "transcribe": {"input": spoken, "model": tiny_models.whole_whisper(), "batch_size": 1},
        "respond": {"input": rows, "model": tiny_models.llm(), "batch_size": 3, "max_tokens": 4},
        "speak": {"input": typed, "takes": 0, "noise_share": 1},
    }
    for task, keys in tasks.items():
        api.prepare(task, **keys, output=tmp_path / f"one/{task}.jsonl", num_processes=1)
    jobs = [(task, keys | {"output": str(tmp_path / f"two/{task}.jsonl")}) for task, keys in tasks.items()]
    with chat_server(lambda request, _: 401 if "bad" in str(request) else "yes") as url:
        refused = {"input": asked, "output": str(tmp_path / "out.jsonl"), "model": "m", "server_url": f"{url}/v1"}
        jobs += [jobs[-1], ("respond", refused | {"batch_size": 1})]
        launch([tasks_on_ranks.__file__, str(tmp_path), json.dumps(jobs)], 2)
    assert contents(tmp_path / "two") == contents(tmp_path / "one")
    assert len(read_rows(tmp_path / "two/transcribe.jsonl")) == 3
    for rank in range(2):
        *done, taken, failed = json.loads((tmp_path / f"{rank}.json").read_text())
        assert all(end["rows"] and end["exists"] for end in done) and done[0]["rows"] == [rank, rank + 2]
        assert "never overwritten" in taken["error"] and "line 4" in failed["error"]
    assert len((tmp_path / "out.jsonl.ultravox-work/journal").read_text().splitlines()) == 1 + 3


def test_a_job_whose_rank_was_killed_goes_on_with_another_number_of_them(tmp_path):
    asked, kills = [], [signal.SIGKILL]

    def answer(request, _headers):
        asked.append(text := request["messages"][0]["content"])
        if text == "3" and kills:
            (rank,) = (child for child in psutil.Process().children() if child.environ().get("RANK") == "1")
            os.kill(rank.pid, kills.pop())
        return f"reply {text}"

    source = write_rows(tmp_path / "rows.jsonl", [{"prompt": str(row)} for row in range(6)])
    with chat_server(answer) as url:
        keys = {"input": source, "output": tmp_path / "out.jsonl", "model": "m", "server_url": f"{url}/v1"}
        with pytest.raises(RankFailed, match="rank 1 was killed"):
            api.respond(**keys, batch_size=1, num_processes=2)
        output = api.respond(**keys, batch_size=1)
    assert [row["response"] for row in read_rows(output)] == [f"reply {row}" for row in range(6)]
    assert asked.count("0") == asked.count("1") == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.jsonl", "rows.jsonl"]


@pytest.fixture
def job(tmp_path):
    return {"input": write_rows(tmp_path / "rows.jsonl", [{"text": "go"}] * 100), "output": "out.jsonl"}


@pytest.mark.parametrize(("cores", "free_gb", "count"), [(4, 64, 4), (64, 64, 7), (4, 3.5, 2), (4, 0.5, 1)])
def test_speak_takes_every_core_that_has_memory_and_a_batch(cores, free_gb, count, job, monkeypatch):
    monkeypatch.setattr(processes, "usable_cores", lambda: cores)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=free_gb * 1e9))
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    assert processes.processes_for(SpeakSettings(**job)) == 1
    monkeypatch.delenv("OMP_NUM_THREADS")
    assert processes.processes_for(SpeakSettings(**job)) == count


def test_models_take_every_gpu_but_an_llm_too_large_for_one_is_spread(job, monkeypatch):
    assert processes.processes_for(TranscribeSettings(**job, device="cpu")) == 1
    monkeypatch.setattr(processes, "choose_device", lambda _: "cuda")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=80e9))
    assert processes.processes_for(TranscribeSettings(**job)) == 4
    for shape, count in (("llama-3.1-8b", 4), ("llama-3.3-70b", 1)):
        model = str(runs.ROOT / "configs/shapes" / shape)
        assert processes.processes_for(RespondSettings(**job, model=model, data_type="bfloat16")) == count
    assert processes.processes_for(RespondSettings(**job, model="m", server_url="http://localhost")) == 1
