import re
import shlex
import shutil

import pytest
import torch
from safetensors.torch import save_file

from tests import runs, tiny_models
from tests.exports import exported, logits
from tests.recordings import manifest, write_rows
from ultravox import UltravoxProcessor, export, train
from ultravox.model.input_errors import InputError
from ultravox.publishing.check_clips import choose_clips
from ultravox.publishing.comparing import Comparison
from ultravox.publishing.self_check import SelfCheck
from ultravox.publishing.settings import ExportSettings


def printed_commands(log):
    return [shlex.split(line)[1:] for line in log.text.splitlines() if line.startswith("  ultravox ")]


def run_briefly(commands):
    for name, *words in commands:
        if name == "train":
            train.main([*words, "--max_steps", "2", "--batch_size", "2", "--num_workers", "0", "--cache_max_gb", "0"])
        else:
            export.main([*words, "--check_samples", "2"])


@pytest.fixture(scope="module")
def adapted(rows, tmp_path_factory):
    """Its LLM is random, so that rounding changes its replies."""
    folder = tmp_path_factory.mktemp("adapted")
    llm = tiny_models.save_llm(folder / "llm", intermediate_size=64)
    named = {"data_sets": [{"name": "my rows", "path": str(rows)}], "text_model": llm}
    return runs.train(folder / "my run", [{"name": "my rows", "weight": 2}], **named, **runs.LORA)


def test_harmful_rounding_fails_with_its_figure_and_the_printed_commands_mend_it(adapted, tmp_path, log):
    card = (exported(tmp_path / "int4", adapted, quantize="int4", check_samples=2) / "README.md").read_text()
    assert re.search(r"The check FAILED: 0 of 2 replies are the source model's, with [\d.]+% WER", log.text)
    assert "**failed**" in card and "on 2 row(s) of the run's train_sets, my rows" in log.text
    commands = printed_commands(log)
    assert [words[0] for words in commands] == ["export", "train", "export"]
    log.clear()
    run_briefly(commands)
    assert "The check passed: 2 of 2" in log.text and "FAILED" not in log.text
    torch.testing.assert_close(logits(tmp_path / "int4-mended"), logits(tmp_path / "int4-qad"), atol=1e-4, rtol=0)


def test_a_gguf_export_is_checked_with_llama_cpps_padding(adapted, tmp_path, log):
    exported(tmp_path / "out", adapted, format="gguf")
    assert "The check FAILED" in log.text and "Mend it by training on padded clips:" in log.text
    run_briefly(printed_commands(log))
    assert (tmp_path / "out-mended/mmproj.gguf").is_file()


def test_a_merge_passes_and_a_fault_in_the_written_files_would_not(adapted, tmp_path, log):
    folder = exported(tmp_path / "out", adapted)
    assert "The check passed: 1 of 1" in log.text and "rounds away" not in log.text
    name, weights = "language_model.model.embed_tokens.weight", runs.weights(folder)
    save_file(weights | {name: weights[name].flip(0)}, folder / "model.safetensors", {"format": "pt"})
    processor = UltravoxProcessor.from_pretrained(adapted)
    clips = choose_clips(ExportSettings([str(adapted)], check_samples=1), processor)
    assert not SelfCheck.begin(str(adapted), processor, clips).of_folder(folder).passed


def test_the_clips_are_the_flags_or_the_runs_or_the_demo_corpus(rows, tmp_path, log):
    own = manifest(tmp_path / "data", 3)
    run = runs.train(tmp_path / "run", rows, val_sets=own, max_steps=1, **runs.LORA)
    exported(tmp_path / "a", run, check_samples=8)
    assert f"on 3 row(s) of the run's val_sets, {own}" in log.text
    exported(tmp_path / "b", run, check_sets=tmp_path / "data/1.wav")
    assert f"on 1 row(s) of {tmp_path}/data/1.wav" in log.text
    shutil.rmtree(tmp_path / "data")
    exported(tmp_path / "c", run)
    assert "cannot use the run's val_sets" in log.text and f"of the run's train_sets, {rows}" in log.text
    (run / "train_config.yaml").unlink()
    exported(tmp_path / "d", run)
    assert "of the built-in demo corpus" in log.text
    with pytest.raises(InputError, match="line 1: The row has no audio"):
        exported(
            tmp_path / "e", run, check_sets=write_rows(tmp_path / "text.jsonl", [{"prompt": "a", "response": "b"}])
        )
    assert not (tmp_path / "e").exists()
    log.clear()
    exported(tmp_path / "f", run, check_samples=0)
    exported(tmp_path / "g", tmp_path / "f")
    assert "Checking" not in log.text and "weights are the source's own" in log.text


def test_a_small_bfloat16_adapter_gets_a_warning_with_the_measured_gap(rows, tmp_path, log):
    keys = {"data_type": "bfloat16", "lr": 1e-4, "max_steps": 2, "batch_size": 2, "text_model_lora_config": {"r": 2}}
    exported(tmp_path / "out", runs.train(tmp_path / "run", rows, **keys))
    share, gap = re.search(r"bfloat16 rounds away (\d+)% .* moves by up to (\S+)\. To", log.text).groups()
    assert int(share) > 50 and float(gap) > 0


@pytest.mark.parametrize(
    ("word_errors", "divergence", "passed"),
    [(0.6, 0.01, True), (0.0, 0.3, True), (0.2, 0.1, False), (0.0, float("nan"), False)],
)
def test_replies_and_odds_must_both_move_to_fail(word_errors, divergence, passed):
    assert Comparison([], word_errors, divergence, 1.0).passed == passed
