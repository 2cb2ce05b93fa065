import numpy as np
import pytest
import soundfile

from tests.recordings import noise, speech
from ultravox.data.augmentation import AUGMENTATIONS, augment, read_augmentations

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
