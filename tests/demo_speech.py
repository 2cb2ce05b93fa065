"""The demo corpus's speech, and the real Whisper that hears it."""

from tests import runs
from ultravox.model.audio.waveforms import read_audio

WHISPER = "openai/whisper-tiny"
CORPUS = runs.ROOT / "ultravox/data/demo_corpus"


def samples(row):
    return read_audio(row["audio"], row["start"], row["end"])
