"""The real huggingface_hub client against a mock Hub."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import huggingface_hub.constants
import pytest
import soundfile

from tests import audio_llms, doors, runs, tiny_models
from tests.exports import answer_without_this_package, exported
from tests.mock_hub import TOKEN, MockHub
from tests.mock_servers import serving
from tests.published_models import rewritten
from tests.recordings import read_rows, speech
from ultravox import export
from ultravox.model.input_errors import InputError
from ultravox.model.network.composite import UltravoxModel
from ultravox.model.network.config import UltravoxConfig

LOAD_WITH_OPTIONS = """
import sys, transformers
from ultravox import UltravoxProcessor
folder, options = sys.argv[1], {"token": sys.argv[2], "cache_dir": sys.argv[3], "trust_remote_code": True}
for offline in (False, True):
    model = transformers.AutoModel.from_pretrained(folder, local_files_only=offline, **options)
    UltravoxProcessor.from_pretrained(folder, local_files_only=offline, **options)
    assert sys.argv[2] not in model.config.to_json_string()
"""


@pytest.fixture
def hub(monkeypatch):
    mock = MockHub()
    with serving(mock) as mock.url:
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", mock.url)
        template = mock.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield mock


def push(model, *flags):
    export.main(["--model", str(model), "--push_to_hub", "me/speech-v0.1", *map(str, flags)])


def test_a_pushed_model_is_private_and_loads_by_its_id_without_this_package(overfitted, hub, tmp_path):
    folder, manifest = overfitted
    push(folder)
    assert hub.private == {"me/speech-v0.1": True}
    assert b'model="me/speech-v0.1"' in hub.files["me/speech-v0.1"]["README.md"]
    clip, variables = manifest.replace("rows.jsonl", "3.wav"), {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path)}
    assert answer_without_this_package("me/speech-v0.1", clip, tmp_path, **variables) == read_rows(manifest)[3]["text"]


def test_an_audio_llm_is_tuned_from_its_id_and_pushed_as_its_stock_class(hub, rows, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    published = {
        file.name: file.read_bytes() for file in Path(audio_llms.published("granite_speech-adapter")).iterdir()
    }
    hub.files["them/speech"], hub.private["them/speech"] = published | {"notes.py": b""}, False
    run = runs.train(
        tmp_path / "run", rows, **audio_llms.tuning("granite_speech-adapter") | {"model_load_dir": "them/speech"}
    )
    assert UltravoxConfig.read(str(run)).text_model_revision == hub.commit_of("them/speech")
    push(run, "--check_samples", 1)
    pushed, clips = hub.files["me/speech-v0.1"], doors.requests_of(rows)[:2]
    assert pushed.keys() == {name for name in published if "adapter" not in name} | {"ultravox_defaults.json"}
    assert b"base_model:\n- them/speech\n" in pushed["README.md"]
    assert doors.from_pipeline("me/speech-v0.1", clips, 4) == doors.from_pipeline(run, clips, 4)


def test_a_refused_token_is_reported_before_anything_is_written(overfitted, hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_may_not")
    with pytest.raises(InputError, match="refused the token"):
        push(overfitted[0], "--output_dir", tmp_path / "out")
    assert not hub.files and not any(tmp_path.iterdir())


def test_an_interrupted_upload_commits_nothing_and_the_same_command_finishes_it(overfitted, hub, tmp_path):
    hub.cut_uploads = True
    with pytest.raises(InputError, match="Run the same command again"):
        push(overfitted[0], "--output_dir", tmp_path / "out")
    assert hub.files == {"me/speech-v0.1": {}}
    hub.cut_uploads, hub.files["me/speech-v0.1"] = False, {"model-00001-of-00002.safetensors": b"old", "NOTES": b"mine"}
    push(overfitted[0], "--output_dir", tmp_path / "out")
    written = {file.name: file.read_bytes() for file in (tmp_path / "out").iterdir()}
    assert hub.files["me/speech-v0.1"] == written | {"NOTES": b"mine"}


def test_a_pipeline_and_gguf_files_share_a_repository(overfitted, hub):
    for name in ("hf", "gguf", "hf"):
        push(overfitted[0], "--format", name, "--check_samples", 0)
    assert {"model.safetensors", "model.gguf"} <= set(hub.files["me/speech-v0.1"])


def test_an_export_that_fails_its_check_is_uploaded_only_if_the_user_insists(overfitted, hub):
    flags = ("--format", "gguf", "--check_samples", 1)
    with pytest.raises(InputError, match="The check FAILED"):
        push(overfitted[0], *flags)
    assert hub.files == {"me/speech-v0.1": {}}
    push(overfitted[0], *flags, "--keep_failed")
    assert b"**failed**" in hub.files["me/speech-v0.1"]["README.md"]


def test_a_local_whisper_and_rescorer_go_with_the_export(rows, hub, tmp_path):
    local = tmp_path / "private-place"
    whisper = shutil.copytree(tiny_models.whole_whisper(), local / "whisper")
    rescorer = rewritten(tiny_models.llm(), local / "rescorer", _name_or_path=str(local))
    (whisper / "training.log").write_text(str(local))
    hints = {"enabled": True, "beams": 2, "rescorer": rescorer, "trust": 100}
    run = runs.train(local / "run", rows, audio_model=whisper, hint_config=hints, do_train=False)
    push(run, "--output_dir", local / "out")
    files = hub.files["me/speech-v0.1"]
    assert "hint_rescorer/model.safetensors" in files
    assert [name for name, content in files.items() if b"private-place" in content] == []
    moved = shutil.move(local / "out", tmp_path / "moved")
    shutil.rmtree(local)
    again = exported(tmp_path / "again", moved)
    shutil.rmtree(moved)
    soundfile.write(clip := str(tmp_path / "clip.wav"), speech("down two"), 16000)
    with doors.remote_code(tmp_path, HF_ENDPOINT=hub.url, HF_HOME=str(tmp_path / "home")) as ask:
        for model in (again, "me/speech-v0.1"):
            assert "down two" in str(ask(model, [clip], 8))


def test_a_corrupted_upload_fails_the_check(overfitted, hub):
    hub.corrupts = True
    with pytest.raises(InputError, match=r"model\.safetensors in me/speech-v0\.1 differs"):
        push(overfitted[0])


def test_nothing_goes_to_a_public_repository_unasked(overfitted, hub):
    push(overfitted[0], "--public", "--format", "gguf", "--check_samples", 0)
    assert hub.private == {"me/speech-v0.1": False}
    with pytest.raises(InputError, match="is public"):
        push(overfitted[0])
    assert sorted(hub.files["me/speech-v0.1"]) == ["README.md", "mmproj.gguf", "model.gguf"]


def test_a_token_and_a_cache_dir_given_as_arguments_reach_private_backbones(hub, tmp_path):
    sources = {"me/llm": tiny_models.llm(), "me/encoder": tiny_models.encoder()}
    for repo, source in sources.items():
        hub.files[repo], hub.private[repo] = {file.name: file.read_bytes() for file in Path(source).iterdir()}, True
    config = UltravoxConfig(text_model_id=sources["me/llm"], audio_model_id=sources["me/encoder"], hidden_size=16)
    model = UltravoxModel(config)
    model.config.text_model_id, model.config.audio_model_id = sources
    model.save_pretrained(tmp_path / "model")
    environment = os.environ | {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), "HF_TOKEN": ""}
    words = [sys.executable, "-c", LOAD_WITH_OPTIONS, tmp_path / "model", TOKEN, tmp_path / "cache"]
    result = subprocess.run(words, capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stderr
    assert not list(tmp_path.glob("home/hub/models--*"))
