import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from tests import runs, tiny_models
from tests.exports import exported, logits
from tests.published_models import MULTIMODAL, multimodal
from tests.recordings import read_rows
from ultravox import UltravoxConfig, export
from ultravox.model.input_errors import InputError
from ultravox.publishing.folders import check_vllm
from ultravox.runtime.outputs import workspace
from ultravox.training.setup.demo import CORPUS


def test_an_export_is_merged_whole_and_free_of_local_paths(rows, tmp_path):
    llm = tiny_models.save_llm(tmp_path / "llm", "qwen2")
    run = runs.train(tmp_path / "run", rows, text_model=llm, save_steps=4, **runs.LORA)
    wanted, words = logits(run), ["--model", str(run / "checkpoint-4"), "--output_dir", str(tmp_path / "out")]
    export.main(words)
    shutil.rmtree(llm)
    torch.testing.assert_close(logits(tmp_path / "out"), wanted, atol=1e-4, rtol=0)
    assert not any("lora" in name or "base_layer" in name for name in runs.weights(tmp_path / "out"))
    assert not any(str(tmp_path.parent).encode() in file.read_bytes() for file in (tmp_path / "out").iterdir())
    assert len({file.stat().st_mode for file in (tmp_path / "out").iterdir()}) == 1
    with pytest.raises(InputError, match="never overwritten"):
        export.main(words)


def test_an_adapter_on_tied_embeddings_is_not_merged_into_both(rows, tmp_path):
    run = runs.train(tmp_path / "run", rows, text_model_lora_config={"r": 2, "target_modules": ["lm_head"]})
    with pytest.raises(InputError, match="tied"):
        export.main(["--model", str(run), "--output_dir", str(tmp_path / "out")])


def test_the_card_has_data_settings_and_scores_and_its_snippet_runs(overfitted, tmp_path, monkeypatch, capsys):
    folder, manifest = overfitted
    noise = [{"name": "background_noise", "path": str(Path(manifest).parent), "p": 0}]
    keys = {"eval_sets": manifest, "max_steps": 1, "lr": 0, "train_augmentations": noise}
    run = runs.train(tmp_path / "run", manifest, model_load_dir=folder, **keys)
    card = (exported(tmp_path / "model-v0.1", run) / "README.md").read_text()
    assert "| `rows.jsonl` | this model | `wer` | 0 | 0 to 0 | 4 |" in card
    assert "| `rows.jsonl` | 1.0 |" in card and "projector_hidden_size: 32" in card
    assert str(tmp_path.parent) not in card
    shutil.copy(manifest.replace("rows.jsonl", "3.wav"), tmp_path / "speech.wav")
    monkeypatch.chdir(tmp_path)
    capsys.readouterr()
    exec(card.split("```python")[1].split("```")[0])
    assert capsys.readouterr().out.strip() == read_rows(manifest)[3]["text"]
    assert "None were recorded" in (exported(tmp_path / "mean", run, folder) / "README.md").read_text()


def test_several_models_are_averaged_after_merging(rows, tmp_path):
    options = [{"text_model_lora_config": {"r": 2}}, {"text_model_lora_config": {"r": 3}, "seed": 1}, {"seed": 2}]
    models = [runs.train(tmp_path / f"run{index}", rows, **keys) for index, keys in enumerate(options)]
    each = [runs.weights(exported(tmp_path / f"one{index}", model)) for index, model in enumerate(models)]
    mean = {name: sum(weights[name] for weights in each) / 3 for name in each[0]}
    torch.testing.assert_close(runs.weights(exported(tmp_path / "mean", *models, check_samples=0)), mean)
    with pytest.raises(InputError, match="differ in stack_factor"):
        exported(tmp_path / "refused", models[0], runs.train(tmp_path / "other", rows, stack_factor=4))


@pytest.mark.parametrize(("family", "projector_layers"), [("llama", 1), ("mixtral", 0)])
def test_the_vllm_folder_has_what_vllm_reads(family, projector_layers, rows, tmp_path):
    """The calls are those of vllm/model_executor/models/ultravox.py in vLLM 0.35."""
    template = tiny_models.CHAT_TEMPLATE + "{% if enable_thinking is not defined %}think{% endif %}"
    keys = {"chat_template": template, "num_projector_layers": projector_layers, **runs.LORA}
    run = runs.train(tmp_path / "run", rows, text_model=tiny_models.llm(family), **keys)
    folder = exported(tmp_path / "out", run, format="vllm")
    config = json.loads((folder / "config.json").read_text())
    assert config["num_projector_layers"] == projector_layers
    assert transformers.GenerationConfig.from_pretrained(folder).to_diff_dict()["temperature"] == 0
    assert (config["text_model_id"], config["audio_model_id"], config["projector_ln_mid"]) == (None, None, True)
    assert config["vocab_size"] == config["text_config"]["vocab_size"] == config["audio_token_index"]
    published = {f"language_model.{name}" for name in runs.weights(tiny_models.llm(family))}
    assert {name for name in runs.weights(folder) if name.startswith("language_model")} == published
    processor = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=True)
    assert isinstance(processor, transformers.ProcessorMixin)
    assert isinstance(processor.audio_processor, transformers.WhisperFeatureExtractor)
    assert processor.tokenizer.encode("<|audio|>", add_special_tokens=False) == [config["audio_token_index"]]
    assert "think" not in processor.tokenizer.apply_chat_template([{"role": "user", "content": "go"}], tokenize=False)
    processor.audio_token_replacement = "<|audio|>"
    clips = [np.zeros(48000, np.float32), np.zeros(31 * 16000, np.float32)]
    inputs = processor(text="<|audio|><|audio|>", audios=clips, sampling_rate=16000, include_audio_num_chunks=True)
    read = [inputs[name].tolist() for name in ("audio_lens", "audio_token_len", "audio_num_chunks")]
    assert read == [[300, 3000, 100], [19, 188, 7], [1, 2]]
    assert inputs["audio_values"].shape == (3, 80, 3000)
    assert inputs["input_ids"].tolist() == [[config["audio_token_index"]] * 214]
    torch.testing.assert_close(logits(folder), logits(run), atol=1e-4, rtol=0)


def test_vllm_gets_an_untuned_backbone_whole_as_it_would_load_the_newest_revision(rows, tmp_path):
    run = runs.train(tmp_path / "run", rows, audio_model="openai/whisper-tiny", do_train=False)
    folder = exported(tmp_path / "out", run, format="vllm", check_samples=0)
    assert json.loads((folder / "config.json").read_text())["audio_model_id"] is None
    assert "audio_tower.conv1.weight" in runs.weights(folder)


@pytest.mark.parametrize(
    ("kind", "architecture"), [("gemma4_unified", "Gemma4ForCausalLM"), ("mistral3", "Ministral3ForCausalLM")]
)
def test_vllm_gets_a_multimodal_llm_as_a_text_model_so_that_it_misses_no_tower(kind, architecture, rows, tmp_path):
    run = runs.train(tmp_path / "run", rows, text_model=multimodal(kind), max_steps=1, **runs.LORA)
    folder = exported(tmp_path / "out", run, format="vllm", check_samples=0)
    text = json.loads((folder / "config.json").read_text())["text_config"]
    assert (text["model_type"], text["architectures"]) == (MULTIMODAL[kind][0], [architecture])
    torch.testing.assert_close(logits(folder), logits(run), atol=1e-4, rtol=0)


def test_vllm_refuses_qwen3_5_whose_recurrent_layers_it_cannot_run_behind_audio():
    config = UltravoxConfig(audio_config={"model_type": "whisper"}, text_config={"model_type": "qwen3_5"})
    with pytest.raises(InputError, match="recurrent layers"):
        check_vllm(config)


@pytest.mark.parametrize(
    ("options", "flags", "message"),
    [
        ({"audio_model": "wav2vec2"}, {"format": "vllm"}, "only Whisper encoders"),
        ({"audio_latency_block_size": 5}, {"format": "vllm"}, "would ignore this model's audio_latency_block_size"),
        ({"text_model": "gemma4_text"}, {"format": "vllm"}, "per-layer embeddings"),
        ({"projector_ln_mid": False}, {"format": "gguf"}, "only projectors with projector_ln_mid"),
        ({"num_projector_layers": 1}, {"format": "gguf"}, "cannot run a transformer projector"),
        ({"text_model": "gemma2"}, {"format": "gguf"}, "not gemma2"),
        ({"text_model": "mistral"}, {"format": "gguf"}, "sliding window"),
        ({}, {"format": "gguf", "quantize": "int4"}, "whole groups of 32"),
        ({"text_model": "mixtral"}, {"quantize": "int4"}, "mixture of experts"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_model_that_a_format_cannot_hold_is_refused(options, flags, message, rows, tmp_path):
    makers = {"audio_model": tiny_models.encoder, "text_model": tiny_models.llm}
    options = {key: makers[key](value) if key in makers else value for key, value in options.items()}
    run = runs.train(tmp_path / "run", rows, do_train=False, **options)
    with pytest.raises(InputError, match=message):
        exported(tmp_path / "out", run, **flags)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_a_second_export_leaves_the_first_ones_work_alone(overfitted, tmp_path):
    with workspace(tmp_path, "out") as work:
        (work / "half").touch()
        with pytest.raises(InputError, match="Another command is using"):
            exported(tmp_path / "out", overfitted[0])
        assert (work / "half").exists()
    exported(tmp_path / "out", overfitted[0])
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_a_model_named_like_unfinished_work_is_kept(overfitted, tmp_path):
    for name in ("mine.partial", "mine.ultravox-work"):
        shutil.copytree(overfitted[0], tmp_path / name)
    with pytest.raises(InputError, match=r"mine\.ultravox-work already exists"):
        exported(tmp_path / "mine", tmp_path / "mine.ultravox-work")
    (tmp_path / "mine.ultravox-work").rename(tmp_path / "other")
    assert (exported(tmp_path / "mine", tmp_path / "mine.partial") / "model.safetensors").exists()
    for name in ("mine.partial", "other"):
        assert sorted(os.listdir(tmp_path / name)) == sorted(os.listdir(overfitted[0]))


def test_only_the_hf_export_takes_a_model_with_hints(rows, tmp_path, log):
    hints = {"enabled": True, "beams": 2, "rescorer": tiny_models.llm()}
    keys = {"audio_model": "openai/whisper-tiny", "hint_config": hints, "do_train": False}
    run = runs.train(tmp_path / "run", rows, **keys, **runs.LORA)
    for refused in ("vllm", "gguf"):
        with pytest.raises(InputError, match="cannot make the hints"):
            exported(tmp_path / refused, run, format=refused)
    card = (exported(tmp_path / "hf", run, check_sets=CORPUS / "example.opus") / "README.md").read_text()
    assert (
        "the transcript that `openai/whisper-tiny` writes" in card
        and "1 of 1 replies are the source model's" in log.text
    )
    stored = json.loads((tmp_path / "hf/config.json").read_text())["hint_config"]
    assert (stored["model"], stored["rescorer"]) == ("openai/whisper-tiny", "./hint_rescorer")
