import itertools
import json
import shutil

import bitsandbytes
import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torchao.quantization.qat import IntxFakeQuantizeConfig, IntxFakeQuantizer

from tests import runs, tiny_models
from tests.exports import answer_without_this_package, exported, logits
from tests.recordings import read_rows
from tests.reference import loss_and_gradients
from tests.training.objectives.exactness import SGD
from ultravox import UltravoxModel, plan
from ultravox.model.weights.lora_adapters import add_lora
from ultravox.model.weights.quantized_layers import IntLinear
from ultravox.model.weights.rounded_layers import RoundedLinear, round_to_integers, rounded

CASES = list(itertools.product(("ce", "kl"), ("none", "nf4", "qat")))
ADAPTERS = {"text_model_lora_config": {"r": 2, "target_modules": ["q_proj", "v_proj", "down_proj"]}}
DENSE = [family for family in tiny_models.FAMILIES_TO_RUN if family not in ("mixtral", "qwen3_moe", "glm4_moe")]


def options(loss, mode, rows):
    keys = {"loss_config": {"loss_function": loss}, "quantization_config": {"mode": mode}, "lr": 1e-3}
    return keys | ADAPTERS | {"text_model": tiny_models.llm("qwen2"), "val_sets": rows, "val_steps": 2, "save_steps": 2}


def interrupted_copy(folder, target):
    shutil.copytree(folder / "checkpoint-2", target / "checkpoint-2")
    return target


@pytest.fixture(scope="module")
def sharded(varied_rows, tmp_path_factory):
    """Each case, and then each again from its checkpoint, on one pair of ranks."""
    folder, words = tmp_path_factory.mktemp("sharded"), []
    for loss, mode in CASES:
        keys, run = options(loss, mode, varied_rows) | {"use_fsdp": True, "batch_size": 4}, folder / f"{loss}-{mode}"
        words.append(runs.flags(run, varied_rows, **keys))
        continued = {"model_load_dir": run / "checkpoint-2", "resume_from_load_dir": True}
        words.append(runs.flags(f"{run}-resumed", varied_rows, **keys, **continued))
    extras = {
        "teacher": teacher_options(),
        "hears": hearing_options(folder, varied_rows),
        "packed": packed_options(folder),
    }
    words += [
        runs.flags(folder / name, varied_rows, **keys, use_fsdp=True, batch_size=4) for name, keys in extras.items()
    ]
    runs.train_on_ranks(words)
    return folder, extras


@pytest.mark.parametrize("backend", ["one", "fsdp"])
@pytest.mark.parametrize(("loss", "mode"), CASES)
def test_each_loss_and_mode_trains_validates_saves_resumes_and_reloads(
    loss, mode, backend, varied_rows, sharded, tmp_path
):
    keys = options(loss, mode, varied_rows)
    run = alone = runs.train(tmp_path / "run", varied_rows, **keys)
    if backend == "fsdp":
        run, resumed = sharded[0] / f"{loss}-{mode}", sharded[0] / f"{loss}-{mode}-resumed"
        for key in ("loss", "val_loss", "grad_norm"):
            assert runs.figures(run, key) == pytest.approx(runs.figures(alone, key), rel=1e-3)
    else:
        resumed = runs.train(interrupted_copy(run, tmp_path / "resumed"), varied_rows, **keys, resume=True)
    runs.assert_same_bits(run, resumed)
    validated, saved = runs.figures(run, "val_loss"), runs.weights(run)
    assert len(validated) == 3 and validated[-1] < validated[0]
    assert all("lora_" in name or "projector" in name for name in saved)
    assert all(tensor.any() for tensor in saved.values())
    reloaded = runs.train(
        tmp_path / "reloaded",
        varied_rows,
        model_load_dir=run,
        do_train=False,
        val_sets=varied_rows,
        loss_config=keys["loss_config"],
    )
    assert runs.figures(reloaded, "val_loss") == pytest.approx(validated[-1:], rel=1e-5)
    if (loss, mode) != ("kl", "nf4"):  # whose teacher is in NF4 too, unlike the reference's
        assert loss_and_gradients(run, varied_rows, loss == "kl")[0] == pytest.approx(validated[-1], rel=1e-5)


def teacher_options():
    return {"loss_config": {"loss_function": "kl", "teacher_model": tiny_models.wide_teacher()}, **SGD}


def hearing_options(folder, rows):
    start = runs.train(folder / "start", rows)
    return {
        "model_load_dir": start,
        "loss_config": {"loss_function": "kl", "teacher_hears_audio": True},
        **ADAPTERS,
    } | {
        "quantization_config": {"mode": "qat"},
        "lr": 1e-3,
    }


def packed_options(folder):
    return {"model_load_dir": exported(folder / "int4", folder / "start", quantize="int4", check_samples=0), **ADAPTERS}


@pytest.mark.parametrize("name", ["teacher", "hears", "packed"])
def test_other_teachers_and_packed_models_train_alike_on_one_process_and_two(name, sharded, varied_rows, tmp_path):
    folder, extras = sharded
    alone = runs.train(tmp_path / "run", varied_rows, **extras[name], cache_max_gb=1, cache_dir=tmp_path / "cache")
    assert runs.figures(folder / name) == pytest.approx(runs.figures(alone), rel=1e-3)
    torch.testing.assert_close(logits(folder / name), logits(alone), atol=0.02, rtol=0)
    assert not any("teacher" in key for key in runs.weights(folder / name))
    assert "teacher" not in (folder / name / "config.json").read_text().replace(str(folder), "")


def test_rounding_a_packed_model_again_with_its_adapters_counts_as_new_rounding(sharded, tmp_path, log):
    exported(tmp_path / "again", sharded[0] / "packed", quantize="int4", check_samples=0)
    assert "not trained for this rounding" in log.text


def test_another_teacher_gives_the_plain_references_loss(sharded, varied_rows):
    run = sharded[0] / "teacher"
    loss, _ = loss_and_gradients(run / "checkpoint-1", varied_rows, True, teacher_model=tiny_models.wide_teacher())
    assert runs.figures(run)[1] == pytest.approx(loss, rel=1e-5)


def test_a_teacher_that_hears_differs_from_the_student_only_by_the_rounding(sharded, varied_rows, tmp_path, log):
    keys = sharded[1]["hears"] | {"max_steps": 1}
    first = {
        name: runs.figures(runs.train(tmp_path / name, varied_rows, **keys | {"quantization_config": mode}))[0]
        for name, mode in {"none": {}, "8": {"mode": "qat", "bits": 8}, "4": {"mode": "qat"}}.items()
    }
    assert abs(first["none"]) < 1e-6 < first["8"] < first["4"] / 20
    assert log.text.count("nothing to learn") == 1


def test_a_teacher_with_another_vocabulary_is_refused(rows, tmp_path):
    teacher = tiny_models.save_llm(tmp_path / "teacher")
    tokenizer = transformers.AutoTokenizer.from_pretrained(teacher)
    tokenizer.add_tokens(["novel"])
    tokenizer.save_pretrained(teacher)
    with pytest.raises(ValueError, match=r"another vocabulary.*'novel'"):
        runs.train(tmp_path / "run", rows, loss_config={"loss_function": "kl", "teacher_model": teacher})


def test_nf4_computes_as_the_stock_layers_do(rows, tmp_path):
    llm = tiny_models.save_llm(tmp_path / "llm", "qwen2", hidden_size=64, head_dim=16, intermediate_size=128)
    run = runs.train(tmp_path / "run", rows, text_model=llm, quantization_config={"mode": "nf4"}, do_train=False)
    four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    stock = transformers.AutoModelForCausalLM.from_pretrained(llm, quantization_config=four_bits, device_map="cpu")
    assert isinstance(stock.model.layers[0].mlp.up_proj, bitsandbytes.nn.Linear4bit)
    inputs, results = torch.randn(1, 9, 64, requires_grad=True), []
    for model in (stock.train(), UltravoxModel.from_pretrained(run).language_model):
        outputs = model(inputs_embeds=inputs).logits
        results.append((outputs, torch.autograd.grad(outputs.square().sum(), inputs)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("mode", ["nf4", "qat"])
def test_in_16_bits_nothing_is_upcast_and_validating_first_leaves_the_gradient(mode, rows, tmp_path):
    keys = {"quantization_config": {"mode": mode}, "data_type": "bfloat16", "max_steps": 2, "batch_size": 2, **ADAPTERS}
    plain = runs.train(tmp_path / "plain", rows, **keys)
    validated = runs.train(tmp_path / "validated", rows, **keys, val_sets=rows, gradient_checkpointing=True)
    assert runs.figures(validated, "grad_norm") == pytest.approx(runs.figures(plain, "grad_norm"), rel=1e-3)
    llm = UltravoxModel.from_pretrained(plain).language_model
    frozen = {weight.dtype for name, weight in llm.named_parameters() if "lora_" not in name}
    assert frozen == {torch.bfloat16} | ({torch.uint8} if mode == "nf4" else set())


@pytest.mark.parametrize("bits", [4, 8])
def test_qat_rounds_the_merged_weight_as_torchaos_fake_quantizer_does_with_a_straight_gradient(bits):
    torch.manual_seed(0)
    holder = torch.nn.ModuleDict({"q_proj": torch.nn.Linear(64, 24)})
    add_lora(holder, {"r": 2, "target_modules": ["q_proj"]}, "text")
    layer, inputs = RoundedLinear(holder["q_proj"], bits, 32).requires_grad_(), torch.randn(5, 64, requires_grad=True)
    for factor in layer.factors:
        factor.data = (torch.randn_like(factor) / 8).bfloat16().float()
    weight, down, up = layer.factors
    merged = weight + layer.scaling * up @ down
    stock = IntxFakeQuantizer(IntxFakeQuantizeConfig(getattr(torch, f"int{bits}"), group_size=32, is_symmetric=True))
    ours = layer.rounded_weight(layer.factors, torch.float32)
    step = merged.abs().max() / (2 ** (bits - 1) - 0.5)
    # Ours rounds each scale to bfloat16, which moves a few weights to the next integer.
    assert (ours - stock(merged)).abs().median() < 0.3 * step * 2 ** (bits - 8) and (ours - merged).abs().max() <= step
    plain = F.linear(inputs, ours + (merged - merged.detach()), layer.base_layer.bias)
    results = [torch.autograd.grad(out.square().sum(), [inputs, *layer.factors]) for out in (layer(inputs), plain)]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.sampled_from([4, 8]), st.integers(1, 20), st.integers(1, 70), st.sampled_from([0.0, 1e-3, 50.0]))
def test_packing_loses_nothing_of_the_rounded_weight(bits, half_group, columns, size):
    weight = size * torch.randn(3, columns, generator=torch.Generator().manual_seed(columns))
    layer, (integers, scales) = (
        IntLinear(torch.nn.Linear(columns, 3), bits, 2 * half_group),
        round_to_integers(weight, bits, 2 * half_group),
    )
    packed = layer.pack(integers)
    assert (packed.shape, scales.shape) == (layer.weight.shape, layer.scales.shape)
    assert torch.equal(
        layer.unpack(packed, scales, torch.float32), rounded(weight, bits, 2 * half_group, torch.float32)
    )


@pytest.mark.parametrize("family", DENSE)
def test_exports_give_the_logits_of_training_and_keep_biases_and_embeddings(family, rows, tmp_path):
    target = {"gpt_neox": "dense", "phi3": "qkv_proj"}.get(family, "v_proj")
    targets = {"text_model_lora_config": {"r": 2, "target_modules": [target]}}
    for mode, flags in (("qat", {"quantize": "int4"}), ("nf4", {})):
        keys = {"text_model": tiny_models.llm(family), "quantization_config": {"mode": mode}, "max_steps": 2}
        run = runs.train(tmp_path / mode, rows, **keys, **targets)
        folder = exported(tmp_path / f"{mode}-out", run, **flags)
        torch.testing.assert_close(logits(folder), logits(run), atol=1e-4, rtol=0)
        original = transformers.AutoModelForCausalLM.from_pretrained(keys["text_model"]).state_dict()
        for name, tensor in UltravoxModel.from_pretrained(folder).language_model.state_dict().items():
            if name.endswith("bias") or "embed" in name or "lm_head" in name:
                assert torch.equal(tensor, original[name]), name


def test_qat_of_whole_layers_exports_as_trained_packed_or_not(rows, tmp_path):
    keys = {"quantization_config": {"mode": "qat", "bits": 8, "group_size": 16}, **runs.KL}
    run = runs.train(tmp_path / "run", rows, **keys, text_model_lora_config={"unfreeze_layers": ["layers.1"]})
    packed = exported(tmp_path / "packed", run, quantize="int8")
    for folder in (packed, exported(tmp_path / "floats", run), exported(tmp_path / "again", packed)):
        torch.testing.assert_close(logits(folder), logits(run), atol=1e-4, rtol=0)
    runs.assert_same_bits(packed, tmp_path / "again")


def test_a_plainly_rounded_export_is_small_and_answers_without_this_package(overfitted, rows, tmp_path, log):
    folder, manifest = overfitted
    clip, packed = manifest.replace("rows.jsonl", "3.wav"), exported(tmp_path / "int8", folder, quantize="int8")
    assert answer_without_this_package(packed, clip, tmp_path) == read_rows(manifest)[3]["text"]
    assert "not trained for this rounding" in log.text
    run = runs.train(tmp_path / "run", rows, text_model=tiny_models.save_llm(tmp_path / "llm", intermediate_size=64))
    stored = runs.weights(exported(tmp_path / "int4", run, quantize="int4", check_samples=0))
    linear = sum(t.numel() for name, t in runs.weights(tmp_path / "llm").items() if "_proj" in name)
    assert (
        sum(t.nbytes for name, t in stored.items() if "language_model" in name and "_proj" in name) == 0.5625 * linear
    )
    assert json.loads((tmp_path / "int4/config.json").read_text())["text_model_id"] is None


def test_plan_knows_nf4_and_advises_it(capsys):
    shapes = runs.ROOT / "configs/shapes"
    words = ["--text_model", str(shapes / "llama-3.3-70b"), "--audio_model", str(shapes / "whisper-large-v3-turbo")]
    words += ["--device_memory_gb", "80"]
    plan.main(words)
    assert "--quantization_config.mode nf4" in capsys.readouterr().out.splitlines()[-1]
    plan.main([*words, "--quantization_config.mode", "nf4"])
    weights = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("  weights"))
    assert float(weights.split()[1]) == pytest.approx(68.45 * 17 / 32 + 2 * (2.1 + 0.64) + 0.7, rel=0.02)
