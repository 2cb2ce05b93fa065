import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file

from tests import runs, tiny_models
from tests.exports import answer_without_this_package, logits
from tests.recordings import read_rows
from ultravox import UltravoxConfig, UltravoxModel, UltravoxProcessor
from ultravox.model.input_errors import InputError


@pytest.mark.parametrize("inline", [False, True])
def test_every_tensor_survives_saving_and_loading_by_import_and_by_remote_code(inline, tmp_path):
    lora = {"r": 2, "target_modules": ["q_proj"]}
    sources = {"audio": tiny_models.encoder(), "text": tiny_models.llm("mixtral")}
    backbones = {f"{side}_model_id": source for side, source in sources.items()}
    if inline:
        backbones = {f"{side}_config": transformers.AutoConfig.from_pretrained(at) for side, at in sources.items()}
    model = UltravoxModel(
        UltravoxConfig(**backbones, hidden_size=16, text_model_lora_config=lora, audio_model_lora_config=lora)
    )
    model.language_model.model.norm.requires_grad_()
    for index, weight in enumerate(weight for weight in model.parameters() if weight.requires_grad):
        weight.data.fill_(index + 0.5)
    model.save_pretrained(tmp_path)
    assert any("embed_tokens" in name for name in runs.weights(tmp_path)) == inline
    for loaded in (
        UltravoxModel.from_pretrained(tmp_path),
        transformers.AutoModel.from_pretrained(tmp_path, trust_remote_code=True),
    ):
        torch.testing.assert_close(loaded.tensors_by_plain_name(), model.tensors_by_plain_name(), rtol=0, atol=0)
        assert loaded.state_dict().keys() == model.state_dict().keys()
        assert loaded.load_state_dict(model.state_dict()) == ([], [])


def test_a_folder_with_a_dot_in_its_name_answers_without_this_package(overfitted, tmp_path):
    folder, manifest = overfitted
    answer = answer_without_this_package(folder, manifest.replace("rows.jsonl", "1.wav"), tmp_path)
    assert answer == read_rows(manifest)[1]["text"]


def test_adapters_and_layers_from_an_earlier_run_are_kept_while_frozen(rows, tmp_path):
    first = runs.train(tmp_path / "first", rows, text_model_lora_config={"r": 2, "unfreeze_layers": ["layers.1.mlp"]})
    second = runs.train(tmp_path / "second", rows, model_load_dir=first)
    before, after = runs.weights(first), runs.weights(second)
    assert before.keys() == after.keys()
    assert {name for name in after if torch.equal(before[name], after[name])} == {
        n for n in after if "projector" not in n
    }
    assert any("lora_B" in name for name in after) and any("layers.1.mlp" in name for name in after)


def test_new_adapters_leave_a_loaded_model_as_it_was(overfitted, rows, tmp_path):
    runs.train(tmp_path, rows, model_load_dir=overfitted[0], do_train=False, **runs.LORA)
    assert any("lora_A" in name for name in runs.weights(tmp_path))
    assert torch.equal(logits(tmp_path), logits(overfitted[0]))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_mixed_precision_saves_the_asked_dtype_and_fp32_weights(dtype, rows, tmp_path):
    options = {
        "text_model_lora_config": {"r": 2, "unfreeze_layers": ["embed_tokens", "layers.0"]},
        "lr": 1e-3,
        **runs.KL,
    }
    folder = runs.train(tmp_path / "narrow", rows, data_type=dtype, **options)
    assert json.loads((folder / "config.json").read_text())["dtype"] == dtype
    assert {tensor.dtype for tensor in runs.weights(folder).values()} == {torch.float32}
    assert {
        weight.dtype for weight in UltravoxModel.from_pretrained(folder).language_model.model.norm.parameters()
    } == {getattr(torch, dtype)}
    assert logits(folder).isfinite().all()
    exact = runs.train(tmp_path / "exact", rows, **options)
    for key in ("loss", "grad_norm"):
        assert runs.figures(folder, key) == pytest.approx(runs.figures(exact, key), rel=0.06)


def test_generation_is_greedy_whatever_the_llm_prefers(overfitted):
    model, processor = UltravoxModel.from_pretrained(overfitted[0]), UltravoxProcessor.from_pretrained(overfitted[0])
    ids = processor("yes yes yes yes")["input_ids"]
    generated = model.generate(input_ids=ids, max_new_tokens=8, eos_token_id=0)[0]
    assert (
        model(generated[None]).logits[0, ids.shape[1] - 1 : -1].argmax(-1).tolist()
        == generated[ids.shape[1] :].tolist()
    )


def test_a_changed_backbone_is_refused(rows, tmp_path):
    folder = runs.train(tmp_path / "run", rows, text_model=tiny_models.save_llm(tmp_path / "llm"), max_steps=1)
    tiny_models.save_llm(tmp_path / "llm", seed=1)
    with pytest.raises(InputError, match="changed after this model was trained"):
        UltravoxModel.from_pretrained(folder)


@pytest.mark.parametrize("fault", ["lacks", "no place", "has shape", "damaged", "Upgrade"])
def test_a_checkpoint_that_does_not_fit_its_config_is_refused(fault, overfitted, tmp_path):
    folder = shutil.copytree(overfitted[0], tmp_path / "copy")
    weights, name = runs.weights(overfitted[0]), "multi_modal_projector.ln_mid.weight"
    changes = {"lacks": {name: None}, "no place": {"extra": torch.ones(1)}, "has shape": {name: torch.ones(1)}}
    save_file(
        {k: v for k, v in (weights | changes.get(fault, {})).items() if v is not None}, folder / "model.safetensors"
    )
    if fault == "damaged":
        (folder / "model.safetensors").write_bytes(b"half")
    if fault == "Upgrade":
        (folder / "config.json").write_text(
            json.dumps(json.loads((folder / "config.json").read_text()) | {"format_version": 99})
        )
    with pytest.raises(InputError, match=fault):
        UltravoxModel.from_pretrained(folder)
