"""Beams and the rescorer, with the real whisper-tiny and the demo corpus's speech."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers

from tests import runs, tiny_models
from tests.demo_speech import CORPUS, WHISPER, samples
from tests.recordings import noise, read_rows, spoken_rows, write_rows
from ultravox import UltravoxModel, UltravoxProcessor
from ultravox.model.input_errors import InputError
from ultravox.model.listening.hint_config import Cue
from ultravox.model.listening.hint_decoder import _Reading
from ultravox.model.listening.hint_search import Search, Written
from ultravox.training.setup.model_setup import set_up_model

END = 0


@pytest.fixture(scope="module")
def rows():
    return [row | {"audio": str(CORPUS / row["audio"])} for row in read_rows(CORPUS / "test.jsonl")[:3]]


@pytest.fixture(scope="module")
def searching(rows, tmp_path_factory):
    folder = tmp_path_factory.mktemp("beams")
    hints = {"enabled": True, "language": "en", "beams": 4, "rescorer": tiny_models.llm(), "silence_secs": 15}
    keys = {"audio_model": WHISPER, "hint_config": hints, "max_steps": 1, "batch_size": 2}
    trained = runs.train(folder / "run", write_rows(folder / "rows.jsonl", rows), **keys)
    return UltravoxModel.from_pretrained(trained), UltravoxProcessor.from_pretrained(trained)


def searched(beams, seed):
    """In a made-up language, where the next token's chances are drawn from the tokens so far."""

    def chances(tokens):
        scores = np.random.default_rng([seed, len(tokens), *tokens]).normal(size=9) * 2
        scores[END] += len(tokens) - 5
        return torch.from_numpy(scores).log_softmax(0)

    search = Search(beams, 20, END)
    while search.running:
        earlier, best = search.running, torch.stack([chances(one.tokens) for one in search.running]).topk(beams)
        parents = search.advance(best.indices.tolist(), best.values.tolist())
        assert [earlier[parent].tokens for parent in parents] == [one.tokens[:-1] for one in search.running]
        assert len({tuple(one.tokens) for one in search.running}) == len(parents) <= beams
    for one in (search.greedy, *search.rivals):
        steps = [chances(one.tokens[:place])[token] for place, token in enumerate([*one.tokens, END])]
        assert one.log_chance == pytest.approx(sum(steps).item())
    return search


@pytest.mark.parametrize("seed", range(10))
def test_more_beams_keep_the_greedy_transcript_and_add_others(seed):
    alone, among = searched(1, seed), searched(5, seed)
    assert (alone.rivals, among.greedy) == ([], alone.greedy)
    assert among.rivals and among.greedy not in among.rivals


@torch.no_grad()
def test_each_beam_of_a_batch_has_the_chance_that_whisper_gives_it_alone(searching, rows):
    (model, processor), whisper = searching, transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER)
    frames = model.config.encoder.encode(model.audio_tower, [processor.features(samples(row))[0] for row in rows], None)
    decoder, reading = model.hint_decoder, _Reading(model.hint_decoder.decoder, frames)
    starts, settings = [look[0] for look in decoder._first_look(reading, [Cue()] * len(rows))], decoder.settings
    searches = decoder._search(reading, reading.read(torch.tensor(starts))[:, -1:], [30] * len(rows))
    assert sum(len(search.rivals) for search in searches) > len(rows)
    for search, own, start in zip(searches, frames, starts, strict=True):
        for rival in search.rivals[:2]:
            ids = torch.tensor([start + rival.tokens])
            scores = whisper(encoder_outputs=(own[None],), decoder_input_ids=ids).logits[0, len(start) - 1 :]
            scores[:, settings.suppress_tokens] = scores[:, settings.eos_token_id + 1 :] = -torch.inf
            scores[0, settings.begin_suppress_tokens] = -torch.inf
            wanted = scores.log_softmax(1)[range(len(scores)), [*rival.tokens, settings.eos_token_id]].sum()
            assert rival.log_chance == pytest.approx(wanted.item(), abs=1e-3)


@torch.no_grad()
@pytest.mark.parametrize("texts", [["go up", "go down now", "go up up"], ["yes", "no <|im_end|>"]])
def test_the_rescorers_scores_differ_as_the_llms_own_do(searching, texts):
    rescorer, wanted = searching[0].hint_decoder.rescorer, []
    for text in texts:
        ids = rescorer.tokenizer(f"left\n{text}", split_special_tokens=True, return_tensors="pt")["input_ids"]
        wanted.append(-rescorer.llm(ids, labels=ids).loss.item() * (ids.shape[1] - 1))
    assert np.diff(rescorer("left", texts)) == pytest.approx(np.diff(wanted), abs=1e-3)


def test_the_rescorer_chooses_only_among_likely_transcripts_of_the_greedy_ones_length(searching, monkeypatch):
    decoder = searching[0].hint_decoder

    def written(text, log_chance):
        return Written(decoder.tokenizer.encode(f" {text}", add_special_tokens=False), log_chance)

    greedy = written("the night rode out to the old town", -2)
    rivals = [written("the knight rode out to the old town", -3), written("the knight", -1)]
    rivals.append(written("the knight rode out to the knight town", -9))
    monkeypatch.setattr(decoder, "rescorer", lambda _, texts: [50.0 * text.count("knight") for text in texts])
    assert decoder._best(greedy, rivals, "") == "the knight rode out to the old town"
    monkeypatch.setattr(decoder, "rescorer", None)
    assert decoder._best(greedy, rivals, "") == "the night rode out to the old town"


def test_a_hint_is_the_same_alone_and_in_a_batch_and_noise_gets_an_empty_one(searching, rows):
    model, processor = searching
    clips = [processor.features(clip) for clip in (*map(samples, rows), noise(32000))]
    hints = model.hints(clips)
    assert hints == [model.hints([clip])[0] for clip in clips]
    assert [bool(hint) for hint in hints] == [True, True, True, False]


@pytest.mark.parametrize(
    ("hints", "said"),
    [
        ({"beams": 17}, "from 1 to 16"),
        ({"rescorer": tiny_models.llm}, "chooses among beams"),
        ({"beams": 2, "rescorer": tiny_models.encoder}, "packed family"),
    ],
)
def test_a_search_that_cannot_work_is_refused_before_weights_load(hints, said, tmp_path):
    hints = {key: value() if callable(value) else value for key, value in hints.items()} | {"enabled": True}
    with pytest.raises(InputError, match=said):
        settings = runs.settings(runs.flags(tmp_path, "rows.jsonl", audio_model=WHISPER, hint_config=hints))
        settings.check()
        set_up_model(settings, torch.float32)


def test_a_changed_rescorer_blocks_a_resume_and_an_edited_generation_config_makes_new_hints(tmp_path, log):
    manifest = write_rows(tmp_path / "rows.jsonl", spoken_rows(tmp_path, 2))
    whisper, rescorer = shutil.copytree(tiny_models.whole_whisper(), tmp_path / "whisper"), tmp_path / "rescorer"
    keys = {
        "audio_model": whisper,
        "hint_config": {"enabled": True, "beams": 2, "rescorer": tiny_models.save_llm(rescorer)},
    }
    keys |= {
        "cache_max_gb": 1,
        "cache_dir": tmp_path / "cache",
        "train_dataset_args": {"max_samples": 2},
        "batch_size": 2,
    }
    keys["hint_config"]["silence_secs"] = 0.1
    runs.train(tmp_path / "first", manifest, **keys)
    stored = json.loads((file := whisper / "generation_config.json").read_text())
    file.write_text(json.dumps(stored | {"suppress_tokens": [5]}))
    runs.train(tmp_path / "second", manifest, **keys)
    assert log.text.count("Caching 2 of 2 clips") == 2
    with pytest.raises(InputError, match="generation config was"):
        runs.train(tmp_path / "first", manifest, **keys, resume=True)
    tiny_models.save_llm(rescorer, seed=1)
    with pytest.raises(InputError, match=r"revision of hint_config\.rescorer was"):
        runs.train(tmp_path / "second", manifest, **keys, resume=True)
