"""Parakeet and Moonshine as encoders, and hints from a CTC head."""

import json

import pytest
import torch
import transformers

from tests import doors, runs, tiny_models
from tests.recordings import noise, speech
from ultravox import UltravoxModel, UltravoxProcessor, api
from ultravox.model.audio.waveforms import to_waveform
from ultravox.model.network.config import UltravoxConfig


def new_model(encoder):
    config = UltravoxConfig(audio_model_id=encoder, text_model_id=tiny_models.llm(), hidden_size=16)
    return UltravoxModel(config), UltravoxProcessor.from_config(config)


def extracted(source, clip):
    return transformers.AutoFeatureExtractor.from_pretrained(source)(clip, sampling_rate=16000, return_tensors="pt")


def ctc_transcript(source, clip):
    ids = transformers.AutoModelForCTC.from_pretrained(source)(**extracted(source, clip)).logits[0].argmax(1)
    return " ".join(transformers.AutoTokenizer.from_pretrained(source).decode(ids).replace("<unk>", "").split())


@pytest.mark.parametrize("name", ["parakeet", "moonshine"])
@torch.no_grad()
def test_frames_are_transformers_own_whatever_shares_their_batch(name):
    source = tiny_models.encoder(name)
    (model, processor), stock = new_model(source), transformers.AutoModel.from_pretrained(source).encoder
    clips = [noise(samples, samples) for samples in (40000, 1600, 12799, 12800, 12801, 12960, 23456)]
    together = model.encode([chunk for clip in clips for chunk in processor.features(clip)])
    for clip, frames in zip(clips, together, strict=True):
        own = stock(**extracted(source, clip))
        count = len(own[0][0]) if name == "moonshine" else own.attention_mask.sum()
        torch.testing.assert_close(frames, own.last_hidden_state[0, :count], atol=1e-4, rtol=1e-4)
        assert len(frames) == pytest.approx(model.config.encoder.heard_frames(len(clip) / 16000), abs=2.5)


@pytest.mark.parametrize(("name", "stack_factor"), [("whisper", 8), ("parakeet", 2), ("moonshine", 7)])
def test_the_default_stacking_follows_the_encoders_rate(name, stack_factor, rows, tmp_path):
    run = runs.train(tmp_path, rows, audio_model=tiny_models.encoder(name), max_steps=1)
    assert json.loads((run / "config.json").read_text())["stack_factor"] == stack_factor


@pytest.mark.parametrize("keys", [{"cache_max_gb": 1, "max_steps": 6}, {"audio_model_lora_config": {"r": 2}}])
def test_hints_are_the_ctc_heads_own_through_every_door(keys, rows, tmp_path):
    source, requests = tiny_models.encoder("parakeet"), doors.requests_of(rows)[:4]
    run = runs.train(
        tmp_path / "run", rows, audio_model=source, hint_config={"enabled": True}, cache_dir=tmp_path, **keys
    )
    model, processor = UltravoxModel.from_pretrained(run), UltravoxProcessor.from_pretrained(run)
    clips = [to_waveform(request["audio"], None) for request in requests]
    wanted = [ctc_transcript(source, clip) for clip in clips]
    assert model.hints([processor.features(clip) for clip in clips]) == wanted and len(set(wanted)) > 1
    assert model.config.silent_frames == 0
    replies = [doors.gist(line["message"]) for line in doors.from_evaluate(run, rows, tmp_path / "scores", 6)[:4]]
    export = api.export(model=[str(run)], output_dir=str(tmp_path / "export"), check_samples=1)
    with doors.remote_code(tmp_path) as ask:
        assert ask(export, requests, 6) == replies


@pytest.mark.skipif(not tiny_models.LONG, reason="it downloads 400 MB")
def test_wav2vec2s_head_gives_hints_too(shared, rows, tmp_path):
    source, clip = "facebook/wav2vec2-base-960h", to_waveform(shared / "compat/clips/one.flac", None)
    run = runs.train(tmp_path, rows, audio_model=source, hint_config={"enabled": True}, max_steps=1, batch_size=1)
    features = [UltravoxProcessor.from_pretrained(run).features(one) for one in (clip, speech("up", word_seconds=4))]
    assert UltravoxModel.from_pretrained(run).hints(features)[0] == ctc_transcript(source, clip) != ""


def test_what_a_ctc_head_cannot_do_is_refused(rows, tmp_path):
    for name, hints, message in (("moonshine", {}, "CTC head"), ("parakeet", {"beams": 3}, "hint_config.beams")):
        with pytest.raises(api.InputError, match=message):
            runs.train(tmp_path, rows, audio_model=tiny_models.encoder(name), hint_config={"enabled": True, **hints})
