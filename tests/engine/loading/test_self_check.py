import json
import random

import numpy as np
import pytest
import torch
from transformers.models.gpt_neox.modeling_gpt_neox import GPTNeoXModel

from tests import published_models, runs, tiny_models
from tests.engine.loaded_models import IDS, loaded
from tests.published_models import own_llm
from ultravox.cli.launcher import launch
from ultravox.engine.forward.llm_families import FAMILIES, Family
from ultravox.engine.loading import self_check
from ultravox.model.input_errors import InputError
from ultravox.model.network import llm_inputs

LEFT = "The plain forward is used"
FORGETS_WINDOWS = Family(FAMILIES["llama"].windows)
BROKEN_RANK = """
import sys
from tests.rank_runs import main, run_command
from ultravox.engine.forward.llm_families import FAMILIES
FAMILIES["granite"] = FAMILIES["llama"]
sys.exit(run_command(main))
"""


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("family", "options", "entry"),
    [
        ("mistral", {"sliding_window": 4096}, FORGETS_WINDOWS),
        ("qwen2", {"sliding_window": 4096}, FAMILIES["mistral"]),
        ("granite", {}, FAMILIES["llama"]),
        ("gemma3_text", {}, Family(FAMILIES["gemma3_text"].windows)),
        ("gpt_oss", {"num_local_experts": 4}, FAMILIES["qwen2"]),
    ],
    ids=["a long window", "a window in the wrong layers", "a logit scale", "a soft cap", "a crash"],
)
def test_a_wrongly_described_family_leaves_the_packed_forward(
    family, options, entry, dtype, tmp_path, monkeypatch, log
):
    monkeypatch.setitem(FAMILIES, family, entry)
    folder = tiny_models.save_llm(tmp_path, family, **options)
    runner = loaded(folder, dtype=dtype)
    assert not runner.packs_tokens
    assert f"packed forward of the '{family}' LLM" in log.text and LEFT in log.text
    if dtype == torch.float32:
        torch.testing.assert_close(runner.model(IDS).logits, own_llm(folder)(IDS).logits, atol=1e-4, rtol=1e-4)


def test_a_wrong_teacher_takes_the_student_off_the_packed_forward_too(monkeypatch, log):
    monkeypatch.setitem(FAMILIES, "granite", FAMILIES["llama"])
    assert not loaded(tiny_models.llm(), own_llm(tiny_models.llm("granite"))).packs_tokens
    assert "the 'granite' teacher" in log.text


@pytest.mark.parametrize(("family", "fault"), [("gemma3n_text", "differ from the LLM's own"), ("gemma4_text", "fails")])
def test_an_llm_that_needs_more_than_embeddings_stops_the_run(family, fault, monkeypatch):
    monkeypatch.setattr(llm_inputs, "_per_layer_table", lambda _llm: None)
    with pytest.raises(InputError, match=f"Self-check: .*'{family}' LLM .*{fault}"):
        loaded(tiny_models.llm(family))


def test_an_unknown_family_that_scales_only_what_it_looks_up_stops_the_run(monkeypatch, rows, tmp_path):
    stock = GPTNeoXModel.forward

    def forward(self, input_ids=None, inputs_embeds=None, **options):
        return stock(
            self, inputs_embeds=inputs_embeds if input_ids is None else 3 * self.embed_in(input_ids), **options
        )

    monkeypatch.setattr(GPTNeoXModel, "forward", forward)
    with pytest.raises(InputError, match=r"Self-check: .*'gpt_neox' LLM .* stops here"):
        runs.train(tmp_path, rows, text_model=tiny_models.llm("gpt_neox"))


def test_a_run_that_left_the_packed_forward_trains_validates_and_scores_alike(rows, tmp_path, monkeypatch, log):
    keys = {"text_model": tiny_models.llm("granite"), "val_sets": rows, "val_steps": 2, "max_steps": 2, **runs.KL}
    keys |= {"eval_sets": rows, "eval_max_tokens": 3}
    packed = runs.train(tmp_path / "packed", rows, **keys)
    assert LEFT not in log.text
    monkeypatch.setitem(FAMILIES, "granite", FAMILIES["llama"])
    plain = runs.train(tmp_path / "plain", rows, **keys)
    assert LEFT in log.text
    assert runs.figures(plain) == pytest.approx(runs.figures(packed), rel=1e-4)
    assert (plain / "predictions.jsonl").read_text() == (packed / "predictions.jsonl").read_text()


@pytest.mark.skipif(not tiny_models.LONG, reason="ULTRAVOX_TEST_LONG is not set")
def test_ranks_leave_the_packed_forward_together(rows, tmp_path):
    keys = {"text_model": tiny_models.llm("granite"), "max_steps": 2, **runs.KL, **runs.LORA}
    (tmp_path / "rank.py").write_text(BROKEN_RANK)
    words = [runs.flags(tmp_path / one, rows, backend=one, batch_size=4, **keys) for one in ("fsdp", "ddp")]
    launch([str(tmp_path / "rank.py"), json.dumps(words)], 2)
    wanted = runs.figures(runs.train(tmp_path / "one", rows, **keys))
    assert runs.figures(tmp_path / "fsdp") == pytest.approx(wanted, rel=1e-4)
    assert runs.figures(tmp_path / "ddp") == pytest.approx(wanted, rel=1e-4)


@pytest.mark.skipif(not tiny_models.LONG, reason="ULTRAVOX_TEST_LONG is not set")
def test_sharded_runs_raise_no_alarm_in_16_bits_or_quantized(rows, tmp_path, capfd):
    fp8, gemma4 = published_models.fp8()[0], published_models.multimodal("gemma4")
    cases = [
        {"text_model": fp8, "quantization_config": {"mode": "nf4"}},
        {"text_model": gemma4, "quantization_config": {"mode": "qat"}},
        {"text_model": gemma4, "data_type": "bfloat16"},
        {"text_model": published_models.multimodal("gemma3n"), "quantization_config": {"mode": "nf4"}},
    ]
    cases = [keys | runs.LORA | {"max_steps": 1, "gradient_checkpointing": True} for keys in cases]
    runs.train_on_ranks(
        [runs.flags(tmp_path / str(n), rows, use_fsdp=True, batch_size=4, **keys) for n, keys in enumerate(cases)]
    )
    said = capfd.readouterr().err
    assert "FSDP" in said and "Self-check" not in said
    for n, keys in enumerate(cases):
        wanted = runs.figures(runs.train(tmp_path / f"{n}-whole", rows, **keys))
        assert runs.figures(tmp_path / str(n)) == pytest.approx(wanted, rel=0.02 if "data_type" in keys else 1e-4)


@pytest.mark.parametrize("family", tiny_models.FAMILIES_TO_RUN)
def test_rounding_raises_no_alarm(family, log):
    for dtype in (torch.bfloat16, torch.float16):
        loaded(tiny_models.llm(family), dtype=dtype)
    assert "Self-check" not in log.text


def test_rounding_that_exceeds_the_tolerance_is_measured_and_excused(monkeypatch, log):
    monkeypatch.setitem(self_check.TOLERANCE, torch.bfloat16, 0.0)
    assert loaded(tiny_models.llm("qwen2"), dtype=torch.bfloat16).packs_tokens


def test_an_llm_whose_own_logits_overflow_stops_the_command(tmp_path):
    weights = published_models.weights_of(tiny_models.llm())
    weights["model.norm.weight"] *= 1e6
    with pytest.raises(InputError, match=r"not finite in torch\.float16"):
        loaded(published_models.rewritten(tiny_models.llm(), tmp_path / "llm", weights), dtype=torch.float16)


@pytest.mark.parametrize("mode", [None, "nf4", "qat"])
def test_the_check_changes_no_weight_setting_random_state_or_logit(mode, monkeypatch, log):
    monkeypatch.setattr("ultravox.engine.loading.loader.check_forwards", lambda _runner: None)
    quantization = mode and {"mode": mode, "bits": 4, "group_size": 64}
    runner = loaded(tiny_models.llm("qwen2"), text_model_quantization=quantization, text_model_lora_config={"r": 2})
    llm = runner.model.language_model

    def state():
        with runner.stock_attention(llm):
            tensors = [runner.model(IDS).logits, torch.get_rng_state(), *runner.model.tensors_by_plain_name().values()]
        random_states = random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]
        return [tensor.tolist() for tensor in tensors], random_states, llm.config.to_dict(), llm.training

    before = state()
    self_check.check_forwards(runner)
    assert state() == before
    assert runner.packs_tokens and "Self-check" not in log.text
