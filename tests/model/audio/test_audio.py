import io
import math

import av
import numpy as np
import pytest
import soundfile
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import tiny_models
from tests.recordings import noise, read_rows, speech, write_encoded
from ultravox import UltravoxConfig, UltravoxModel, UltravoxProcessor
from ultravox.data.clips import Clip
from ultravox.model.audio.waveforms import read_audio, to_waveform
from ultravox.model.input_errors import InputError

TEXT = "<|im_start|>user\none <|audio|> two"


def build(encoder="whisper", **options):
    config = UltravoxConfig(
        audio_model_id=tiny_models.encoder(encoder), text_model_id=tiny_models.llm(), hidden_size=16, **options
    )
    return UltravoxModel(config).eval().requires_grad_(False), UltravoxProcessor.from_config(config)


@pytest.mark.parametrize("encoder", ["whisper", "wav2vec2"])
@pytest.mark.parametrize("seconds", [29.99, 30, 30.01, 65])
def test_the_last_second_of_a_long_clip_is_heard(encoder, seconds):
    model, processor = build(encoder)
    clip = noise(round(seconds * 16000))
    inputs = processor(TEXT, [clip])
    assert len(inputs["audio_lens"]) == math.ceil(seconds / 30)
    for changed in (16000, 160):
        other = np.concatenate([clip[:-changed], noise(changed, seed=1)])
        if changed == 16000 or encoder == "whisper":
            assert not torch.equal(model(**inputs).logits[0, -1], model(**processor(TEXT, [other])).logits[0, -1])


@pytest.mark.parametrize("encoder", tiny_models.ENCODERS)
def test_a_clip_does_not_depend_on_its_neighbours(encoder):
    model, processor = build(encoder)
    short, long = noise(16160), noise(160_000, seed=1)
    alone = model(**processor(TEXT, [short])).logits[0]
    beside = model(**processor([TEXT, "no audio", TEXT], [short, long])).logits[0, -len(alone) :]
    torch.testing.assert_close(beside, alone, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("encoder", ["whisper", "wav2vec2", "wav2vec2-bert"])
def test_placeholders_and_features_agree_at_every_length(encoder):
    model, processor = build(encoder, stack_factor=3)
    with pytest.raises(InputError, match="empty"):
        processor(TEXT, [noise(0)])

    @settings(max_examples=25, derandomize=True, deadline=None)
    @given(st.sampled_from([1, 799, 800, 801]) | st.integers(1, 20_000))
    def check(samples):
        inputs = processor(TEXT, [noise(samples)])
        text_only = model.get_input_embeddings()(inputs["input_ids"])
        audio_inputs = {key: value for key, value in inputs.items() if key not in ("attention_mask", "audio_token_len")}
        replaced = (model.embed(**audio_inputs) != text_only).any(-1)[0]
        assert replaced.tolist() == (inputs["input_ids"][0] == processor.tokenizer.eos_token_id).tolist()
        assert model(**inputs).logits.isfinite().all()

    check()


def test_whisper_gives_the_published_token_counts():
    processor = build()[1]
    assert processor(TEXT + "<|audio|>", [noise(48_000), noise(480_000)])["audio_token_len"].tolist() == [19, 188]


def test_a_length_limit_never_cuts_a_clip():
    model, processor = build()
    arguments = (TEXT + "<|audio|> stop stop", [noise(16000), noise(16000)])
    inputs = processor(*arguments)
    inside_second = int(inputs["audio_token_start_idx"][1]) + 2
    with pytest.raises(InputError, match="would cut a clip"):
        processor(*arguments, max_length=inside_second, truncation=True)
    with pytest.raises(InputError, match="ends inside a clip"):
        model(**{**inputs, "input_ids": inputs["input_ids"][:, :inside_second], "attention_mask": None})


def test_a_latency_block_does_not_hear_the_future():
    model, processor = build(audio_latency_block_size=16)
    inputs = processor("<|audio|>", [noise(32000)])
    before = model(**inputs).logits[0]
    inputs["audio_values"][:, :, 70:] = 0
    assert (model(**inputs).logits[0] == before).all(-1).tolist() == [True] * 4 + [False] * 9


def test_every_form_of_an_utterance_gives_the_same_text(overfitted, tmp_path):
    folder, manifest = overfitted
    pipe = transformers.pipeline(model=str(folder), trust_remote_code=True)
    text, path = read_rows(manifest)[2]["text"], manifest.replace("rows.jsonl", "2.wav")
    samples = soundfile.read(path, dtype="float32")[0]
    fast = speech(text, 48000, word_seconds=len(samples) / 48000)
    soundfile.write(tmp_path / "stereo.flac", np.stack([samples, samples], 1), 16000)
    forms = [
        {"audio": samples},
        {"audio": (samples * 32768).astype(np.int16), "sampling_rate": 16000},
        {"audio": np.stack([samples, samples])},
        {"audio": torch.tensor(np.stack([samples, samples], 1))},
        {"audio": fast, "sampling_rate": 48000},
        {"audio": {"array": fast, "sampling_rate": 48000}},
        {"audio": (tmp_path / "stereo.flac").read_bytes()},
        path,
    ]
    assert pipe(forms, max_new_tokens=10) == pipe(forms, max_new_tokens=10, batch_size=3) == [text] * len(forms)


@pytest.mark.parametrize("suffix", ["wav", "flac", "mp3", "ogg", "m4a", "webm"])
def test_a_segment_and_a_channel_equal_that_part_of_the_whole(suffix, tmp_path):
    path = tmp_path / f"call.{suffix}"
    write_encoded(path, np.stack([speech("yes no go " * 10, 48000), speech("up down one " * 10, 48000)]), 48000)
    whole = read_audio(path, channel=1)
    for start in (0.0, 0.3, 4.1):
        part, wanted = read_audio(path, start, start + 1, channel=1), whole[round(start * 16000) :][:16000]
        assert len(part) == 16000
        spectra = [np.abs(np.fft.rfft(samples[:4000])) for samples in (part, wanted)]
        assert np.corrcoef(*spectra)[0, 1] > 0.99
        # WebM's clock counts milliseconds.
        assert suffix == "webm" or np.abs(part - wanted)[100:-100].max() < 0.03


def test_a_segment_is_read_without_decoding_the_rest(tmp_path, monkeypatch):
    soundfile.write(tmp_path / "hour.flac", np.zeros(3600 * 8000, np.int16), 8000)
    read, real_open = [], av.open

    class CountingFile(io.FileIO):
        def read(self, size):
            read.append(len(data := super().read(min(size, 1024))))
            return data

    monkeypatch.setattr(av, "open", lambda path, **options: real_open(CountingFile(path), **options))
    assert len(read_audio(tmp_path / "hour.flac", 3000, 3002)) == 32000
    assert sum(read) < (tmp_path / "hour.flac").stat().st_size / 2
    with pytest.raises(InputError, match="too long"):
        read_audio(tmp_path / "hour.flac", max_seconds=600)


@pytest.mark.parametrize("suffix", ["wav", "flac", "mp3", "ogg", "m4a", "webm"])
def test_a_truncated_file_is_refused(suffix, tmp_path):
    write_encoded(path := tmp_path / f"clip.{suffix}", noise(96000)[None], 48000)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(InputError, match=r"truncated|damaged"):
        Clip(str(path)).read(10)


@pytest.mark.parametrize("samples", [np.zeros((20, 20)), np.array([np.nan]), np.arange(9), np.zeros((2, 2, 2))])
def test_samples_that_are_not_one_clip_are_refused(samples):
    with pytest.raises(InputError):
        to_waveform(samples)
