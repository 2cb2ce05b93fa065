"""The GGUF files as other readers see them. tests/gguf runs them in llama.cpp itself."""

import copy

import gguf
import pytest
import torch
import transformers

from tests import runs, tiny_models
from tests.exports import exported
from tests.recordings import noise
from ultravox import UltravoxConfig, UltravoxModel, UltravoxProcessor
from ultravox.model.audio.waveforms import read_audio
from ultravox.publishing.gguf_widening import runnable_width, widened_tensors


@pytest.mark.parametrize(
    ("family", "quantize"), [("llama", None), ("qwen3", None), ("llama", "int4"), ("qwen2", "int8")]
)
def test_transformers_reads_the_same_llm_from_the_file(family, quantize, rows, tmp_path, log):
    head = {"head_dim": 128} if family == "qwen3" else {}  # the only width that transformers reads for it
    llm = tiny_models.save_llm(tmp_path / "llm", family, intermediate_size=64, use_sliding_window=False, **head)
    run, flags = (
        runs.train(tmp_path / "run", rows, text_model=llm, **runs.LORA),
        {"quantize": quantize or "", "check_samples": 0},
    )
    ours = UltravoxModel.from_pretrained(exported(tmp_path / "hf", run, **flags)).language_model
    folder = exported(tmp_path / "gguf", run, format="gguf", **flags)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, gguf_file="model.gguf", dtype=torch.float32)
    ids = torch.arange(40)[None]
    torch.testing.assert_close(theirs(ids).logits, ours(ids).logits, atol=0.05, rtol=0)
    assert gguf.GGUFReader(folder / "model.gguf").get_field("general.sampling.temp").contents() == 0
    assert f"llama-server -m {folder}/model.gguf --mmproj {folder}/mmproj.gguf --jinja" in log.text
    names = {tensor.name for tensor in gguf.GGUFReader(folder / "mmproj.gguf").tensors}
    assert {"a.conv1d.2.bias", "a.position_embd.weight", "a.blk.1.ffn_up.weight", "mm.a.mlp.2.weight"} < names


def test_widening_leaves_what_the_llm_hears_of_real_speech(shared):
    folder = shared / "compat/v0_5-trained"
    model = UltravoxModel.from_pretrained(folder, dtype=torch.float32)
    audio, width = copy.deepcopy(model.config.audio_config), runnable_width(model.config)
    assert (audio.d_model, width) == (384, 448)
    audio.d_model, audio.encoder_attention_heads = width, 7
    shapes = {"audio_config": audio, "text_config": model.config.text_config, "hidden_size": model.config.hidden_size}
    wide = UltravoxModel(UltravoxConfig(**shapes, projector_ln_mid=True), language_model=model.language_model)
    wide.audio_tower.conv1 = torch.nn.Conv1d(80, 384, 3, padding=1)
    wide.audio_tower.conv2 = torch.nn.Conv1d(384, width, 3, stride=2, padding=1)
    wide.load_state_dict(widened_tensors(model, width), strict=False)
    chunks = UltravoxProcessor.from_pretrained(folder).features(read_audio(min((shared / "compat/clips").iterdir())))
    with torch.no_grad():
        (wanted,), (heard,) = model.project(model.encode(chunks[:1])), wide.project(wide.encode(chunks[:1]))
    assert (heard - wanted).norm() < 0.01 * wanted.norm()


def test_a_padded_model_hears_30_seconds_in_training_and_after_loading(rows, tmp_path):
    cached = {"cache_dir": tmp_path / "cache", "cache_max_gb": 1, "train_dataset_args": {"max_samples": 2}}
    plain = runs.train(tmp_path / "plain", rows, **cached)
    padded = runs.train(tmp_path / "padded", rows, pad_audio_to_30s=True, **cached)
    assert runs.figures(plain)[0] != runs.figures(padded)[0]
    inputs = UltravoxProcessor.from_pretrained(padded)("<|audio|>", [noise(31 * 16000)])
    assert inputs["audio_lens"].tolist() == [3000, 3000]
