"""Voices text with Piper."""

import io
import json
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from huggingface_hub import hf_hub_download

from ultravox.cli.value_checks import at_least
from ultravox.data.augment.acoustics import household_noise
from ultravox.data.data_set import Row
from ultravox.model.audio.waveforms import SAMPLE_RATE, resample
from ultravox.model.input_errors import InputError, first_line, require
from ultravox.preparing.jobs import Job, Values, file_version, plain_columns
from ultravox.preparing.settings import SPOKEN_BATCH_ROWS, SpeakSettings
from ultravox.preparing.spoken_turns import spoken_messages, unanswered
from ultravox.runtime.ranks import join_ranks

# Trained on public-domain recordings.
DEFAULT_VOICES = ("en_US-ljspeech-medium", "en_US-john-medium", "en_GB-cori-high")
_MAX_CHARACTERS = 5000
_MAX_TAKES = 100
# spokenform would read "5 in the morning" as inches, and 007 as seven. Piper reads both rightly.
_LEFT_TO_PIPER = re.compile(r"(?<=\d )in\b|(?<![\w.,:/-])0\d+\b(?![.,:/-]\d)")


def load_voice(name: str) -> Any:
    piper = require("piper", "Speaking", "piper-tts")
    files = [name, f"{name}.json"]
    if not all(Path(file).is_file() for file in files):
        if not (match := re.fullmatch(r"(([a-z]+)_[A-Z]+)-(\w+)-(\w+)", name)):
            raise InputError(
                f"'{name}' is neither a Piper voice such as en_US-john-medium, nor an .onnx file with its .json."
            )
        folder = "/".join(match.group(2, 1, 3, 4))
        try:
            files = [hf_hub_download("rhasspy/piper-voices", f"{folder}/{name}.onnx{end}") for end in ("", ".json")]
        except OSError as error:
            raise InputError(f"Cannot download the voice '{name}': {first_line(error)}") from error
    # PiperVoice.load would take every core, whatever OMP_NUM_THREADS says. 0 is onnxruntime's own choice.
    runtime = require("onnxruntime", "Speaking", "piper-tts")
    options, threads = runtime.SessionOptions(), os.environ.get("OMP_NUM_THREADS", "")
    options.intra_op_num_threads = int(threads) if threads.isdecimal() else 0
    session = runtime.InferenceSession(files[0], options, providers=["CPUExecutionProvider"])
    return piper.PiperVoice(session, piper.PiperConfig.from_dict(json.loads(Path(files[1]).read_bytes())))


def as_people_say(text: str, language: str) -> str:
    """Piper reads a price, a time or a fraction sign by sign."""
    spokenform = require("spokenform", "Speaking")
    if not (any(map(str.isnumeric, text)) and spokenform.supports_language(language)):
        return text
    kept = [found.span() for found in _LEFT_TO_PIPER.finditer(text)]
    options = {"use_spacy": False, "expand_abbreviations": False, "protected_spans": kept}
    return spokenform.prepare(text, language=language, **options).spoken_text


def speak(voice: Any, text: str, **options: float) -> np.ndarray:
    settings = require("piper", "Speaking", "piper-tts").SynthesisConfig(volume=0.7, **options)
    text = as_people_say(text, voice.config.espeak_voice.partition("-")[0])
    chunks = [chunk.audio_float_array for chunk in voice.synthesize(text, settings)]
    if not chunks:
        raise InputError("The text has nothing to say aloud.")
    return resample(np.concatenate(chunks), voice.config.sample_rate, SAMPLE_RATE)


def _noise(rng: np.random.Generator) -> np.ndarray:
    """From a room that is all but silent, up to noise as loud as speech."""
    noise = household_noise(round(rng.uniform(1, 5) * SAMPLE_RATE), rng)
    return (noise * 10 ** (rng.uniform(-70, -18) / 20)).clip(-1, 1)


def _paces(settings: SpeakSettings) -> tuple[float, float]:
    paces = settings.pace or ([1.0] if settings.takes == 1 else [0.8, 1.2])
    if len(paces) > 2 or not all(0.5 <= pace <= 2 for pace in paces):
        raise InputError("--pace is a number from 0.5 to 2, or the lowest and highest of them, as in --pace 0.8 1.2.")
    return min(paces), max(paces)


def run(settings: SpeakSettings) -> None:
    if not 0 <= settings.noise_share <= 1:
        raise InputError(f"--noise_share must be from 0 to 1, not {settings.noise_share:g}.")
    if not (0 if settings.noise_share else 1) <= settings.takes <= _MAX_TAKES:
        raise InputError(f"--takes must be from 1 to {_MAX_TAKES}, or 0 with --noise_share, not {settings.takes}.")
    at_least(0, settings, "seed")
    paces, job = _paces(settings), Job(settings, ranks=join_ranks("cpu"))
    voices = [(Path(name).name, load_voice(name)) for name in settings.voices or DEFAULT_VOICES if settings.takes]

    def saved(values: Values, samples: np.ndarray, index: int, ending: str) -> Values:
        # Through memory, as libsndfile does not say why a write failed.
        soundfile.write(content := io.BytesIO(), samples, SAMPLE_RATE, format="FLAC")
        file = job.save_audio(f"{index:08}{ending}.flac", content.getvalue())
        return values | {"audio": file, "duration": len(samples) / SAMPLE_RATE}

    def read(row: Row, index: int) -> list[Values]:
        values, rng = plain_columns(row), np.random.default_rng([settings.seed, index])
        if not isinstance(text := values.get("text"), str) or not text.strip() or len(text) > _MAX_CHARACTERS:
            raise InputError(f"The row needs one 'text' of up to {_MAX_CHARACTERS} characters.")
        if values.get("messages"):
            values["messages"] = spoken_messages(values["messages"], text)
        rows = []
        for take in range(settings.takes):
            name, voice = voices[(index + take) % len(voices)]
            samples = speak(voice, text, length_scale=voice.config.length_scale / rng.uniform(*paces))
            spoken = values | {"speaker": name, "audio_source": "synthetic: Piper"}
            rows.append(saved(spoken, samples, index, f"-{take}" if take else ""))
        if int((index + 1) * settings.noise_share) > int(index * settings.noise_share):
            unspoken = unanswered(values) | {"text": "", "speaker": "noise", "audio_source": "synthetic: noise"}
            rows.append(saved(unspoken, _noise(rng), index, "-noise"))
        return rows

    versions = [file_version(name + ending) for name in settings.voices for ending in ("", ".json")]
    with job.run("Speaking", SPOKEN_BATCH_ROWS, read, tools=versions) as results:
        job.write(job.output.name, (row for rows in results() for row in rows))
