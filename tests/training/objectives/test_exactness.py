"""The fast path against the plain reference, through whole runs.

Each run takes two steps of plain SGD over one batch. The first moves LoRA away from zero, and the second step's
change in the weights is then the gradient.
"""

import itertools

import pytest

from tests import published_models, runs, tiny_models
from tests.recordings import manifest
from tests.training.objectives.exactness import SGD, assert_matches_reference, case_options
from ultravox.engine.forward.llm_families import FAMILIES
from ultravox.engine.forward.packing import pack
from ultravox.training.batching import batches
from ultravox.training.objectives import losses

CASES = list(itertools.product(tiny_models.FAMILIES_TO_RUN, ("ce", "kl"), ("frozen", "lora"), ("cache", "live")))
SHARDED_CASES = CASES
if not tiny_models.LONG:
    # Every combination for Llama, and for the others three in which each choice occurs.
    SOME = {("ce", "lora", "live"), ("kl", "frozen", "cache"), ("kl", "lora", "live")}
    CASES = [case for case in CASES if case[0] == "llama" or case[1:] in SOME]
    # Sharding sees a family's layers, and neither its loss nor the cache.
    SHARDED_CASES = [case for case in CASES if case[0] == "llama" or case[1:] == ("kl", "lora", "live")]
SPECIAL = {
    "checkpointing": runs.LORA | runs.KL | {"gradient_checkpointing": True},
    "token_limit": runs.LORA | runs.KL | {"max_batch_tokens": 40},
    "latency_block": {"audio_latency_block_size": 7, "audio_model_lora_config": {"r": 2}},
    "head_adapter": runs.KL | {"text_model_lora_config": {"r": 2, "target_modules": ["lm_head", "up_proj"]}},
    "full_llm": runs.KL | {"text_model_lora_config": {"unfreeze_layers": [".*"]}},
    "full_encoder": {"audio_model_lora_config": {"unfreeze_layers": [".*"]}},
    "lora_and_layer": runs.KL | {"text_model_lora_config": {"r": 2, "unfreeze_layers": ["layers.1"]}},
    "transformer_projector": {"num_projector_layers": 2, "stack_factor": 3},
    "old_projector": {"projector_ln_mid": False, "stack_factor": 3},
}
PUBLISHED = {
    "fp8": lambda: {"text_model": published_models.fp8()[0]},
    "fp8_experts": lambda: {"text_model": published_models.fp8("blocks", "qwen3_moe")[0]},
    "mxfp4": lambda: {"text_model": published_models.mxfp4()[0]},
    "mistral3": lambda: {"text_model": published_models.multimodal("mistral3")},
    "gemma4": lambda: {"text_model": published_models.multimodal("gemma4"), "gradient_checkpointing": True} | runs.LORA,
}


def encoder_options(name):
    targets = ["linear_q"] if name in ("wav2vec2-conformer", "wav2vec2-bert") else ["output_dense"]
    lora = {"r": 2, "target_modules": ["q_proj"] if name.startswith(("whisper", "parakeet", "moonshine")) else targets}
    return {"audio_model": tiny_models.encoder(name), "audio_model_lora_config": lora}


def test_every_packed_family_is_tested():
    assert FAMILIES.keys() < tiny_models.LLM_OPTIONS.keys()


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_one_process_matches_the_reference(case, varied_rows, tmp_path, monkeypatch):
    monkeypatch.setitem(losses.CHUNK_ELEMENTS, "cpu", 7 * len(tiny_models.tokenizer()))
    options = case_options(tmp_path, *case)
    assert_matches_reference(runs.train(tmp_path / "run", varied_rows, **SGD, **options), varied_rows, options)
    assert any(tmp_path.glob("cache/frozen/*/*")) == (case[3] == "cache")


@pytest.fixture
def openings(monkeypatch):
    """How many tokens each packed pass left out."""
    counts = []

    def recorded(*arguments):
        layout = pack(*arguments)
        counts.append(len(layout.opening))
        return layout

    monkeypatch.setattr(batches, "pack", recorded)
    return counts


@pytest.mark.parametrize("family", [family for family in tiny_models.FAMILIES_TO_RUN if family in FAMILIES])
def test_a_frozen_llm_that_reads_the_prompt_once_a_run_matches_the_reference(family, openings, tmp_path):
    rows, options = manifest(tmp_path, 8), case_options(tmp_path, family, "kl", "frozen", "live")
    assert_matches_reference(runs.train(tmp_path / "run", rows, **SGD, **options), rows, options)
    assert min(openings) > 8


@pytest.mark.parametrize(
    "keys", [runs.LORA, {"loss_mask_type": "all"}, {"text_model_lora_config": {"unfreeze_layers": ["norm"]}}]
)
def test_a_prompt_that_changes_or_is_learnt_is_read_in_every_pass(keys, rows, openings, tmp_path):
    runs.train(tmp_path, rows, **keys, max_steps=1)
    assert set(openings) == {0}


@pytest.mark.parametrize("name", SPECIAL)
def test_options_leave_loss_and_gradients_exact(name, varied_rows, tmp_path):
    assert_matches_reference(runs.train(tmp_path, varied_rows, **SGD, **SPECIAL[name]), varied_rows, SPECIAL[name])


@pytest.mark.parametrize("name", tiny_models.ENCODERS)
def test_every_encoder_matches_the_reference(name, varied_rows, tmp_path):
    assert_matches_reference(runs.train(tmp_path, varied_rows, **SGD, **encoder_options(name)), varied_rows, {})


@pytest.fixture(scope="module")
def sharded_runs(varied_rows, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fsdp")
    options = {"-".join(case): case_options(folder / "-".join(case), *case) for case in SHARDED_CASES} | SPECIAL
    options |= {name: encoder_options(name) for name in ("wav2vec2", "wav2vec2-bert", "parakeet", "moonshine")}
    options |= {name: keys() for name, keys in PUBLISHED.items()}
    sharded = SGD | {"use_fsdp": True, "batch_size": 4}
    runs.train_on_ranks(
        [runs.flags(folder / name / "run", varied_rows, **sharded, **keys) for name, keys in options.items()]
    )
    return folder, options


@pytest.mark.parametrize(
    "name", [*map("-".join, SHARDED_CASES), *SPECIAL, *PUBLISHED, "wav2vec2", "wav2vec2-bert", "parakeet", "moonshine"]
)
def test_fsdp_matches_the_reference(name, sharded_runs, varied_rows):
    folder, options = sharded_runs
    assert_matches_reference(folder / name / "run", varied_rows, options[name])
