import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.recordings import noise, speech
from ultravox.data.augment.augmentation import AUGMENTATIONS, augment, read_augmentations
from ultravox.model.input_errors import InputError

CLIP = speech("yes no go up down")


def changed(entry, samples=CLIP, seed=0):
    return augment(samples, read_augmentations([entry], "key"), np.random.default_rng(seed))


def band_power(samples, low, high):
    frequencies = np.fft.rfftfreq(len(samples), 1 / 16000)
    return np.mean(np.abs(np.fft.rfft(samples))[(frequencies >= low) & (frequencies < high)] ** 2)


@pytest.fixture
def options(tmp_path):
    soundfile.write(tmp_path / "street.wav", noise(80000), 16000)
    return lambda name: {"name": name} | ({"path": str(tmp_path)} if name == "background_noise" else {})


@pytest.mark.parametrize("name", AUGMENTATIONS)
def test_each_is_seeded_changes_the_sound_and_says_if_it_is_random(name, options):
    entry = options(name)
    result = changed(entry)
    assert result.dtype == np.float32 and np.isfinite(result).all()
    assert np.array_equal(result, changed(entry)) and not np.array_equal(result, CLIP)
    assert np.array_equal(result, changed(entry, seed=1)) != read_augmentations([entry], "key")[0].is_random
    assert np.array_equal(changed(entry | {"p": 0}), CLIP)
    assert len(changed(entry, noise(1))) >= 1


@pytest.mark.parametrize("name", ["white_noise", "pink_noise", "background_noise"])
def test_noise_is_added_at_the_given_ratio(name, options):
    added = changed(options(name) | {"snr_db": 15}) - CLIP
    assert 10 * np.log10(np.mean(CLIP**2) / np.mean(added**2)) == pytest.approx(15, abs=0.01)
    assert (band_power(added, 200, 400) > 4 * band_power(added, 3200, 6400)) == (name == "pink_noise")


@pytest.mark.parametrize(
    ("name", "band"),
    [("8kHz_resample", (4200, 8000)), ("telephone_bandpass", (5000, 8000)), ("telephone_bandpass", (0, 100))],
)
def test_narrow_channels_remove_their_bands(name, band):
    result = changed(name, noise(32000))
    assert band_power(result, *band) < 0.01 * band_power(result, 500, 3000)


def test_gain_speed_and_codecs_do_what_they_say():
    assert changed({"name": "gain", "gain_db": -20}) == pytest.approx(CLIP / 10, abs=1e-6)
    assert len(changed({"name": "speed", "rate": 1.25})) == len(CLIP) / 1.25
    for name in ("mulaw", "alaw"):
        assert len(np.unique(changed(name))) <= 256 and np.abs(changed(name) - CLIP).max() < 0.02
    assert np.corrcoef(changed({"name": "codec", "kbps": 24}), CLIP)[0, 1] > 0.8


@pytest.mark.parametrize("name", ["white_noise", "household_noise"])
def test_added_silence_leaves_noise_as_loud_beside_the_speech(name):
    pause = {"name": "silence", "before_secs": 1, "after_secs": 2}
    padded = np.pad(CLIP, (32000, 64000))
    assert np.array_equal(changed(pause, changed(pause)), padded)
    chain = read_augmentations([pause, pause, {"name": name, "snr_db": 10}], "key")
    added = augment(CLIP, chain, np.random.default_rng(0)) - padded
    assert 10 * np.log10(np.mean(CLIP**2) / np.mean(added**2)) == pytest.approx(10, abs=0.01)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.floats(-12, 12), st.integers(90, 300), st.integers(8000, 20000))
def test_pitch_moves_a_tone_and_keeps_its_place_and_loudness(semitones, hertz, length):
    tone = np.pad(np.sin(2 * np.pi * hertz * np.arange(length) / 16000), 4000).astype(np.float32)
    result = changed({"name": "pitch", "semitones": semitones}, tone)
    assert len(result) == len(tone)
    peak = np.abs(np.fft.rfft(result, 160000)).argmax() / 10
    assert peak == pytest.approx(hertz * 2 ** (semitones / 12), rel=0.02)
    assert np.mean(result[5000:-5000] ** 2) == pytest.approx(0.5, rel=0.1)
    assert np.abs(result[:3000]).max() < 0.01 and np.abs(result[-3000:]).max() < 0.01


def test_reverb_has_the_given_decay_and_direct_share():
    click = np.eye(1, 16000, dtype=np.float32)[0]
    energy = changed({"name": "reverb", "rt60_secs": 0.6, "direct_db": 6}, click) ** 2
    assert energy.sum() == pytest.approx(1, rel=1e-3)
    assert 10 * np.log10(energy[0] / energy[1:].sum()) == pytest.approx(6, abs=0.1)
    assert 10 * np.log10(energy[400:2000].sum() / energy[5200:6800].sum()) == pytest.approx(30, abs=3)


def test_the_equalizer_stays_within_its_spread():
    hiss = noise(64000)
    result = changed({"name": "equalizer", "spread_db": 6}, hiss)
    gains = [
        10 * np.log10(band_power(result, f, 1.2 * f) / band_power(hiss, f, 1.2 * f)) for f in 100 * 2 ** np.arange(7)
    ]
    assert 2 < np.ptp(gains) <= 12
    assert np.mean(result**2) == pytest.approx(np.mean(hiss**2), rel=1e-3)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("silence", "after_secs", -1),
        ("silence", "before_secs", 1e9),
        ("reverb", "rt60_secs", 0),
        ("pitch", "semitones", 13),
    ],
)
def test_a_value_past_its_limits_is_refused(name, key, value):
    with pytest.raises(InputError, match=f"{key} of the augmentation '{name}' must be from"):
        changed({"name": name, key: value})


def test_a_replaced_noise_file_changes_what_the_cache_sees(options, tmp_path):
    (before,) = read_augmentations([options("background_noise")], "key")
    soundfile.write(tmp_path / "street.wav", noise(70000), 16000)
    assert vars(read_augmentations([options("background_noise")], "key")[0]) != vars(before)
