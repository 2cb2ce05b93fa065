import json

import pytest

from tests import runs, tiny_models
from ultravox import UltravoxModel
from ultravox.model.input_errors import InputError
from ultravox.model.weights.lora_adapters import DEFAULT_TARGETS

LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}


def adapted(run):
    """The layers whose adapters training moved."""
    return {name.split(".")[-4] for name, tensor in runs.weights(run).items() if ".lora_B." in name and tensor.any()}


@pytest.mark.parametrize(
    ("family", "options", "layers"),
    [
        ("phi3", {}, {"qkv_proj"}),
        ("gpt_neox", {}, {"query_key_value"}),
        ("gpt2", {}, {"c_attn"}),
        ("deepseek_v3", LATENT | {"q_lora_rank": 8}, {"q_b_proj", "kv_b_proj"}),
        ("deepseek_v3", LATENT | {"q_lora_rank": None}, {"q_proj", "kv_b_proj"}),
    ],
)
def test_default_targets_fit_the_family_and_are_saved_by_name(family, options, layers, rows, tmp_path):
    llm = tiny_models.save_llm(tmp_path / "llm", family, **options)
    run = runs.train(tmp_path / "run", rows, text_model=llm, max_steps=1, text_model_lora_config={"r": 2})
    assert (
        adapted(run)
        == layers
        == set(UltravoxModel.from_pretrained(run).config.text_model_lora_config["target_modules"])
    )


def test_the_usual_families_keep_their_targets_and_wavlm_gets_some_that_work(rows, tmp_path):
    run = runs.train(tmp_path, rows, audio_model=tiny_models.encoder("wavlm"), max_steps=1, **runs.LORA)
    assert adapted(run) == {"q_proj", "k_proj", "intermediate_dense", "output_dense"}
    assert json.loads((run / "config.json").read_text())["text_model_lora_config"]["target_modules"] == [
        *DEFAULT_TARGETS
    ]
    idle = {"r": 2, "target_modules": ["q_proj"]}
    with pytest.raises(InputError, match="would have no effect"):
        runs.train(tmp_path / "idle", rows, audio_model=tiny_models.encoder("wavlm"), audio_model_lora_config=idle)


@pytest.mark.parametrize(
    ("family", "target", "told"),
    [("llama", "lm_head", True), ("llama", "embed_tokens", True), ("mistral", "lm_head", False)],
)
def test_an_adapter_that_cannot_be_merged_is_announced_before_training(family, target, told, rows, tmp_path, log):
    lora = {"r": 2, "target_modules": [target]}
    runs.train(tmp_path, rows, text_model=tiny_models.llm(family), max_steps=1, text_model_lora_config=lora)
    assert (f"{target} cannot be merged" in log.text.partition("weights for 1 steps")[0]) == told
