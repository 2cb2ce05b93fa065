"""Changes to audio that make a model more robust, drawn from a generator that the caller seeds by row and pass."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ultravox.cli.typed_values import convert, normal_key, suggestion
from ultravox.data.augment import acoustics, channels
from ultravox.data.clips import AUDIO_SUFFIXES
from ultravox.data.sources.text_files import file_version
from ultravox.model.audio.waveforms import SAMPLE_RATE
from ultravox.model.input_errors import InputError


class Range(NamedTuple):
    """An option that is drawn at each use: its default ends, and the limits of those that a user may give."""

    default: list[float]
    lowest: float = -math.inf
    highest: float = math.inf


class Kind(NamedTuple):
    """`effect` takes the samples and the options, and with `draws_noise` a generator too.

    One that has `snr_db` takes a length in place of the samples, and gives a noise to add.
    """

    effect: Callable[..., np.ndarray]
    options: dict[str, Range | float | str]
    draws_noise: bool = False


_SNR = Range([10, 30])
AUGMENTATIONS = {
    "gain": Kind(channels.amplified, {"gain_db": Range([-12, 6])}),
    "white_noise": Kind(acoustics.white_noise, {"snr_db": _SNR}, draws_noise=True),
    "pink_noise": Kind(acoustics.pink_noise, {"snr_db": _SNR}, draws_noise=True),
    "household_noise": Kind(acoustics.household_noise, {"snr_db": _SNR}, draws_noise=True),
    "background_noise": Kind(acoustics.recorded_noise, {"snr_db": _SNR, "path": ""}, draws_noise=True),
    "speed": Kind(acoustics.hastened, {"rate": Range([0.9, 1.1], 0.25, 4)}),
    "pitch": Kind(acoustics.pitched, {"semitones": Range([-3, 3], -12, 12)}),
    "silence": Kind(acoustics.with_silence, {"before_secs": Range([0, 1], 0, 30), "after_secs": Range([0, 2], 0, 30)}),
    "reverb": Kind(
        acoustics.in_a_room,
        {"rt60_secs": Range([0.15, 0.7], 0.01, 10), "direct_db": Range([0, 15], -40, 60)},
        draws_noise=True,
    ),
    "equalizer": Kind(acoustics.equalized, {"spread_db": Range([3, 9], 0, 40)}, draws_noise=True),
    "8khz_resample": Kind(channels.narrowed, {}),
    "telephone_bandpass": Kind(channels.band_passed, {"low_hz": 300.0, "high_hz": 3400.0}),
    "mulaw": Kind(lambda samples: channels.through_codec(samples, "wav", "pcm_mulaw"), {}),
    "alaw": Kind(lambda samples: channels.through_codec(samples, "wav", "pcm_alaw"), {}),
    "codec": Kind(
        lambda samples, kbps: channels.through_codec(samples, "ogg", "libopus", kbps), {"kbps": Range([6, 24], 6, 256)}
    ),
    "telephone_codec": Kind(
        lambda samples, kbps: channels.through_codec(channels.narrowed(samples), "ogg", "libopus", kbps),
        {"kbps": Range([6, 12], 6, 256)},
    ),
}


@dataclass(frozen=True)
class Augmentation:
    """A list among `options` is one value, or the two ends of a range to draw from.

    `files` has each noise file's version, as the cache names frames by these fields and must notice a new file.
    """

    name: str
    p: float
    options: dict[str, Any]
    files: list[tuple[str, tuple[int, int]]] = field(default_factory=list)

    @property
    def is_random(self) -> bool:
        ranged = any(isinstance(value, list) and min(value) < max(value) for value in self.options.values())
        return AUGMENTATIONS[self.name].draws_noise or ranged or 0 < self.p < 1

    def apply(self, samples: np.ndarray, speech_share: float, rng: np.random.Generator) -> np.ndarray:
        """`speech_share` is how much of `samples` is the clip itself, and not silence that was added."""
        kind = AUGMENTATIONS[self.name]
        if "snr_db" not in self.options:
            drawn = {key: _draw(value, rng) for key, value in self.options.items()}
            return kind.effect(samples, **drawn, **({"rng": rng} if kind.draws_noise else {}))
        file = {"file": self.files[rng.integers(len(self.files))][0]} if self.files else {}
        noise = kind.effect(len(samples), rng, **file)
        wanted_power = np.mean(samples**2) / speech_share / 10 ** (_draw(self.options["snr_db"], rng) / 10)
        return samples + noise * np.sqrt(wanted_power / max(float(np.mean(noise**2)), 1e-20))


def _draw(value: Any, rng: np.random.Generator) -> Any:
    return float(rng.uniform(min(value), max(value))) if isinstance(value, list) else value


def _option(name: str, key: str, given: dict[str, Any], declared: Range | float | str) -> Any:
    described = f"{key} of the augmentation '{name}'"
    if not isinstance(declared, Range):
        return convert(given.get(key, declared), type(declared), described)
    ends = convert(given.get(key, declared.default), list[float], described)
    if len(ends) not in (1, 2):
        raise InputError(f"{described} must be a number or [lowest, highest].")
    if not declared.lowest <= min(ends) <= max(ends) <= declared.highest:
        raise InputError(f"{described} must be from {declared.lowest:g} to {declared.highest:g}.")
    return ends


def _augmentation(given: dict[str, Any], key: str) -> Augmentation:
    if (name := normal_key(given.pop("name", ""))) not in AUGMENTATIONS:
        raise InputError(f"{key}: unknown augmentation '{name}'. {suggestion(name, AUGMENTATIONS)}")
    declared = AUGMENTATIONS[name].options | {"p": 1.0}
    if unknown := given.keys() - declared.keys():
        raise InputError(f"Unknown key '{key}.{name}.{min(unknown)}'. {suggestion(min(unknown), declared)}")
    options = {option: _option(name, option, given, declared[option]) for option in declared}
    if not 0 <= (p := options.pop("p")) <= 1:
        raise InputError(f"p of the augmentation '{name}' must be from 0 to 1.")
    if "low_hz" in options and not 0 < options["low_hz"] < options["high_hz"] < SAMPLE_RATE / 2:
        raise InputError(f"The augmentation '{name}' needs 0 < low_hz < high_hz < {SAMPLE_RATE // 2}.")
    found = Path(options["path"]).expanduser().rglob("*") if options.get("path") else ()
    files = sorted(str(file) for file in found if file.suffix.lower() in AUDIO_SUFFIXES and file.is_file())
    if "path" in options and not files:
        raise InputError(f"The augmentation '{name}' needs a path to a folder of audio files, not '{options['path']}'.")
    return Augmentation(name, p, options, [(file, file_version(file)) for file in files])


def read_augmentations(entries: list[Any], key: str) -> list[Augmentation]:
    mappings = (entry if isinstance(entry, dict) else {"name": entry} for entry in entries)
    return [_augmentation({normal_key(name): value for name, value in one.items()}, key) for one in mappings]


def augment(samples: np.ndarray, augmentations: list[Augmentation], rng: np.random.Generator) -> np.ndarray:
    speech_share = 1.0
    for augmentation in augmentations:
        if rng.random() < augmentation.p:
            length, samples = len(samples), augmentation.apply(samples, speech_share, rng).astype(np.float32)
            if augmentation.name == "silence":
                speech_share = speech_share * length / len(samples)
    return samples
