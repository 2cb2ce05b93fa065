"""Rooms, microphones and noises, and changes of pace and pitch. Each takes a few milliseconds a clip."""

import numpy as np

from ultravox.data.clips import Clip
from ultravox.model.audio.waveforms import SAMPLE_RATE, read_audio, resample

_GRAIN, _HOP, _SEARCH = 512, 256, 128  # samples; the search spans a pitch period down to 62 Hz
_BANDS_HZ = np.geomspace(60, SAMPLE_RATE / 2, 9)


def _fft_size(length: int) -> int:
    """Lengths with large prime factors transform many times slower."""
    return 1 << max(length - 1, 1).bit_length()


def _unit_power(samples: np.ndarray) -> np.ndarray:
    return samples / max(float(np.sqrt(np.mean(samples**2))), 1e-20)


def _as_loud_as(samples: np.ndarray, original: np.ndarray) -> np.ndarray:
    return _unit_power(samples) * np.sqrt(np.mean(original**2))


def coloured(samples: np.ndarray, spread_db: float, rng: np.random.Generator, db_per_octave: float = 0.0) -> np.ndarray:
    """Through a smooth filter whose gain in each octave is drawn from within `spread_db` of a slope."""
    size, octaves = _fft_size(len(samples) + _GRAIN), np.log2(_BANDS_HZ)
    gains = rng.uniform(-spread_db, spread_db, len(octaves)) + db_per_octave * (octaves - octaves.mean())
    curve = np.interp(np.log2(np.fft.rfftfreq(size, 1 / SAMPLE_RATE).clip(min=1)), octaves, gains)
    return np.fft.irfft(np.fft.rfft(samples, size) * 10 ** (curve / 20), size)[: len(samples)]


def _dying(samples: np.ndarray) -> np.ndarray:
    """Falling by 60 dB from start to end."""
    return samples * np.geomspace(1, 1e-3, len(samples))


def reverberated(samples: np.ndarray, rt60_secs: float, direct_db: float, rng: np.random.Generator) -> np.ndarray:
    """The direct sound, then a tail of dying noise with `direct_db` less energy."""
    tail = _dying(coloured(rng.standard_normal(max(round(rt60_secs * SAMPLE_RATE), 1)), 3, rng, db_per_octave=-1.5))
    gap = np.zeros(rng.integers(SAMPLE_RATE // 500, SAMPLE_RATE // 80))
    response = np.concatenate([[1], gap, tail / np.linalg.norm(tail) * 10 ** (-direct_db / 20)])
    size = _fft_size(len(samples) + len(response))
    return np.fft.irfft(np.fft.rfft(samples, size) * np.fft.rfft(response, size), size)[: len(samples)]


def in_a_room(samples: np.ndarray, rt60_secs: float, direct_db: float, rng: np.random.Generator) -> np.ndarray:
    return _as_loud_as(reverberated(samples, rt60_secs, direct_db, rng), samples)


def equalized(samples: np.ndarray, spread_db: float, rng: np.random.Generator) -> np.ndarray:
    return _as_loud_as(coloured(samples, spread_db, rng), samples)


def with_silence(samples: np.ndarray, before_secs: float, after_secs: float) -> np.ndarray:
    return np.pad(samples, (round(before_secs * SAMPLE_RATE), round(after_secs * SAMPLE_RATE)))


def hastened(samples: np.ndarray, rate: float) -> np.ndarray:
    changed = resample(samples, SAMPLE_RATE * rate, SAMPLE_RATE)
    return changed if len(changed) else np.zeros(1)


def _stretched(samples: np.ndarray, length: int) -> np.ndarray:
    """WSOLA: overlapping grains, each moved to where it best continues the one before."""
    rate, window = len(samples) / length, np.hanning(_GRAIN + 1)[:-1]
    source = np.pad(samples, (_SEARCH + _HOP, 4 * _GRAIN + 2 * _SEARCH))
    result, start = np.zeros(length + 2 * _GRAIN), _SEARCH
    for place in range(0, length + _HOP, _HOP):
        if place:
            earliest, natural = round(place * rate), source[start + _HOP : start + _HOP + _GRAIN]
            start = earliest + int(np.correlate(source[earliest : earliest + _GRAIN + 2 * _SEARCH], natural).argmax())
        result[place : place + _GRAIN] += source[start : start + _GRAIN] * window
    return result[_HOP : _HOP + length]


def pitched(samples: np.ndarray, semitones: float) -> np.ndarray:
    """The formants move too, so that it sounds like a larger or smaller speaker. The length stays."""
    if not semitones or len(samples) < _GRAIN:
        return samples
    return _stretched(resample(samples, SAMPLE_RATE * 2 ** (semitones / 12), SAMPLE_RATE), len(samples))


def white_noise(length: int, rng: np.random.Generator) -> np.ndarray:
    return rng.standard_normal(length)


def pink_noise(length: int, rng: np.random.Generator) -> np.ndarray:
    # Flat below 20 Hz, so that inaudible rumble does not take up the power.
    frequencies = np.fft.rfftfreq(length, 1 / SAMPLE_RATE).clip(min=20)
    return np.fft.irfft(np.fft.rfft(rng.standard_normal(length)) / np.sqrt(frequencies), length)


def recorded_noise(length: int, rng: np.random.Generator, file: str) -> np.ndarray:
    seconds = length / SAMPLE_RATE
    spare = (Clip(file).stated_seconds() or 0) - seconds - 1
    start = rng.uniform(0, spare) if spare > 0 else 0.0
    return np.resize(read_audio(file, start, start + seconds + 0.01 if spare > 0 else None), length)


def _tones(length: int, frequencies: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    phases = np.outer(2 * np.pi * frequencies / SAMPLE_RATE, np.arange(length)).astype(np.float32)
    return rng.uniform(0.1, 1, len(frequencies)) @ np.sin(phases)


def _knocks(length: int, rng: np.random.Generator) -> np.ndarray:
    """Thuds, which are bursts of noise, and clinks, which ring."""
    result = np.zeros(length)
    for _ in range(rng.poisson(rng.uniform(0.3, 4) * length / SAMPLE_RATE)):
        start, size = rng.integers(length), round(rng.uniform(0.03, 0.6) * SAMPLE_RATE)
        rings = rng.random() < 0.5
        knock = _tones(size, rng.uniform(400, 7000, 5), rng) if rings else coloured(rng.standard_normal(size), 12, rng)
        result[start : start + size] += (_dying(_unit_power(knock)) * rng.lognormal(0, 0.8))[: length - start]
    return result


def _scrapes(length: int, rng: np.random.Generator) -> np.ndarray:
    """Sounds that come and go as syllables do: rubbing, which is a band of noise, and squeaks, drips and beeps."""
    result = np.zeros(length)
    for _ in range(rng.poisson(rng.uniform(0.5, 5) * length / SAMPLE_RATE)):
        start, size = rng.integers(length), round(rng.uniform(0.04, 0.7) * SAMPLE_RATE)
        if rng.random() < 0.6:
            flutter = 1 + rng.random() * np.sin(np.arange(size) * (2 * np.pi * rng.uniform(5, 90) / SAMPLE_RATE))
            sound = coloured(rng.standard_normal(size), 20, rng) * flutter
        else:
            pitch = 2 ** rng.uniform(7.5, 11.3) * np.geomspace(1, 2 ** rng.normal(0, 0.4), size)
            phases = np.outer(np.arange(1, rng.integers(2, 5)), np.cumsum(pitch) * (2 * np.pi / SAMPLE_RATE))
            sound = rng.uniform(0.1, 1, len(phases)) @ np.sin(phases)
        sound = _unit_power(sound) * np.hanning(size) * rng.lognormal(0, 0.8)
        result[start : start + size] += sound[: length - start]
    return result


def household_noise(length: int, rng: np.random.Generator) -> np.ndarray:
    """A rush that swells and fades, as of a fan, a tap or traffic; often with knocks and scrapes, at times a hum."""
    turns = rng.normal(0, rng.uniform(0, 5), 2 + round(rng.uniform(0.3, 6) * length / SAMPLE_RATE))
    swell = 10 ** (np.interp(np.linspace(0, len(turns) - 1, length), np.arange(len(turns)), turns) / 20)
    noise = _unit_power(coloured(rng.standard_normal(length), 6, rng, rng.uniform(-6, 1)) * swell)
    for events, chance in ((_knocks, 0.7), (_scrapes, 0.6)):
        if rng.random() < chance:
            noise += _unit_power(events(length, rng)) * 10 ** (rng.uniform(-8, 15) / 20)
    if rng.random() < 0.25:
        noise += _unit_power(_tones(length, rng.uniform(50, 400) * np.arange(1, 7), rng)) * rng.uniform(0.1, 1)
    return _unit_power(reverberated(noise, rng.uniform(0.15, 0.7), rng.uniform(-5, 15), rng))
