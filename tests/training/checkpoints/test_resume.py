import json
import resource
import signal

import pytest

from tests import runs, tiny_models
from tests.recordings import manifest, read_rows, write_rows
from tests.runs import cut_back
from ultravox import UltravoxModel
from ultravox.data.clips import Clip
from ultravox.model.input_errors import InputError
from ultravox.training.checkpoints.progress import Progress

KEYS = runs.LORA | {
    "max_steps": 8,
    "save_steps": 2,
    "save_total_limit": 0,
    "max_dropped_frames": 7,
    "lr_warmup_steps": 3,
}
KEYS |= {"train_augmentations": ["white_noise"]}
FULL = {key: {"unfreeze_layers": [".*"]} for key in runs.LORA} | runs.KL | {"lr": 1e-3}


@pytest.fixture(scope="module")
def straight(rows, tmp_path_factory):
    return runs.train(tmp_path_factory.mktemp("straight") / "run", rows, **KEYS)


def test_resuming_across_an_epochs_end_decodes_only_the_rows_left(straight, rows, tmp_path, monkeypatch):
    decoded, read = [], Clip.read
    monkeypatch.setattr(Clip, "read", lambda clip, limit: decoded.append(clip) or read(clip, limit))
    resumed = runs.train(cut_back(straight, tmp_path / "run", 4), rows, **KEYS, resume=True)
    runs.assert_same_bits(resumed, straight)
    for key in ("step", "loss", "learning_rate", "samples"):
        assert runs.figures(resumed, key) == runs.figures(straight, key)
    assert len(decoded) == runs.figures(straight, "samples")[-1] - runs.figures(straight, "samples")[3]


@pytest.mark.parametrize("optimizer", ["sgd", "adagrad", "rmsprop", "adafactor"])
def test_every_optimizer_resumes_exactly(optimizer, rows, tmp_path):
    keys = {"optimizer": optimizer, "save_steps": 2, "logging_steps": 3}
    first = runs.train(tmp_path / "straight", rows, **keys)
    resumed = runs.train(cut_back(first, tmp_path / "run", 2), rows, **keys, resume=True)
    runs.assert_same_bits(resumed, first)
    assert runs.figures(resumed) == runs.figures(first)


def test_two_ranks_to_one_and_back_match_a_straight_run(rows, tmp_path):
    keys, sharded = KEYS | FULL, {"use_fsdp": True, "batch_size": 4}
    runs.train_on_ranks([runs.flags(tmp_path / "two", rows, **keys | sharded)])
    assert len(list(tmp_path.glob("two/checkpoint-2/optimizer/*.distcp"))) == 2
    one = runs.train(cut_back(tmp_path / "two", tmp_path / "one", 2), rows, **keys, resume=True)
    back, same = cut_back(one, tmp_path / "back", 4), cut_back(tmp_path / "two", tmp_path / "same", 4)
    runs.train_on_ranks([runs.flags(folder, rows, **keys | sharded, resume=True) for folder in (back, same)])
    assert runs.figures(back) == pytest.approx(runs.figures(tmp_path / "two"), abs=1e-4)
    runs.assert_same_bits(same, tmp_path / "two")


def test_resume_starts_fresh_and_leaves_a_finished_run_as_it_is(straight, rows, tmp_path):
    for _ in range(2):
        runs.assert_same_bits(runs.train(tmp_path, rows, **KEYS, resume=True), straight)
        assert runs.logged_steps(tmp_path) == list(range(1, 9))


def test_resume_from_load_dir_continues_into_a_new_folder(straight, rows, tmp_path):
    start = {"model_load_dir": straight / "checkpoint-4", "resume_from_load_dir": True}
    runs.assert_same_bits(runs.train(tmp_path, rows, **KEYS, **start), straight)
    assert runs.logged_steps(tmp_path) == [5, 6, 7, 8]


def test_a_used_folder_is_refused_without_resume(straight, rows):
    with pytest.raises(InputError, match="already holds a run"):
        runs.train(straight, rows)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"lr": 0.5}, "lr was 0.01"),
        ({"batch_size": 4}, "batch_size"),
        ({"max_steps": 9}, "max_steps"),
        ({"seed": 1}, "seed"),
        ({"text_model_lora_config": {"r": 4}}, "text_model_lora_config.r"),
        (runs.KL, "loss_config.loss_function"),
    ],
)
def test_a_resume_that_would_change_the_result_is_refused(change, named, straight, rows, tmp_path):
    with pytest.raises(InputError, match=named):
        runs.train(cut_back(straight, tmp_path / "run", 4), rows, **KEYS | change, resume=True)


def test_a_resume_on_changed_data_is_refused(tmp_path):
    rows = manifest(tmp_path / "data", 4)
    runs.train(tmp_path / "run", rows, save_steps=2)
    write_rows(rows, read_rows(rows)[::-1])
    with pytest.raises(InputError, match="train_sets was"):
        runs.train(tmp_path / "run", rows, resume=True)


@pytest.mark.parametrize("file", ["model.safetensors", "optimizer/__0_0.distcp", "progress.json", "contents.json"])
def test_a_damaged_checkpoint_is_reported_and_the_one_before_used(file, straight, rows, tmp_path, log):
    folder = cut_back(straight, tmp_path / "run", 6)
    content = bytearray((folder / "checkpoint-6" / file).read_bytes())
    content[-1] ^= 1
    (folder / "checkpoint-6" / file).write_bytes(content)
    runs.assert_same_bits(runs.train(folder, rows, **KEYS, resume=True), straight)
    assert "checkpoint-6 is damaged" in log.text
    assert f"Resuming from {folder / 'checkpoint-4'}" in log.text


def test_pruning_keeps_the_newest_and_the_best(varied_rows, tmp_path):
    rows = manifest(tmp_path / "data", 2)
    keys = {"val_sets": varied_rows, "val_steps": 3, "save_steps": 10, "save_total_limit": 1, "max_steps": 30}
    folder = runs.train(tmp_path / "run", rows, **keys, text_model_lora_config={"unfreeze_layers": [".*"]})
    validated = [line for line in read_rows(folder / "metrics.jsonl") if "val_loss" in line and line["step"]]
    best = min(validated, key=lambda line: line["val_loss"])["step"]
    assert best < 30
    assert {path.name for path in folder.glob("checkpoint-*")} == {f"checkpoint-{best}", "checkpoint-30"}


@pytest.mark.parametrize("changed", [False, True])
def test_the_best_is_chosen_afresh_only_on_other_validation_data(changed, varied_rows, tmp_path):
    rows = manifest(tmp_path / "data", 2)
    keys = {"val_steps": 1, "save_steps": 1, "save_total_limit": 0, "lr": 0}
    first = runs.train(tmp_path / "first", rows, val_sets=rows, **keys)
    folder = cut_back(first, tmp_path / "run", 2)
    runs.train(folder, rows, val_sets=varied_rows if changed else rows, **keys, resume=True)
    progress = Progress.load(folder / "checkpoint-4")
    assert (progress.best_step, progress.best_val_loss) == (3 if changed else 1, runs.figures(folder, "val_loss")[-1])


@pytest.mark.parametrize("limit", [12_000, 40_000])
def test_a_full_disk_gives_one_message_and_leaves_earlier_checkpoints_whole(limit, straight, rows, tmp_path):
    """A limit on file size fails a write as a full disk does: first the model's files, then the optimizer's."""
    folder, before = cut_back(straight, tmp_path / "run", 4), resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, before[1]))
    try:
        with pytest.raises(InputError, match=r"Cannot write .*checkpoint-6.*Make room"):
            runs.train(folder, rows, **KEYS, resume=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert sorted(path.name for path in folder.glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-4"]
    runs.assert_same_bits(runs.train(folder, rows, **KEYS, resume=True), straight)


def test_an_edited_backbone_config_is_noticed_and_an_older_fingerprint_still_matches(rows, tmp_path):
    keys = {"text_model": tiny_models.save_llm(tmp_path / "llm"), "save_steps": 2}
    run, file = runs.train(tmp_path / "run", rows, **keys), tmp_path / "llm/config.json"
    described = json.loads(file.read_text())
    file.write_text(json.dumps(dict(reversed(described.items())) | {"transformers_version": "9"}))
    UltravoxModel.from_pretrained(run)
    file.write_text(json.dumps(described | {"rms_norm_eps": 0.1}))
    with pytest.raises(InputError, match=r"config\.json in the text_model folder .* changed"):
        UltravoxModel.from_pretrained(run)
    with pytest.raises(InputError, match="the revision of text_model was"):
        runs.train(run, rows, **keys, resume=True)
    stored = json.loads((run / "config.json").read_text())
    stored["text_model_revision"] = stored["text_model_revision"].rpartition("-")[0]
    (run / "config.json").write_text(json.dumps(stored))
    assert UltravoxModel.from_pretrained(run).config.text_config.rms_norm_eps == 0.1
