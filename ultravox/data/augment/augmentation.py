"""Changes to audio that make a model more robust, drawn from a generator that the caller seeds by row and pass."""

import dataclasses
import io
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ultravox.cli.typed_values import convert, normal_key, suggestion
from ultravox.data.augment import acoustics
from ultravox.data.clips import AUDIO_SUFFIXES, Clip
from ultravox.model.audio.waveforms import SAMPLE_RATE, read_audio, resample
from ultravox.model.input_errors import InputError, require

_TELEPHONE_RATE = 8000


def _range(low: float, high: float) -> Any:
    return dataclasses.field(default_factory=lambda: [low, high])


def _draw(bounds: list[float], rng: np.random.Generator) -> float:
    return float(rng.uniform(min(bounds), max(bounds)))


def _fit(samples: np.ndarray, length: int) -> np.ndarray:
    return np.pad(samples[:length], (0, max(length - len(samples), 0)))


def _through_codec(samples: np.ndarray, container_format: str, codec: str, bit_rate: int | None = None) -> np.ndarray:
    av, file = require("av", "Codec augmentation"), io.BytesIO()
    with av.open(file, "w", format=container_format) as container:
        stream = container.add_stream(codec, rate=SAMPLE_RATE, layout="mono")
        if bit_rate:
            stream.bit_rate = bit_rate
        frame = av.AudioFrame.from_ndarray(samples.clip(-1, 1)[None].astype(np.float32), format="flt", layout="mono")
        frame.sample_rate, frame.pts = SAMPLE_RATE, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return _fit(read_audio(file.getvalue()), len(samples))


class Sound(NamedTuple):
    """`speech_share` is how much of it is the clip itself, and not silence that was added."""

    samples: np.ndarray
    speech_share: float = 1.0


@dataclass
class Augmentation:
    """A list of numbers is one value, or the two ends of a range to draw from."""

    draws_noise: ClassVar[bool] = False
    limits: ClassVar[dict[str, tuple[float, float]]] = {}
    p: float = 1.0

    def check(self, name: str) -> None:
        if not 0 <= self.p <= 1:
            raise InputError(f"p of the augmentation '{name}' must be from 0 to 1.")
        for key, value in vars(self).items():
            if isinstance(value, list) and len(value) not in (1, 2):
                raise InputError(f"{key} of the augmentation '{name}' must be a number or [lowest, highest].")
        for key, (low, high) in self.limits.items():
            if not all(low <= value <= high for value in getattr(self, key)):
                raise InputError(f"{key} of the augmentation '{name}' must be from {low:g} to {high:g}.")

    @property
    def is_random(self) -> bool:
        ranged = any(isinstance(value, list) and min(value) < max(value) for value in vars(self).values())
        return self.draws_noise or ranged or 0 < self.p < 1

    def apply(self, samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        raise NotImplementedError

    def change(self, sound: Sound, rng: np.random.Generator) -> Sound:
        return sound._replace(samples=self.apply(sound.samples, rng))


@dataclass
class Gain(Augmentation):
    gain_db: list[float] = _range(-12, 6)

    def apply(self, samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return (samples * 10 ** (_draw(self.gain_db, rng) / 20)).clip(-1, 1)


@dataclass
class WhiteNoise(Augmentation):
    draws_noise = True
    snr_db: list[float] = _range(10, 30)

    def noise(self, length: int, rng: np.random.Generator) -> np.ndarray:
        return rng.standard_normal(length)

    def change(self, sound: Sound, rng: np.random.Generator) -> Sound:
        noise = self.noise(len(sound.samples), rng)
        wanted_power = np.mean(sound.samples**2) / sound.speech_share / 10 ** (_draw(self.snr_db, rng) / 10)
        scale = np.sqrt(wanted_power / max(float(np.mean(noise**2)), 1e-20))
        return sound._replace(samples=sound.samples + noise * scale)


@dataclass
class PinkNoise(WhiteNoise):
    def noise(self, length: int, rng: np.random.Generator) -> np.ndarray:
        spectrum = np.fft.rfft(rng.standard_normal(length))
        # Flat below 20 Hz, so that inaudible rumble does not take up the power.
        frequencies = np.fft.rfftfreq(length, 1 / SAMPLE_RATE).clip(min=20)
        return np.fft.irfft(spectrum / np.sqrt(frequencies), length)


@dataclass
class HouseholdNoise(WhiteNoise):
    def noise(self, length: int, rng: np.random.Generator) -> np.ndarray:
        return acoustics.household_noise(length, rng)


@dataclass
class FolderNoise(WhiteNoise):
    path: str = ""

    def check(self, name: str) -> None:
        super().check(name)
        files = Path(self.path).expanduser().rglob("*") if self.path else ()
        self._files = tuple(
            sorted(str(file) for file in files if file.suffix.lower() in AUDIO_SUFFIXES and file.is_file())
        )
        if not self._files:
            raise InputError(f"The augmentation '{name}' needs a path to a folder of audio files, not '{self.path}'.")
        # The cache names frames by an augmentation's attributes, so a file that is replaced must change one.
        self._versions = tuple((status.st_size, status.st_mtime_ns) for status in map(os.stat, self._files))

    def noise(self, length: int, rng: np.random.Generator) -> np.ndarray:
        file, seconds = self._files[rng.integers(len(self._files))], length / SAMPLE_RATE
        spare = (Clip(file).stated_seconds() or 0) - seconds - 1
        start = rng.uniform(0, spare) if spare > 0 else 0.0
        return np.resize(read_audio(file, start, start + seconds + 0.01 if spare > 0 else None), length)


@dataclass
class Speed(Augmentation):
    limits: ClassVar = {"rate": (0.25, 4)}
    rate: list[float] = _range(0.9, 1.1)

    def apply(self, samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        changed = resample(samples, SAMPLE_RATE * _draw(self.rate, rng), SAMPLE_RATE)
        return _fit(changed, max(len(changed), 1))


@dataclass
class Pitch(Augmentation):
    limits: ClassVar = {"semitones": (-12, 12)}
    semitones: list[float] = _range(-3, 3)

    def apply(self, samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return acoustics.pitched(samples, _draw(self.semitones, rng))


@dataclass
class Silence(Augmentation):
    limits: ClassVar = {"before_secs": (0, 30), "after_secs": (0, 30)}
    before_secs: list[float] = _range(0, 1)
    after_secs: list[float] = _range(0, 2)

    def change(self, sound: Sound, rng: np.random.Generator) -> Sound:
        before, after = (round(_draw(seconds, rng) * SAMPLE_RATE) for seconds in (self.before_secs, self.after_secs))
        padded = np.pad(sound.samples, (before, after))
        return Sound(padded, sound.speech_share * len(sound.samples) / len(padded))


@dataclass
class Reverb(Augmentation):
    draws_noise = True
    limits: ClassVar = {"rt60_secs": (0.01, 10), "direct_db": (-40, 60)}
    rt60_secs: list[float] = _range(0.15, 0.7)
    direct_db: list[float] = _range(0, 15)

    def apply(self, samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        heard = acoustics.reverberated(samples, _draw(self.rt60_secs, rng), _draw(self.direct_db, rng), rng)
        return acoustics.as_loud_as(heard, samples)


@dataclass
class Equalizer(Augmentation):
    draws_noise = True
    limits: ClassVar = {"spread_db": (0, 40)}
    spread_db: list[float] = _range(3, 9)

    def apply(self, samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return acoustics.as_loud_as(acoustics.coloured(samples, _draw(self.spread_db, rng), rng), samples)


@dataclass
class NarrowBand(Augmentation):
    def apply(self, samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        narrow = resample(samples, SAMPLE_RATE, _TELEPHONE_RATE)
        return _fit(resample(narrow, _TELEPHONE_RATE, SAMPLE_RATE), len(samples))


@dataclass
class TelephoneBand(Augmentation):
    low_hz: float = 300.0
    high_hz: float = 3400.0

    def check(self, name: str) -> None:
        super().check(name)
        if not 0 < self.low_hz < self.high_hz < SAMPLE_RATE / 2:
            raise InputError(f"The augmentation '{name}' needs 0 < low_hz < high_hz < {SAMPLE_RATE // 2}.")

    def apply(self, samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        signal = require("scipy.signal", "The telephone band", "scipy")
        band = signal.butter(6, [self.low_hz, self.high_hz], "bandpass", fs=SAMPLE_RATE, output="sos")
        return signal.sosfilt(band, samples)


@dataclass
class MuLaw(Augmentation):
    def apply(self, samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return _through_codec(samples, "wav", "pcm_mulaw")


@dataclass
class ALaw(Augmentation):
    def apply(self, samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return _through_codec(samples, "wav", "pcm_alaw")


@dataclass
class LossyCodec(Augmentation):
    limits: ClassVar = {"kbps": (6, 256)}  # Opus's range
    kbps: list[float] = _range(6, 24)

    def apply(self, samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return _through_codec(samples, "ogg", "libopus", round(_draw(self.kbps, rng) * 1000))


AUGMENTATIONS: dict[str, type[Augmentation]] = {
    "gain": Gain,
    "white_noise": WhiteNoise,
    "pink_noise": PinkNoise,
    "household_noise": HouseholdNoise,
    "background_noise": FolderNoise,
    "speed": Speed,
    "pitch": Pitch,
    "silence": Silence,
    "reverb": Reverb,
    "equalizer": Equalizer,
    "8khz_resample": NarrowBand,
    "telephone_bandpass": TelephoneBand,
    "mulaw": MuLaw,
    "alaw": ALaw,
    "codec": LossyCodec,
}


def read_augmentations(entries: list[Any], key: str) -> list[Augmentation]:
    augmentations = []
    for entry in entries:
        options = dict(entry) if isinstance(entry, dict) else {"name": entry}
        name = normal_key(options.pop("name", ""))
        if name not in AUGMENTATIONS:
            raise InputError(f"{key}: unknown augmentation '{name}'. {suggestion(name, AUGMENTATIONS)}")
        augmentations.append(convert(options, AUGMENTATIONS[name], f"{key}.{name}"))
        augmentations[-1].check(name)
    return augmentations


def augment(samples: np.ndarray, augmentations: list[Augmentation], rng: np.random.Generator) -> np.ndarray:
    sound = Sound(samples)
    for augmentation in augmentations:
        if rng.random() < augmentation.p:
            changed, speech_share = augmentation.change(sound, rng)
            sound = Sound(changed.astype(np.float32), speech_share)
    return sound.samples
