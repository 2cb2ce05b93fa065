"""Published audio LLMs train as their stock classes compute."""

import json
from pathlib import Path

import pytest
import torch

from tests import audio_llms, runs
from tests.audio_llms import FAMILIES, assert_matches_the_stock_forward, published, rows_for, tuning
from tests.published_models import rewritten
from tests.recordings import read_rows, spoken_rows, write_rows
from tests.training.objectives.exactness import LR, SGD
from ultravox import api, plan
from ultravox.model.audio.waveforms import to_waveform
from ultravox.model.network import audio_llms as families
from ultravox.model.network.config import AUDIO_LLM_TYPES

KINDS = [name for name in FAMILIES if "-" not in name]


def test_every_family_is_tested():
    assert set(KINDS) == set(AUDIO_LLM_TYPES) == families.AUDIO_LLMS.keys()


@pytest.mark.parametrize("name", FAMILIES)
def test_loss_and_gradients_are_the_stock_forwards(name, tmp_path):
    rows = rows_for(name, tmp_path)
    run = runs.train(tmp_path / "run", rows, **SGD, **tuning(name))
    assert_matches_the_stock_forward(run, rows, runs.figures(run), LR)
    trained = ("multi_modal_projector.", ".lora_", "audio_tower.base_model.model.layers.1.")
    assert [key for key in runs.weights(run) if not any(part in key for part in trained)] == []


@pytest.mark.parametrize("name", KINDS)
def test_cached_frames_give_the_same_and_a_run_resumes_bit_for_bit(name, tmp_path):
    rows, cache = rows_for(name, tmp_path), {"cache_dir": tmp_path / "cache", "cache_max_gb": 1}
    run = runs.train(tmp_path / "run", rows, **SGD, **tuning(name, encoder=False), **cache)
    assert any(tmp_path.glob("cache/frozen/*/*"))
    assert_matches_the_stock_forward(run, rows, runs.figures(run), LR)
    keys = tuning(name) | {"max_steps": 3, "save_steps": 1, "batch_size": 3, "projector_lr": 0.003}
    whole = runs.train(tmp_path / "whole", rows, **keys)
    runs.assert_same_bits(whole, runs.train(runs.cut_back(whole, tmp_path / "cut", 1), rows, **keys, resume=True))


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    folder, keys = (
        tmp_path_factory.mktemp("sharded"),
        SGD
        | {"use_fsdp": True, "batch_size": 4, "lr": 1, "projector_lr": LR, "audio_model_lr": LR, "text_model_lr": LR},
    )
    rows = {name: rows_for(name, folder / name) for name in FAMILIES}
    runs.train_on_ranks([runs.flags(folder / name / "run", rows[name], **keys, **tuning(name)) for name in FAMILIES])
    return folder, rows


@pytest.mark.parametrize("name", FAMILIES)
def test_they_are_under_fsdp_too(name, sharded):
    run = sharded[0] / name / "run"
    assert_matches_the_stock_forward(run, sharded[1][name], runs.figures(run), LR)


def test_a_teacher_reads_the_transcript_without_the_clips_markers(tmp_path):
    rows = write_rows(
        tmp_path / "rows.jsonl", [spoken_rows(tmp_path, 2)[1] | {"prompt": "<|audio|>", "response": "go"}]
    )
    loss = {"loss_function": "kl", "kl_temperature": 1, "eot_loss_weight": 0}
    run = runs.train(tmp_path / "run", rows, model_load_dir=published("gemma4"), loss_config=loss, max_steps=1)
    model, (row,) = audio_llms.stock_model(published("gemma4")), read_rows(rows)

    def odds(prompt, clips):
        words, inputs = audio_llms.stock_inputs(published("gemma4"), prompt, clips)
        reply = torch.tensor([words.encode("go")])
        inputs |= {"input_ids": torch.cat([inputs["input_ids"], reply], 1), "attention_mask": None}
        return model(**inputs).logits[0, -reply.numel() - 1 :].log_softmax(1)

    teacher, student = odds(row["text"], []), odds("<|audio|>", [to_waveform(tmp_path / "1.wav", None)])
    assert runs.figures(run) == pytest.approx([(teacher.exp() * (teacher - student)).sum(1).mean().item()], rel=1e-4)


@pytest.mark.parametrize("name", KINDS)
def test_nf4_distillation_and_checkpointing_train_in_bfloat16(name, tmp_path):
    keys = tuning(name, encoder=name not in ("granite_speech", "gemma4")) | runs.KL | {"gradient_checkpointing": True}
    keys |= {"quantization_config": {"mode": "nf4", "group_size": 32}, "data_type": "bfloat16", "batch_size": 2}
    run = runs.train(tmp_path / "run", rows_for(name, tmp_path), **keys, max_steps=2)
    assert all(0 < norm < 1e3 for norm in runs.figures(run, "grad_norm"))
    assert all(tensor.any() for key, tensor in runs.weights(run).items() if "language_model" in key)


@pytest.mark.parametrize("name", KINDS)
def test_plan_counts_the_tokens_that_a_row_has(name, tmp_path, capsys):
    rows = write_rows(tmp_path / "rows.jsonl", spoken_rows(tmp_path, 5)[4:])
    plan.main(runs.flags(tmp_path / "run", rows, **tuning(name)))
    planned = int(capsys.readouterr().out.partition("Rows: ")[2].split()[0])
    (row,) = read_rows(rows)
    words, inputs = audio_llms.stock_inputs(
        published(name), audio_llms.PROMPT, [to_waveform(tmp_path / row["audio"], None)]
    )
    lead = "language None<asr_text>" * (name == "qwen3_asr")
    assert planned == pytest.approx(inputs["input_ids"].numel() + len(words.encode(lead + row["text"])) + 1, abs=2)


@pytest.mark.parametrize(
    "keys",
    [
        {"hint_config": {"enabled": True}},
        {"alignment_config": {"steps": 2}},
        {"hot_words_config": {"share": 0.5}},
        {"projector_hidden_size": 64},
        {"stack_factor": 3},
        {"max_dropped_frames": 2},
        {"pad_audio_to_30s": True},
        {"chat_template": "{{ messages }}"},
    ],
    ids=lambda keys: next(iter(keys)),
)
def test_what_cannot_apply_is_refused_by_name(keys, rows, tmp_path):
    with pytest.raises(api.InputError, match=next(iter(keys))):
        runs.train(tmp_path, rows, model_load_dir=published("qwen2_audio"), **keys)


def test_a_prompt_that_the_template_would_drop_is_refused(tmp_path):
    rows = write_rows(
        tmp_path / "rows.jsonl", [row | {"prompt": "Translate: <|audio|>"} for row in spoken_rows(tmp_path, 2)]
    )
    with pytest.raises(api.InputError, match="qwen3_asr model only transcribes"):
        runs.train(tmp_path / "run", rows, model_load_dir=published("qwen3_asr"))


@pytest.mark.parametrize("name", ["qwen2_audio", "glmasr"])
def test_the_self_check_stops_a_model_that_we_would_hear_wrongly(name, rows, tmp_path, monkeypatch):
    family = families.AUDIO_LLMS[name]
    own = family._chunks
    # As if its padding were zeros, and not the spectrum of silence.
    blank_end = lambda *given: [one.index_fill(1, torch.tensor(one.shape[1] - 1), 0) for one in own(*given)]  # noqa: E731
    monkeypatch.setattr(family, "_chunks", blank_end)
    with pytest.raises(api.InputError, match=r"Self-check: .* audio tokens that differ"):
        runs.train(tmp_path, rows, model_load_dir=published(name))


def test_the_self_check_stops_a_release_whose_logits_differ_from_its_llms(rows, tmp_path):
    source = Path(published("qwen2_audio"))
    text = json.loads((source / "config.json").read_text())["text_config"]
    text = audio_llms._text("granite", range(text["vocab_size"]), logits_scaling=2.0)  # which Qwen2-Audio ignores
    with pytest.raises(api.InputError, match=r"Self-check: .* logits that differ"):
        runs.train(tmp_path / "run", rows, model_load_dir=rewritten(source, tmp_path / "odd", text_config=text))
