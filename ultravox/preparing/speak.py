"""Voices text with Piper."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from huggingface_hub import hf_hub_download

from ultravox.data.clips import Clip
from ultravox.data.data_set import Row
from ultravox.model.input_errors import InputError, first_line, require
from ultravox.model.waveforms import SAMPLE_RATE, resample
from ultravox.preparing.jobs import Job, Values, plain_columns, write_jsonl
from ultravox.preparing.settings import SpeakSettings

# Trained on public-domain recordings.
DEFAULT_VOICES = ("en_US-ljspeech-medium", "en_US-john-medium", "en_GB-cori-high")
_BATCH_ROWS = 16
_MAX_CHARACTERS = 5000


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
    return piper.PiperVoice.load(*files)


def speak(voice: Any, text: str, **options: float) -> np.ndarray:
    settings = require("piper", "Speaking", "piper-tts").SynthesisConfig(volume=0.7, **options)
    chunks = [chunk.audio_float_array for chunk in voice.synthesize(text, settings)]
    if not chunks:
        raise InputError("The text has nothing to say aloud.")
    return resample(np.concatenate(chunks), voice.config.sample_rate, SAMPLE_RATE)


def run(settings: SpeakSettings) -> None:
    job = Job(settings)
    voices = [(Path(name).name, load_voice(name)) for name in settings.voices or DEFAULT_VOICES]

    def read(row: Row, index: int) -> Values:
        values = plain_columns(row)
        if not isinstance(text := values.get("text"), str) or len(text) > _MAX_CHARACTERS:
            raise InputError(f"The row needs one 'text' of up to {_MAX_CHARACTERS} characters.")
        name, voice = voices[index % len(voices)]
        samples, file = speak(voice, text), job.audio_folder / f"{index:08}.flac"
        job.audio_folder.mkdir(parents=True, exist_ok=True)
        soundfile.write(file, samples, SAMPLE_RATE)
        spoken = {"audio": [Clip(str(file))], "duration": len(samples) / SAMPLE_RATE, "speaker": name}
        return job.manifest_row(values | spoken | {"audio_source": "synthetic: Piper"}, index)

    with job.run("Speaking", _BATCH_ROWS, read) as results:
        write_jsonl(job.output, results())
