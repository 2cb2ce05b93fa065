"""Changes to audio that make a model more robust, drawn from a generator that the caller seeds by row and pass."""

import dataclasses
import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from ultravox.cli.typed_values import convert, normal_key, suggestion
from ultravox.data.clips import Clip
from ultravox.model.input_errors import InputError, require
from ultravox.model.waveforms import SAMPLE_RATE, read_audio, resample

AUDIO_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".m4a", ".mp4", ".aac", ".webm", ".amr", ".aiff")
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


@dataclass
class Augmentation:
    """A list of numbers is one value, or the two ends of a range to draw from."""

    draws_noise: ClassVar[bool] = False
    p: float = 1.0

    def check(self, name: str) -> None:
        if not 0 <= self.p <= 1:
            raise InputError(f"p of the augmentation '{name}' must be from 0 to 1.")
        for key, value in vars(self).items():
            if isinstance(value, list) and len(value) not in (1, 2):
                raise InputError(f"{key} of the augmentation '{name}' must be a number or [lowest, highest].")

    @property
    def is_random(self) -> bool:
        ranged = any(isinstance(value, list) and min(value) < max(value) for value in vars(self).values())
        return self.draws_noise or ranged or 0 < self.p < 1

    def apply(self, samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        raise NotImplementedError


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

    def apply(self, samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        noise = self.noise(len(samples), rng)
        wanted_power = np.mean(samples**2) / 10 ** (_draw(self.snr_db, rng) / 10)
        return samples + noise * np.sqrt(wanted_power / max(float(np.mean(noise**2)), 1e-20))


@dataclass
class PinkNoise(WhiteNoise):
    def noise(self, length: int, rng: np.random.Generator) -> np.ndarray:
        spectrum = np.fft.rfft(rng.standard_normal(length))
        # Flat below 20 Hz, so that inaudible rumble does not take up the power.
        frequencies = np.fft.rfftfreq(length, 1 / SAMPLE_RATE).clip(min=20)
        return np.fft.irfft(spectrum / np.sqrt(frequencies), length)


@dataclass
class FolderNoise(WhiteNoise):
    path: str = ""

    def check(self, name: str) -> None:
        super().check(name)
        files = Path(self.path).expanduser().rglob("*") if self.path else ()
        self._files = tuple(sorted(str(file) for file in files if file.suffix.lower() in AUDIO_SUFFIXES))
        if not self._files:
            raise InputError(f"The augmentation '{name}' needs a path to a folder of audio files, not '{self.path}'.")

    def noise(self, length: int, rng: np.random.Generator) -> np.ndarray:
        file, seconds = self._files[rng.integers(len(self._files))], length / SAMPLE_RATE
        spare = (Clip(file).stated_seconds() or 0) - seconds - 1
        start = rng.uniform(0, spare) if spare > 0 else 0.0
        return np.resize(read_audio(file, start, start + seconds + 0.01 if spare > 0 else None), length)


@dataclass
class Speed(Augmentation):
    rate: list[float] = _range(0.9, 1.1)

    def check(self, name: str) -> None:
        super().check(name)
        if not 0.25 <= min(self.rate) <= max(self.rate) <= 4:
            raise InputError(f"rate of the augmentation '{name}' must be from 0.25 to 4.")

    def apply(self, samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        changed = resample(samples, SAMPLE_RATE * _draw(self.rate, rng), SAMPLE_RATE)
        return _fit(changed, max(len(changed), 1))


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
    kbps: list[float] = _range(6, 24)

    def check(self, name: str) -> None:
        super().check(name)
        if not 6 <= min(self.kbps) <= max(self.kbps) <= 256:
            raise InputError(f"kbps of the augmentation '{name}' must be from 6 to 256, which is Opus's range.")

    def apply(self, samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return _through_codec(samples, "ogg", "libopus", round(_draw(self.kbps, rng) * 1000))


AUGMENTATIONS: dict[str, type[Augmentation]] = {
    "gain": Gain,
    "white_noise": WhiteNoise,
    "pink_noise": PinkNoise,
    "background_noise": FolderNoise,
    "speed": Speed,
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
    for augmentation in augmentations:
        if rng.random() < augmentation.p:
            samples = augmentation.apply(samples, rng).astype(np.float32)
    return samples
