import math
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests import runs, tiny_models
from tests.pipeline_prompts import prepared_by
from tests.recordings import read_rows, write_rows
from ultravox.model.input_errors import InputError
from ultravox.runtime.ranks import Ranks
from ultravox.train import main
from ultravox.training.objectives import losses
from ultravox.training.objectives.root import TrainingRoot
from ultravox.training.setup.preparation import prepare


def with_shuffled_clips(manifest, path):
    rows = read_rows(manifest)
    clips = [str(Path(manifest).parent / row["audio"]) for row in rows]
    return write_rows(path, [row | {"audio": clip} for row, clip in zip(rows, clips[1:] + clips[:1], strict=True)])


def test_overfitted_clips_decode_exactly_and_stop(overfitted):
    folder, manifest = overfitted
    pipe = transformers.pipeline(model=str(folder), trust_remote_code=True)
    for row in read_rows(manifest):
        prompt = prepared_by(pipe, clip := manifest.replace("rows.jsonl", row["audio"])).prompt
        inputs = pipe.processor(prompt.text, [clip])
        reply = pipe.model.generate(**inputs, max_new_tokens=30)[0, inputs["input_ids"].shape[1] :]
        assert pipe.processor.tokenizer.decode(reply) == row["text"] + "<|im_end|>"


def test_shuffling_clips_between_rows_raises_the_loss(overfitted, tmp_path):
    folder, manifest = overfitted
    shuffled = with_shuffled_clips(manifest, tmp_path / "shuffled.jsonl")
    run = runs.train(tmp_path / "run", manifest, model_load_dir=folder, do_train=False, val_sets=[manifest, shuffled])
    assert runs.figures(run, f"val_loss/{shuffled}")[0] > 10 * runs.figures(run, f"val_loss/{manifest}")[0]


def test_the_prompt_in_training_is_the_pipelines(rows, tmp_path):
    template = "{{ mood }}{{ enable_thinking }}" + tiny_models.CHAT_TEMPLATE
    options = {"chat_template": template, "chat_template_kwargs": {"mood": "calm"}, "max_steps": 1}
    pipe = transformers.pipeline(model=str(runs.train(tmp_path, rows, **options)), trust_remote_code=True)
    prepared = prepare(runs.settings(runs.flags(tmp_path, rows, **options)), Ranks(torch.device("cpu")))
    trained = prepared.maker.example(prepared.mix.sets[0].row(3)).student
    served = prepared_by(pipe, rows.replace("rows.jsonl", "3.wav"))
    assert list(trained.ids[: trained.targets[0]]) == list(served.ids)
    assert served.prompt.text.startswith("calmFalse")


def test_every_requested_adapter_exists_and_changes(rows, tmp_path):
    lora = {"r": 2, "target_modules": ["v_proj", "k_proj"]}
    folder = runs.train(
        tmp_path, rows, text_model_lora_config=lora, audio_model_lora_config=lora, gradient_checkpointing=True
    )
    moved = [name for name, tensor in runs.weights(folder).items() if "lora_B" in name and tensor.any()]
    assert len(moved) == 2 * 2 * 2


def poison(monkeypatch, bad_calls):
    forward, calls = TrainingRoot.forward, iter(range(1, 1000))
    monkeypatch.setattr(
        TrainingRoot, "forward", lambda *args: forward(*args) * (math.nan if next(calls) in bad_calls else 1)
    )


def test_a_non_finite_step_is_reported_and_never_applied(rows, tmp_path, monkeypatch, log):
    poison(monkeypatch, {2})
    folder = runs.train(tmp_path, rows, save_steps=1, save_total_limit=0)
    assert "Step 2 has a non-finite" in log.text
    assert runs.logged_steps(folder) == [1, 3, 4]
    assert runs.figures(folder, "non_finite_step") == [1]
    runs.assert_same_bits(folder / "checkpoint-1", folder / "checkpoint-2")
    assert all(tensor.isfinite().all() for tensor in runs.weights(folder).values())


def test_a_run_of_non_finite_steps_stops_and_saves_no_model(rows, tmp_path, monkeypatch):
    poison(monkeypatch, range(1000))
    with pytest.raises(InputError, match="steps in a row"):
        runs.train(tmp_path, rows, max_steps=30, batch_size=1)
    assert not (tmp_path / "model.safetensors").exists()


def test_logits_exist_only_a_chunk_at_a_time(rows, tmp_path, monkeypatch):
    vocabulary, sizes = len(tiny_models.tokenizer()), []
    monkeypatch.setitem(losses.CHUNK_ELEMENTS, "cpu", 5 * vocabulary)
    monkeypatch.setattr(
        "ultravox.engine.loading.loader.check_forwards", lambda _runner: None
    )  # it reads a few tokens whole

    def note(module, _inputs, output):
        if getattr(module, "out_features", None) == vocabulary:
            sizes.append(output.numel() // vocabulary)

    with torch.nn.modules.module.register_module_forward_hook(note):
        runs.train(tmp_path, rows, max_steps=1, **runs.KL)
    assert max(sizes) <= 5 < sum(sizes) / 4


def test_each_set_keeps_its_own_loss(rows, varied_rows, tmp_path):
    once = {"max_steps": 1, "batch_size": 28, "loss_config": {"eot_loss_weight": 0}}
    sets = [{"name": rows, "loss_function": "ce"}, {"name": varied_rows, "loss_function": "kl"}]
    mixed = runs.train(tmp_path, sets, val_sets=sets, **once)
    assert runs.figures(mixed)[0] == pytest.approx(runs.figures(mixed, "val_loss")[0], abs=1e-5)
    assert runs.figures(mixed, f"val_loss/{rows}")[0] > 5 * runs.figures(mixed, f"val_loss/{varied_rows}")[0]


def test_the_saved_settings_repeat_the_run(rows, tmp_path):
    first = runs.train(tmp_path / "first", rows, **runs.LORA, train_augmentations=["gain"], max_response_tokens=2)
    main(["--config_path", str(first / "train_config.yaml"), "--output_dir", str(tmp_path / "again")])
    runs.assert_same_bits(first, tmp_path / "again")


def wandb_records(file):
    """LevelDB's log format after a 7-byte header: blocks of 32 KiB, whose chunks have a checksum, length and type."""
    content, place, record = file.read_bytes(), 7, b""
    while place + 7 <= len(content):
        if (left := -place % 32768) in range(1, 7):
            place += left
            continue
        size, kind = int.from_bytes(content[place + 4 : place + 6], "little"), content[place + 6]
        record, place = record + content[place + 7 : place + 7 + size], place + 7 + size
        if kind in (1, 4):  # whole, or the last part
            yield record
            record = b""


def test_wandb_and_tensorboard_get_the_logged_values(rows, tmp_path):
    from wandb.proto.wandb_internal_pb2 import Record

    folder = runs.train(tmp_path, rows, report_logs_to=["wandb", "tensorboard"], run_tags=["tagged"], logging_steps=0.5)
    assert runs.logged_steps(folder) == [2, 4]
    board = EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in board] == pytest.approx(runs.figures(folder))
    records = [Record.FromString(record) for record in wandb_records(next(folder.glob("wandb/offline-run-*/*.wandb")))]
    logged = [float(i.value_json) for r in records for i in r.history.item if "loss" in (i.key, *i.nested_key)]
    assert logged == runs.figures(folder)
    assert any(list(record.run.tags) == ["tagged"] for record in records)


def test_a_run_logs_its_model_as_an_artifact(rows, tmp_path, monkeypatch):
    from wandb.proto.wandb_internal_pb2 import Record

    for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "staging"))
    keys = {"report_logs_to": "wandb", "log_model_artifact": True, "exp_name": "my run", "save_steps": 2}
    folder = runs.train(tmp_path / "run", rows, **keys)
    records = [Record.FromString(record) for record in wandb_records(next(folder.glob("wandb/offline-run-*/*.wandb")))]
    (artifact,) = [record.artifact for record in records if record.HasField("artifact")]
    (tmp_path / "fetched").mkdir()
    for entry in artifact.manifest.contents:
        shutil.copy(entry.local_path, tmp_path / "fetched" / entry.path)
    assert (artifact.name, artifact.type) == ("my-run", "model")
    runs.assert_same_bits(
        runs.train(tmp_path / "again", rows, model_load_dir=tmp_path / "fetched", do_train=False), folder
    )


def test_by_default_nothing_is_reported_elsewhere(overfitted):
    assert not [path for path in overfitted[0].iterdir() if re.fullmatch(r"\.?wandb(_id)?|tensorboard", path.name)]


def test_distillation_learns_to_listen_to_real_speech(shared, tmp_path):
    """From the reference checkpoint, as a new projector needs hundreds of steps to start."""
    clips = [
        row | {"audio": str(shared / "speech/an4" / row["audio"])}
        for row in read_rows(shared / "speech/an4/validation.jsonl")
    ]
    held_out = write_rows(tmp_path / "validation.jsonl", clips[:8])
    shuffled = with_shuffled_clips(held_out, tmp_path / "shuffled.jsonl")
    options = {
        "model_load_dir": shared / "compat/v0_5-trained",
        "max_steps": 10,
        "batch_size": 4,
        "lr": 1e-3,
        "val_steps": 10,
    }
    run = runs.train(
        tmp_path / "run", shared / "speech/an4/train.jsonl", val_sets=[held_out, shuffled], **options, **runs.KL
    )
    before, after = runs.figures(run, f"val_loss/{held_out}")
    assert after < 0.7 * before
    assert runs.figures(run, f"val_loss/{shuffled}")[1] > 1.1 * after
