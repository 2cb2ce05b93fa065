import itertools
import shutil
import signal

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests import runs, tiny_models
from tests.recordings import read_rows, spoken_rows, write_rows
from ultravox import UltravoxModel, UltravoxProcessor
from ultravox.model.input_errors import InputError
from ultravox.runtime.stopping import Stopped
from ultravox.training.objectives import warm_start
from ultravox.training.objectives.alignment import Aligner, ClipTarget, CtcTargets
from ultravox.training.reporting.ledger import Ledger

WARM = {"alignment_config": {"steps": 6, "batch_size": 6, "weight": 0.3}, "stack_factor": 2, "frame_dropout": 0.2}


def test_the_loss_is_ctc_over_the_whole_vocabulary_with_the_penalty():
    torch.manual_seed(0)
    table, vocabulary = torch.randn(50, 8, dtype=torch.float32) + 1, type("Vocabulary", (), {"ids": list(range(5, 35))})
    heard = torch.randn(20, 8, requires_grad=True)
    targets = [ClipTarget(0, 7, np.array([3, 3, 9])), ClipTarget(9, 10, np.array([29, 1]))]
    centred, plain = table[vocabulary.ids] - table.mean(0), 0
    for target in targets:
        offsets = heard[target.start : target.start + target.length] - table.mean(0)
        scores = 25 * F.cosine_similarity(offsets[:, None], centred[None], dim=-1)
        lengths = (target.length,), (len(target.labels),)
        plain += F.ctc_loss(scores.log_softmax(1), torch.tensor(target.labels), *lengths, reduction="sum")
        plain += len(target.labels) * ((offsets.norm(dim=1) / centred.norm(dim=1).mean() - 1) ** 2).mean()
    ours = Aligner(lambda ids: table[ids], 50, vocabulary).loss(heard, CtcTargets.of(targets))
    results = [(loss, torch.autograd.grad(loss, heard)) for loss in (ours, plain)]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-3)


def test_the_projector_learns_to_look_like_the_words_and_the_model_has_no_extra_head(rows, tmp_path):
    keys = {
        "alignment_config": {"steps": 200, "lr": 0.02, "frame_dropout": 0},
        "stack_factor": 2,
        "lr": 0,
        "max_steps": 1,
    }
    run = runs.train(tmp_path / "run", rows, **keys, cache_max_gb=1, cache_dir=tmp_path / "cache", save_steps=0.5)
    assert runs.weights(run).keys() == runs.weights(runs.train(tmp_path / "cold", rows)).keys()
    assert not list(run.glob("warm-start*")) and runs.logged_steps(run) == [1]
    assert any(tmp_path.glob("cache/frozen/*/*"))
    model, processor, right = UltravoxModel.from_pretrained(run), UltravoxProcessor.from_pretrained(run), 0
    table = model.get_input_embeddings().weight
    (blank,) = processor.chat.encode(" ")
    ids = list(dict.fromkeys([blank, *processor.chat.encode(" " + " ".join(tiny_models.WORDS))]))
    for row in read_rows(rows):
        inputs = processor("<|audio|>", [rows.replace("rows.jsonl", row["audio"])])
        (heard,) = model.project(model.encode([inputs["audio_values"][0]]))
        nearest = F.cosine_similarity((heard - table.mean(0))[:, None], (table[ids] - table.mean(0))[None], dim=-1)
        said = [ids[place] for place, _ in itertools.groupby(nearest.argmax(1).tolist()) if place]
        right += said == [token for token in processor.chat.encode(" " + row["text"]) if token != blank]
    assert right >= 17


@pytest.mark.parametrize("encoder", tiny_models.ENCODERS)
def test_every_encoder_warms_up(encoder, rows, tmp_path):
    run = runs.train(tmp_path, rows, **WARM | {"audio_model": tiny_models.encoder(encoder), "max_steps": 1})
    assert runs.figures(run, "alignment_step") == [1, 2, 3, 4, 5, 6]
    assert all(0 < loss < 1e3 for loss in runs.figures(run, "alignment_loss") + runs.figures(run, "ctc_loss"))


def test_ranks_and_the_cache_leave_the_result_as_it_is(varied_rows, tmp_path):
    keys = WARM | runs.LORA | runs.KL | {"text_model": tiny_models.llm("gemma3_text"), "lr": 1e-3}
    cached = {"cache_max_gb": 1, "cache_dir": tmp_path / "cache"}
    layouts = {"fsdp": {"use_fsdp": True}, "fsdp-cached": {"use_fsdp": True, **cached}, "ddp": {"backend": "ddp"}}
    runs.train_on_ranks(
        [runs.flags(tmp_path / name, varied_rows, **keys, **own, batch_size=4) for name, own in layouts.items()]
    )
    alone = runs.train(tmp_path / "alone", varied_rows, **keys)
    for name, key in itertools.product(layouts, ("alignment_loss", "loss", "ctc_loss", "grad_norm")):
        assert runs.figures(tmp_path / name, key) == pytest.approx(runs.figures(alone, key), rel=1e-3), (name, key)


def test_the_ctc_term_changes_normal_steps_only_when_it_has_a_weight(rows, tmp_path):
    kept = runs.train(tmp_path / "kept", rows, **WARM)
    dropped = runs.train(tmp_path / "dropped", rows, **WARM | {"alignment_config": {"steps": 6, "batch_size": 6}})
    assert runs.figures(kept)[0] == runs.figures(dropped)[0] and runs.figures(kept)[1] != runs.figures(dropped)[1]
    assert runs.figures(dropped, "ctc_loss") == []


def test_a_run_stopped_in_or_after_the_warm_start_resumes_to_the_same_bits(rows, tmp_path, monkeypatch):
    keys = WARM | {"save_steps": 2, "text_model_lora_config": {"unfreeze_layers": ["embed_tokens"]}}
    straight, report = runs.train(tmp_path / "straight", rows, **keys), Ledger.report

    def stop_at_step_3(self, figures):
        if figures.get("alignment_step") == 3:
            signal.raise_signal(signal.SIGTERM)
        report(self, figures)

    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(Ledger, "report", stop_at_step_3)
        runs.train(tmp_path / "stopped", rows, **keys)
    with pytest.raises(InputError, match=r"alignment_config\.steps was 6"):
        runs.train(tmp_path / "stopped", rows, **keys | {"alignment_config": {"steps": 7}}, resume=True)
    (tmp_path / "stopped/warm-start-3" / warm_start._STATE_FILE).write_bytes(b"damaged")
    shutil.copytree(straight / "checkpoint-2", tmp_path / "later/checkpoint-2")
    for name in ("stopped", "later"):
        runs.assert_same_bits(runs.train(tmp_path / name, rows, **keys, resume=True), straight)
    assert runs.figures(tmp_path / "stopped", "alignment_loss") == runs.figures(straight, "alignment_loss")


def test_rows_with_more_tokens_than_frames_are_skipped_and_counted(tmp_path, log):
    listed = spoken_rows(tmp_path, 6)
    listed[0]["text"] = "go up " * 20
    run = runs.train(tmp_path / "run", write_rows(tmp_path / "rows.jsonl", listed), **WARM)
    assert runs.figures(run, "alignment_skipped") == [1, 2, 3, 4, 5, 6]
    assert "skipped a row 6 times" in log.text and runs.figures(run, "samples")[0] == 6


def test_a_loaded_model_is_not_warmed_up(overfitted, tmp_path, log):
    run = runs.train(tmp_path, overfitted[1], model_load_dir=overfitted[0], alignment_config={"steps": 5, "weight": 1})
    assert runs.figures(run, "alignment_loss") == runs.figures(run, "ctc_loss") == []
    assert "The warm start is off" in log.text


def test_a_weight_without_steps_is_reported(rows, tmp_path, log):
    assert runs.figures(runs.train(tmp_path, rows, max_steps=1, alignment_config={"weight": 1}), "ctc_loss") == []
    assert "alignment_config.weight is not used" in log.text
