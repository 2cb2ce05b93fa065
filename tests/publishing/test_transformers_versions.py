"""The code that an export carries, and the versions of transformers that run it.

`just test-transformers` installs other versions, and runs the tests that need them.
"""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import soundfile
import transformers

from tests import doors
from tests.demo_speech import CORPUS, WHISPER, samples
from tests.exports import exported
from tests.recipes import recipe_files, train_recipe
from tests.recordings import read_rows, write_rows
from ultravox import api

TOKENS = 24
VERSIONS = os.environ.get("ULTRAVOX_TEST_TRANSFORMERS")
needs_versions = pytest.mark.skipif(not VERSIONS, reason="scripts/test-transformers installs the other versions")


def refusal(version):
    return rf"This model needs transformers 5\.12 or later, and {re.escape(version)} is installed"


def export_of(recipe, folder):
    """The export, and the rows that it was trained on."""
    manifest = train_recipe(recipe, folder / "run")
    return exported(folder / "export", folder / "run", check_samples=0), manifest


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return export_of("small.yaml", tmp_path_factory.mktemp("plain"))


@pytest.fixture(scope="module")
def hinted(tmp_path_factory):
    return export_of("hinted.yaml", tmp_path_factory.mktemp("hinted"))


def test_an_export_holds_one_file_of_code_with_a_hint_decoder_only_if_it_reads_hints(plain, hinted):
    (plain_code,), (hinted_code,) = ([file.read_text() for file in one[0].rglob("*.py")] for one in (plain, hinted))
    for sign in ("class HintDecoder", "WhisperDecoder"):
        assert sign in hinted_code and sign not in plain_code


@pytest.mark.parametrize("version", ["4.57.6", "5.3.0", "5.11.9"])
def test_an_exports_code_and_card_name_the_version_that_it_needs(version, plain, monkeypatch):
    (code,) = plain[0].glob("*.py")
    monkeypatch.setattr(sys.modules["transformers"], "__version__", version)
    with pytest.raises(ImportError, match=refusal(version)):
        runpy.run_path(str(code))
    assert "5.12" in (plain[0] / "README.md").read_text()


def real_export(folder):
    """hinted.yaml with published backbones, which the export names by their ids, on real speech."""
    rows = read_rows(CORPUS / "test.jsonl")[:3]
    for index, row in enumerate(rows):
        soundfile.write(folder / f"{index}.wav", samples(row | {"audio": CORPUS / row["audio"]}), 16000)
    own = [{"audio": f"{index}.wav", "text": row["text"]} for index, row in enumerate(rows)]
    manifest = write_rows(folder / "rows.jsonl", own)
    keys = {"audio_model": WHISPER, "max_steps": 1, "alignment_config": {"steps": 1}, "cache_max_gb": 0}
    keys |= {"data_type": "float32", "device": "cpu", "num_workers": 0, "save_steps": 0}
    api.train(config_path=recipe_files("hinted.yaml"), train_sets=[manifest], output_dir=str(folder / "run"), **keys)
    return exported(folder / "export", folder / "run", check_samples=0), manifest


@pytest.fixture(scope="module")
def answered(plain, hinted, tmp_path_factory):
    """For each export: its folder, its clips, and the replies of `evaluate` on the pinned version."""
    exports = {"plain": plain, "hinted": hinted, "real hinted": real_export(tmp_path_factory.mktemp("real"))}
    for name, recipe in (("guided", "few_hours.yaml"), ("tools", "commands.yaml")):
        exports[name] = export_of(recipe, tmp_path_factory.mktemp(name))
    found = {}
    for name, (folder, manifest) in exports.items():
        lines = doors.from_evaluate(folder, manifest, folder.with_name("scores"), TOKENS)
        assert len({line["prediction"] for line in lines}) > 1
        clips = [request["audio"] for request in doors.requests_of(manifest)]
        found[name] = folder, clips, [doors.gist(line["message"]) for line in lines]
    return found


def variables_for(version):
    variables = {"PYTHONPATH": "" if version == transformers.__version__ else str(Path(VERSIONS, version))}
    words = [sys.executable, "-c", "import importlib.metadata as found; print(found.version('transformers'))"]
    assert subprocess.check_output(words, env=os.environ | variables, text=True).strip() == version
    return variables


@needs_versions
@pytest.mark.parametrize("version", ["5.12.0", "5.18.0", transformers.__version__])
def test_exports_give_the_same_replies_with_a_supported_version_installed(version, answered, tmp_path):
    with doors.remote_code(tmp_path, **variables_for(version)) as ask:
        for name, (folder, clips, wanted) in answered.items():
            assert ask(folder, clips, TOKENS) == wanted, name
            print(f"{name}: {len(wanted)} of {len(wanted)} replies are evaluate's; the first is {wanted[0]!a:.80}")


@needs_versions
@pytest.mark.parametrize("version", ["4.57.6", "5.3.0", "5.5.0"])
def test_exports_name_the_version_that_they_need_with_an_older_one_installed(version, plain, hinted, tmp_path):
    with doors.remote_code(tmp_path, **variables_for(version)) as ask:
        for folder, _ in (plain, hinted):
            with pytest.raises(RuntimeError, match=f"^ImportError: {refusal(version)}") as raised:
                ask(folder, [], TOKENS)
    print(raised.value)
