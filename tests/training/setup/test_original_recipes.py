"""Recipes as the original Ultravox trainer reads them."""

import re

import numpy as np
import pytest
import yaml

from tests import runs, tiny_models
from tests.recordings import speech, spoken_rows, write_rows
from ultravox import api
from ultravox.cli.yaml_files import read_yaml
from ultravox.data.augment.augmentation import augment, read_augmentations
from ultravox.data.catalog import resolve_entry
from ultravox.data.opening import open_sets
from ultravox.data.settings import SetChoice, SetEntry, SplitEntry
from ultravox.model.input_errors import InputError

BASE = runs.ROOT / "configs/base.yaml"


@pytest.fixture
def read(tmp_path):
    def settings(text):
        (tmp_path / "recipe.yaml").write_text(f"text_model: a\naudio_model: b\ntrain_sets: [{{name: c}}]\n{text}")
        return api.train_settings({"config_path": [BASE, tmp_path / "recipe.yaml"]})

    return settings


def test_the_base_caps_validation_and_scoring_as_the_originals_does(read, tmp_path):
    settings = read("val_steps: 0.01\nmax_steps: -1")
    large = [SetChoice(write_rows(tmp_path / "rows.jsonl", [{"text": "go"}] * 3000))]
    sets = [open_sets(large, [], args, "test")[0] for args in (settings.val_dataset_args, settings.eval_dataset_args)]
    assert [(one.size, one.max_seconds) for one in sets] == [(256, 16), (2000, 600)]
    ours = api.train_settings({"config_path": [BASE, runs.ROOT / "configs/distill_1b.yaml"]})
    assert (ours.val_dataset_args.max_samples, ours.eval_dataset_args.max_samples) == (256, None)


def test_the_originals_default_sets_as_the_manual_gives_them_are_in_the_catalog(read):
    settings = read(re.search(r"```yaml\n(.*?)```", (runs.ROOT / "docs/migrating.md").read_text(), re.DOTALL)[1])
    assert (len(settings.val_sets), len(settings.eval_sets)) == (3, 9)
    assert all(resolve_entry(one.name, []).splits for one in (*settings.val_sets, *settings.eval_sets))


def test_of_a_repeated_key_the_last_counts_in_a_recipe_alone(read, log, tmp_path):
    assert [choice.name for choice in read("train_sets:\n  - name: d").train_sets] == ["d"]
    assert "recipe.yaml sets 'train_sets' again on line 4" in log.text
    with pytest.raises(InputError, match="set twice"):
        read_yaml(tmp_path / "recipe.yaml")


def test_the_originals_own_keys_are_accepted(read, log):
    plain = read("")
    defaults = {"llm_only_training": False, "fp16_training": False, "use_dynamic_batch": False}
    defaults |= {"model_load_parameters": None, "find_unused_parameters": False, "dataloader_drop_last": False}
    group = {"split": "VALIDATION", "include_audio": True, "ignore_message_history": False, "shuffle_buffer_size": 9}
    group |= {"ignore_system_prompt": False, "language_aware_user_prompts": True, "max_input_characters": 2200}
    given = read(yaml.safe_dump(defaults | {"val_dataset_args": group}))
    assert vars(given) | {"output_dir": None} == vars(plain) | {"output_dir": None}
    assert "val_dataset_args.shuffle_buffer_size is unused" in log.text
    assert read("fp16_training: true").data_type == "float16" and read("val_steps: null").val_steps == 0


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("llm_only_training: True", "text_only"),
        ("use_dynamic_batch: yes", "max_batch_tokens"),
        ("model_load_parameters: ['audio_tower.*']", "loaded whole"),
        ("train_dataset_args: {include_audio: false}", "text_only_share"),
        ("eval_dataset_args: {split: validation}", "splits"),
        ("train_augmentations: [{name: mine, p: 0.5, children: [{name: gain}]}]", "each of its children"),
    ],
)
def test_a_value_that_would_make_another_run_is_refused_with_advice(text, advice, read):
    with pytest.raises(InputError, match=advice):
        read(text)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("{name: mulaw_compression}", "mulaw"),
        ("alaw_compression", "alaw"),
        ("{name: null}", ""),
        ("{name: gain_minus_10db, p: 0.9}", "{name: gain, gain_db: -10, p: 0.9}"),
        ("{name: random_gain, max_gain_db: 3}", "{name: gain, gain_db: [-24, 3]}"),
        ("{name: random_pink_noise}", "{name: pink_noise, snr_db: [0, 20]}"),
        (
            "{name: mine, children: [{name: 8kHz_resample}, {name: telephone_bandpass, lowcut: 500}]}",
            "8kHz_resample, {name: telephone_bandpass, low_hz: 500}",
        ),
        ("{name: amr_wb}", "{name: codec, kbps: 23.85}"),
        ("{name: amr_12kbps}", "{name: telephone_codec, kbps: 12.2}"),
        ("{name: amr_4_75kbps}", "{name: telephone_codec, kbps: 6}"),
        ("{name: random_amr_compression}", "codec"),
        ("{name: telephone_lowpass, cutoff: 3000}", "{name: telephone_bandpass, low_hz: 20, high_hz: 3000}"),
    ],
)
def test_the_originals_augmentations_sound_as_ours_and_a_stand_in_is_named(theirs, ours, read, log):
    def heard(entries):
        return augment(speech("yes no"), read_augmentations(entries, "key"), np.random.default_rng(0))

    ours = yaml.safe_load(f"[{ours}]")
    assert np.array_equal(heard(read(f"train_augmentations: [{theirs}]").train_augmentations), heard(ours))
    assert ("which is not the same" in log.text) == ("amr" in theirs or "lowpass" in theirs)
    assert read(yaml.safe_dump({"train_augmentations": ours})).train_augmentations == ours


def test_a_list_that_the_original_scores_apart_is_said_to_give_one_score(read, log):
    assert read("eval_augmentations: [{name: null}, {name: gain}]").eval_augmentations == [{"name": "gain"}]
    assert "gives no score on clean audio" in log.text


@pytest.mark.parametrize("corpus", ["commonvoice-en", "librispeech-other", "gigaspeech-xl", "fleurs-hi_in"])
def test_a_bare_corpus_is_a_base_and_asks_with_the_clip_alone(corpus):
    mine, known = resolve_entry("mine", [SetEntry("mine", base=corpus)]), resolve_entry(f"{corpus}-transcription", [])
    own = {"name": "mine", "base": corpus, "user_template": "<|audio|>", "user_template_args": {}}
    assert vars(mine) == vars(known) | own


@pytest.mark.parametrize(
    "known",
    [
        *("librispeech-clean", "commonvoice-de", "multilingual_librispeech-nl", "indicvoices-hi", "shrutilipi-hi"),
        *("kathbath-hi", "fleurs-de_de", "covost2-en-de"),
    ],
)
def test_a_whole_repository_is_a_base_for_a_subset_of_ones_own(known):
    entry = SetEntry("mine", base=known.partition("-")[0], subset="xx", splits=[SplitEntry("train")])
    mine, known = resolve_entry("mine", [entry]), resolve_entry(known, [])
    for key in ("path", "transcript_template", "assistant_template"):
        assert getattr(mine, key) == getattr(known, key)


def test_a_run_reads_its_template_file_drops_system_prompts_and_says_that_it_has_no_held_out_sets(tmp_path, log):
    rows = spoken_rows(tmp_path, 4)
    (tmp_path / "chat.jinja").write_text(template := tiny_models.CHAT_TEMPLATE + "{# mine #}")
    keys = {"config_path": BASE, "max_steps": 1, "chat_template": f"file://{tmp_path}/chat.jinja"}
    plain = runs.train(tmp_path / "plain", write_rows(tmp_path / "plain.jsonl", rows), **keys)
    assert "There are no val_sets" in log.text and "There are no eval_sets" in log.text
    assert (plain / "chat_template.jinja").read_text() == template
    told = write_rows(tmp_path / "told.jsonl", [row | {"system_prompt": "go up"} for row in rows])
    keys |= {"data_sets": [{"name": "told", "path": told, "system_prompt_template": "{{ system_prompt }}"}]}
    for ignored in (True, False):
        run = runs.train(tmp_path / str(ignored), "told", **keys, train_dataset_args={"ignore_system_prompt": ignored})
        assert (runs.figures(run) == runs.figures(plain)) == ignored
