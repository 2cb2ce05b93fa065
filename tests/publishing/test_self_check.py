import json
import re
import shlex
import shutil

import gguf
import pytest
import torch
from safetensors.torch import save_file

from tests import runs, tiny_models
from tests.exports import exported, logits
from tests.recipes import train_calls
from tests.recordings import manifest, read_rows, write_rows
from ultravox import UltravoxModel, UltravoxProcessor, export, train
from ultravox.model.input_errors import InputError
from ultravox.publishing.check_clips import choose_clips
from ultravox.publishing.comparing import Comparison
from ultravox.publishing.self_check import SelfCheck
from ultravox.publishing.settings import ExportSettings
from ultravox.runtime import hardware
from ultravox.serving.opening import load_model


def refusal(folder, *models, **flags):
    """The message of an export that fails its check, which must leave nothing behind."""
    before = set(folder.parent.iterdir())
    with pytest.raises(InputError, match=r"(?s)The check FAILED.*add --keep_failed") as refused:
        exported(folder, *models, **flags)
    assert set(folder.parent.iterdir()) == before
    return str(refused.value)


def printed_commands(message):
    return [shlex.split(line)[1:] for line in message.splitlines() if line.startswith("  ultravox ")]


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
    message = refusal(tmp_path / "int4", adapted, quantize="int4", check_samples=2)
    assert re.search(r"The check FAILED: 0 of 2 replies are the source model's, with [\d.]+% WER", message)
    assert "on 2 row(s) of the run's train_sets, my rows" in log.text
    commands = printed_commands(message)
    assert [words[0] for words in commands] == ["export", "train", "export"]
    log.clear()
    run_briefly(commands)
    assert "The check passed: 2 of 2" in log.text and "FAILED" not in log.text
    torch.testing.assert_close(logits(tmp_path / "int4-mended"), logits(tmp_path / "int4-qad"), atol=1e-4, rtol=0)


def test_the_user_may_insist_and_the_card_then_says_so(adapted, tmp_path, log):
    card = (exported(tmp_path / "kept", adapted, quantize="int4", keep_failed=True) / "README.md").read_text()
    assert "The check FAILED" in log.text and "failed its check" in card.partition("## Use")[0]
    card = (exported(tmp_path / "unchecked", adapted, quantize="int4", check_samples=0) / "README.md").read_text()
    assert "**not compared**" in card


def test_a_gguf_export_is_checked_with_llama_cpps_padding(adapted, tmp_path):
    message = refusal(tmp_path / "out", adapted, format="gguf")
    assert "Mend it by training on padded clips:" in message
    run_briefly(printed_commands(message))
    assert (tmp_path / "out-mended/mmproj.gguf").is_file()


def test_a_merge_passes_and_a_fault_in_the_written_files_would_not(adapted, tmp_path, log):
    folder = exported(tmp_path / "out", adapted)
    assert "The check passed: 1 of 1" in log.text and "float32" not in log.text
    name, weights = "language_model.model.embed_tokens.weight", runs.weights(folder)
    save_file(weights | {name: weights[name].flip(0)}, folder / "model.safetensors", {"format": "pt"})
    processor = UltravoxProcessor.from_pretrained(adapted)
    clips = choose_clips(ExportSettings([str(adapted)], check_samples=1), processor)
    assert not SelfCheck.begin(str(adapted), processor, clips, "hf").of_folder(folder).passed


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


def test_an_adapter_that_16_bits_would_round_away_survives_each_default_load(rows, tmp_path, log, monkeypatch):
    keys = {"data_type": "bfloat16", "lr": 1e-4, "max_steps": 2, "batch_size": 2, "text_model_lora_config": {"r": 2}}
    run, name = runs.train(tmp_path / "run", rows, **keys, pad_audio_to_30s=True), "model.layers.0.self_attn.q_proj"
    stored = runs.weights(run)
    first, second = (stored[f"language_model.base_model.model.{name}.lora_{side}.default.weight"] for side in "AB")
    lora = json.loads((run / "config.json").read_text())["text_model_lora_config"]
    start = runs.weights(tiny_models.llm())[f"{name}.weight"].bfloat16()
    learnt = second @ first * lora["lora_alpha"] / lora["r"]

    def assert_learnt(weight):
        assert (weight.float() - start.float() - learnt).norm() < 0.01 * learnt.norm()

    folder = exported(tmp_path / "hf", run)
    assert_learnt(UltravoxModel.from_pretrained(folder).language_model.get_submodule(name).weight)
    monkeypatch.setattr(hardware, "has_native_bfloat16", lambda _: True)
    assert load_model(str(folder), "cpu", "auto")[1].config.dtype == torch.float32
    exported(tmp_path / "vllm", run, format="vllm", check_samples=0)
    assert "--dtype float32" in log.text and "--dtype float32" in (tmp_path / "vllm/README.md").read_text()
    tensors = gguf.GGUFReader(
        exported(tmp_path / "gguf", folder, format="gguf", check_samples=0) / "model.gguf"
    ).tensors
    assert {tensor.tensor_type.name for tensor in tensors} == {"F32"}


@pytest.fixture(scope="module")
def calling(tmp_path_factory):
    """A model that has learnt its calls, with scores, and one that needs `constrain`, as its tools have changed."""
    folder = tmp_path_factory.mktemp("calling")
    clips = [{"audio": row["audio"]} for row in read_rows(train_calls(folder / "learnt"))]
    scores = {"set": {"wer": 0.125, "samples": 4, "normalizer": "basic"}}
    (folder / "learnt/results.json").write_text(json.dumps(scores))
    config = shutil.copytree(folder / "learnt", folder / "held") / "config.json"
    config.write_text(config.read_text().replace(r"\"up\", \"up left\", \"down\"", r"\"left\", \"right\""))
    return folder, [str(folder / "learnt-rows" / row["audio"]) for row in clips]


def test_a_runtime_without_the_models_steering_is_checked_without_it(calling, tmp_path):
    folder, clips = calling
    message = refusal(tmp_path / "vllm", folder / "held", format="vllm", check_sets=clips[0])
    assert "other calls in 100%" in message and "depend on" in message and "--constrain false" in message
    source, export = re.findall(r"^  (?:source|export): '(.*)'", message, re.MULTILINE)
    assert re.match("@walk to: (left|right)", source) and export == "@walk to: up"


def test_an_hf_export_is_checked_with_its_steering(calling, tmp_path, log):
    folder, clips = calling
    exported(tmp_path / "hf", folder / "held", check_sets=clips[0])
    assert "The check passed: 1 of 1" in log.text


def test_the_card_has_the_runs_scores_only_where_the_export_decodes_as_the_run_did(calling, tmp_path):
    run = calling[0] / "learnt"
    assert "0.125" in (exported(tmp_path / "hf", run) / "README.md").read_text()
    card = (exported(tmp_path / "vllm", run, format="vllm") / "README.md").read_text()
    assert "| 0.125 |" not in card and "The export passed" in card and re.search("does not apply .*constrain", card)
    with pytest.raises(InputError, match="holds the run's scores"):
        exported(tmp_path / "told", run, format="vllm", results=run / "results.json")


@pytest.mark.parametrize(
    ("figures", "passed"),
    [
        ({"word_errors": 0.6, "divergence": 0.01}, True),
        ({"word_errors": 0.0, "divergence": 0.3}, True),
        ({"word_errors": 0.2, "divergence": 0.1}, False),
        ({"word_errors": 0.0, "divergence": float("nan")}, False),
        ({"word_errors": 0.03, "divergence": 0.1, "call_errors": 0.125}, False),
        ({"word_errors": 0.2, "divergence": 0.0, "lacks_steering": True}, False),
        ({"word_errors": 0.05, "divergence": 0.0, "lacks_steering": True}, True),
    ],
)
def test_other_replies_fail_unless_the_same_odds_alone_chose_them(figures, passed):
    assert Comparison([], logit_gap=1.0, **figures).passed == passed
