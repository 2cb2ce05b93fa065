"""What each format version stored still opens. The samples lack only the copied code, and name their folder SAMPLE."""

import json
import shutil
from pathlib import Path

import pytest

from tests import runs
from ultravox.training.checkpoints import sealing


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_stored_export_checkpoint_and_packed_set_give_the_losses_that_they_gave(version, tmp_path):
    sample = shutil.copytree(Path(__file__).with_name(version), tmp_path / "sample")
    wanted = json.loads((sample / "losses.json").read_text())
    keys = {"model_load_dir": sample / "export", "save_steps": 2, "text_model_lora_config": {"r": 2}}
    assert runs.figures(runs.train(tmp_path / "fresh", sample / "packed", **keys)) == pytest.approx(wanted, abs=1e-3)

    assert sealing.find_damage(sample / "checkpoint-2") is None
    partial = shutil.copytree(sample / "checkpoint-2", tmp_path / "resumed/checkpoint-2.partial")
    (partial / sealing.CONTENTS_FILE).unlink()
    (partial / "progress.json").write_text((partial / "progress.json").read_text().replace("SAMPLE", str(sample)))
    sealing.seal(partial)
    resumed = runs.train(tmp_path / "resumed", sample / "packed", **keys, resume=True)
    assert runs.figures(resumed) == pytest.approx(wanted[2:], abs=1e-3)
