"""Whatever is killed, and whatever lies around it, a command touches only its own files."""

import contextlib
import itertools
import os
import random
import resource
import shutil
import signal
import sys

import pytest
import soundfile

from tests import runs, tiny_models
from tests.mock_servers import chat_server
from tests.recordings import noise, read_rows, spoken_rows, write_rows
from ultravox import api
from ultravox.model.input_errors import InputError
from ultravox.runtime.journal import Journal

CHANGES = ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.truncate", "shutil.rmtree")
KILLS = int(os.environ.get("ULTRAVOX_TEST_KILLS", "3"))


def killed_at(moment, folder, command):
    """Kills a fork just before its file operation number `moment` in `folder`. Returns how many it began."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        count = itertools.count()

        def on_event(event, arguments):
            if event in CHANGES and str(folder) in str(arguments[0]):
                os.write(writing, b".")
                if next(count) == moment:
                    os.kill(os.getpid(), signal.SIGKILL)

        try:
            sys.addaudithook(on_event)
            command()
            os._exit(0)
        finally:
            os._exit(1)
    os.close(writing)
    with open(reading, "rb") as stream:
        operations = len(stream.read())
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == (0 if moment is None else -signal.SIGKILL)
    return operations


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def lay(folder, names):
    """Puts a file at each of the names that is free."""
    laid = {}
    for name in names:
        with contextlib.suppress(FileExistsError, NotADirectoryError):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with (folder / name).open("xb") as file:
                file.write(laid.setdefault(name, b"mine"))
    return laid


def take_back(folder, laid):
    for name in laid:
        (folder / name).unlink()
        with contextlib.suppress(OSError):
            os.removedirs((folder / name).parent)


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    """Its audio is inside, so that tasks have clips to write. Some must leave out its last row."""
    folder = tmp_path_factory.mktemp("packed")
    rows = write_rows(folder / "rows.jsonl", [*spoken_rows(folder, 5), {"prompt": "go", "response": "up"}])
    return api.pack(input=rows, output=folder / "shards")


@pytest.fixture
def keys(task, packed, tmp_path, request):
    if task == "export":
        yield {"model": request.getfixturevalue("overfitted")[0], "check_samples": 0}
    elif task == "respond":
        with chat_server(lambda *_: "yes") as url:
            yield {"input": packed, "model": "m", "server_url": f"{url}/v1", "batch_size": 2}
    else:
        tiny = {"text_model": tiny_models.llm(), "audio_model": tiny_models.encoder()}
        yield {"input": packed} | {
            "check": tiny | {"cache_dir": tmp_path / "cache"},
            "expand": {"input": runs.ROOT / "examples/home/intents.yaml", "count": 5},
            "transcribe": {"model": "openai/whisper-tiny", "batch_size": 2},
            "speak": {"takes": 0, "noise_share": 1},
            "pack": {"rows_per_shard": 2},
        }.get(task, {})


@pytest.mark.parametrize(
    "task", ["check", "split", "segment", "expand", "respond", "transcribe", "speak", "pack", "export"]
)
def test_a_killed_command_touches_no_other_file_and_is_finished_or_refused(task, keys, tmp_path):
    rng, folder = random.Random(task), tmp_path / "place"
    name = "out" if task in ("split", "pack", "export") else "out.jsonl"
    around = ["notes.txt", f"{name}.partial/a", "out.partial-work", "out.partial-lock", "out_audio.txt"]
    in_the_way = ["out/audio/00000000-0.wav", "out/train.jsonl", "out/shard-00000.parquet", "out/config.json"]
    if name != "out":
        in_the_way = [name, "out_audio/00000000-0.wav", "out_audio/00000000-noise.flac", "out.skipped.jsonl"]

    def command():
        if task == "export":
            api.export(output_dir=folder / name, **keys)
        else:
            api.prepare(task, output=folder / name, **keys)

    def afresh():
        shutil.rmtree(folder, ignore_errors=True)
        return lay(folder, around)

    afresh()
    command()
    wanted = contents(folder)
    afresh()
    operations = killed_at(None, folder, command)
    # One of the kills falls while the finished files are being moved, or the work folder removed.
    for moment in [*rng.sample(range(operations), min(KILLS - 1, operations)), operations - rng.randint(1, 9)]:
        afresh()
        killed_at(max(moment, 0), folder, command)
        laid = lay(folder, rng.sample(in_the_way, rng.randint(0, 2)))
        try:
            command()
        except InputError as error:
            assert "never overwritten" in str(error)
            assert contents(folder).items() >= (laid | dict.fromkeys(around, b"mine")).items()
            take_back(folder, laid)
            laid = {}
            with contextlib.suppress(InputError):  # if the killed command had finished
                command()
        found = contents(folder)
        assert found.items() >= (laid | dict.fromkeys(around, b"mine")).items()
        if laid:  # it finished beside them, under other names
            named = [row["audio"] for row in read_rows(folder / name) if "audio" in row]
            assert all(found[clip] == wanted[clip.replace("out_2", "out")] for clip in named)
        else:
            assert {path: found[path] for path in found if ".ultravox-work/" not in path} == wanted


def interrupt_after_a_batch(monkeypatch, command):
    add = Journal.add

    def add_and_stop(journal, result):
        add(journal, result)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Journal, "add", add_and_stop)
        command()


def test_a_stopped_split_with_a_mistyped_flag_keeps_the_files_put_in_its_folder(packed, tmp_path, monkeypatch):
    interrupt_after_a_batch(monkeypatch, lambda: api.split(input=packed, output=tmp_path))
    laid = lay(tmp_path, ["audio/mine.wav"])
    with pytest.raises(InputError, match="audio already exists"):
        api.split(input=packed, output=tmp_path, group_by="speeker")
    assert contents(tmp_path).items() >= laid.items()


@pytest.mark.parametrize("changed", ["recording", "subtitles"])
def test_a_stopped_segment_notices_a_changed_file(changed, tmp_path, monkeypatch):
    def record(name, seconds, last):
        soundfile.write(tmp_path / f"{name}.wav", noise(seconds * 16000), 16000)
        (tmp_path / f"{name}.srt").write_text(f"1\n00:00:01,000 --> 00:00:0{last},000\ngo\n")

    record("a", 5, 8), record("b", 5, 2)
    keys = {"input": write_rows(tmp_path / "rows.jsonl", [{"audio": "a.wav"}, {"audio": "b.wav"}])}
    interrupt_after_a_batch(monkeypatch, lambda: api.segment(**keys, output=tmp_path / "out.jsonl"))
    if changed == "recording":
        soundfile.write(tmp_path / "a.wav", noise(3 * 16000), 16000)
    else:
        (tmp_path / "a.srt").write_text("1\n00:00:01,000 --> 00:00:03,000\ngo\n")
    assert [row["end"] for row in read_rows(api.segment(**keys, output=tmp_path / "out.jsonl"))] == [3, 2]


def test_a_stopped_respond_notices_an_edited_model(rows, tmp_path, monkeypatch):
    llm = shutil.copytree(tiny_models.llm(), tmp_path / "llm")
    keys = {"input": rows, "output": tmp_path / "out.jsonl", "model": llm, "max_tokens": 1}
    interrupt_after_a_batch(monkeypatch, lambda: api.respond(**keys))
    (llm / "generation_config.json").write_text('{"eos_token_id": 3}')
    with pytest.raises(InputError, match="other input or options"):
        api.respond(**keys)


def test_a_stopped_evaluation_notices_a_changed_clip(overfitted, tmp_path, monkeypatch):
    rows = write_rows(tmp_path / "rows.jsonl", spoken_rows(tmp_path, 2))
    keys = {"model": overfitted[0], "eval_sets": rows, "output_dir": tmp_path / "out", "eval_max_tokens": 1}
    interrupt_after_a_batch(monkeypatch, lambda: api.evaluate(**keys))
    shutil.copy(tmp_path / "1.wav", tmp_path / "0.wav")
    with pytest.raises(InputError, match="other input or options"):
        api.evaluate(**keys)


def test_speaking_to_a_renamed_manifests_name_keeps_its_clips(tmp_path):
    keys = {"input": write_rows(tmp_path / "typed.jsonl", [{"text": "go"}]), "takes": 0, "noise_share": 1}
    (first,) = read_rows(api.speak(**keys, output=tmp_path / "train.jsonl").rename(tmp_path / "first.jsonl"))
    clip = (tmp_path / first["audio"]).read_bytes()
    (second,) = read_rows(api.speak(**keys, output=tmp_path / "train.jsonl", seed=1))
    assert (tmp_path / first["audio"]).read_bytes() == clip != (tmp_path / second["audio"]).read_bytes()


@pytest.mark.parametrize("room", [10, 2000])
def test_speak_on_a_full_disk_gives_one_message_and_then_goes_on(room, tmp_path):
    keys = {"input": write_rows(tmp_path / "typed.jsonl", [{"text": "go"}] * 2), "takes": 0, "noise_share": 1}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(InputError, match=r"Cannot write .*out\.jsonl.*Make room"):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
            api.speak(**keys, output=tmp_path / "out.jsonl")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    rows = read_rows(api.speak(**keys, output=tmp_path / "out.jsonl"))
    assert [len(soundfile.read(tmp_path / row["audio"])[0]) / 16000 for row in rows] == [
        row["duration"] for row in rows
    ]


def test_evaluate_replaces_its_own_reports_and_no_others(overfitted, tmp_path):
    keys = {"model": overfitted[0], "eval_sets": overfitted[1], "output_dir": tmp_path}
    assert api.evaluate(**keys, eval_max_tokens=1) != api.evaluate(**keys)
    (tmp_path / "report.html").write_text("my notes")
    before = contents(tmp_path)
    with pytest.raises(InputError, match=r"report\.html already exists"):
        api.evaluate(**keys)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["metrics.jsonl", "tokenizer.json", "checkpoint-500/model.safetensors"])
def test_a_run_does_not_start_over_files_that_it_would_replace(name, rows, tmp_path):
    laid = lay(tmp_path, [name])
    with pytest.raises(InputError, match="never overwritten"):
        runs.train(tmp_path, rows, resume=True)
    assert contents(tmp_path) == laid


def test_a_run_prunes_only_what_it_wrote(rows, tmp_path):
    keys = {"save_steps": 1, "resume": True, "alignment_config": {"steps": 1}}
    run = runs.cut_back(runs.train(tmp_path / "first", rows, **keys, save_total_limit=4), tmp_path / "run", 2)
    names = ["checkpoint-1/notes.txt", "checkpoint-best.partial/a", "warm-start-notes.txt", "model.partial/a"]
    laid = lay(run, [*names, "progress.json.partial"])
    runs.train(run, rows, **keys, save_total_limit=1)
    assert contents(run).items() >= laid.items()
    assert sorted(path.name for path in run.glob("checkpoint-[0-9]")) == ["checkpoint-1", "checkpoint-4"]
    assert not list(run.glob("*.ultravox-work"))
