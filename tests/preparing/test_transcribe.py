import numpy as np
import pytest
import soundfile

from tests.recordings import read_rows, write_rows
from ultravox import api
from ultravox.model.audio.waveforms import read_audio
from ultravox.preparing.speech_spans import has_speech
from ultravox.preparing.transcribe import _is_loop
from ultravox.training.setup.demo import CORPUS

SPEECH = CORPUS / "example.opus"


def hiss(rng):
    return rng.normal(0, 10 ** rng.uniform(-4, -1), 32000)


def hum(rng):
    phase = 2 * np.pi * rng.choice([50, 60, 100, 120]) * np.arange(32000) / 16000
    tones = sum(np.sin(phase * number) / number for number in range(1, rng.integers(2, 9)))
    return 10 ** rng.uniform(-3, -1) * (tones + rng.normal(0, 0.02, 32000))


@pytest.mark.parametrize("seed", range(10))
def test_speech_is_told_from_hiss_and_hum_with_no_help_from_whisper(seed):
    rng, speech = np.random.default_rng(seed), read_audio(SPEECH)
    assert not any(map(has_speech, (hiss(rng), hum(rng), np.zeros(200))))
    assert has_speech(speech * 10 ** rng.uniform(-3, 0)) and has_speech(speech + np.resize(hum(rng), len(speech)))


def test_noise_gets_no_label_and_an_empty_label_is_left_alone(tmp_path):
    rng = np.random.default_rng(0)
    for make in (hiss, hum):
        soundfile.write(tmp_path / f"{make.__name__}.wav", make(rng), 16000, "FLOAT")
    rows = [{"audio": "hiss.wav"}, {"audio": "hum.wav"}, {"audio": str(SPEECH), "text": ""}, {"audio": str(SPEECH)}]
    keys = {"input": write_rows(tmp_path / "rows.jsonl", rows), "model": "openai/whisper-tiny", "language": "en"}
    kept, labelled = read_rows(api.transcribe(**keys, output=tmp_path / "out.jsonl"))
    assert kept["text"] == "" and "text_source" not in kept and len(labelled["text"].split()) > 2
    skipped = read_rows(tmp_path / "out.skipped.jsonl")
    assert [row["line"] for row in skipped if "No speech" in row["reason"]] == [1, 2]


def test_a_loop_is_told_from_long_speech(shared):
    spoken = " ".join(row["text"] for row in read_rows(shared / "speech/librispeech-mini/test.jsonl"))
    assert not _is_loop(spoken) and not _is_loop("No, no, no, no.")
    assert _is_loop(f"{spoken[:2000]} {'Thank you. ' * 80}")
