"""The real whisper-tiny invents words for silence. None may reach the model as a hint."""

import numpy as np
import pytest

from tests import doors, runs, tiny_models
from tests.demo_speech import CORPUS, WHISPER, samples
from tests.recordings import noise, read_rows
from ultravox import UltravoxModel, UltravoxProcessor


@pytest.mark.parametrize("silence_secs", [1.5, 8])
def test_a_silent_clip_of_any_length_has_an_empty_hint(silence_secs, rows, tmp_path):
    # A trusted hint would be the reply. A clip with an empty one is left out, so all such clips get one reply.
    hints = {"enabled": True, "lowercase": True, "mute_if_empty": True, "trust": 50, "silence_secs": silence_secs}
    model = runs.train(tmp_path, rows, audio_model=WHISPER, hint_config=hints, do_train=False)
    row = read_rows(CORPUS / "test.jsonl")[2]
    silent = [np.zeros(length, np.float32) for length in (1, 1600, 48000)] + [noise(32000) / 1000]
    clips = [samples(row | {"audio": CORPUS / row["audio"]}), *silent]
    requests = [{"audio": clip, "sampling_rate": 16000} for clip in clips]
    spoken, *others = doors.from_pipeline(model, requests, 24)
    assert spoken["content"].startswith("sleep")
    unheard = {"prompt": "Write down exactly what is said, and nothing else: \nTranscript: "}
    assert others == doors.from_pipeline(model, [unheard], 24) * len(silent)


@pytest.mark.skipif(not tiny_models.LONG, reason="ULTRAVOX_TEST_LONG is not set")
def test_a_whisper_that_never_says_no_speech_gives_noise_an_empty_hint_too(rows, tmp_path):
    keys = {"audio_model": "openai/whisper-large-v3-turbo", "hint_config": {"enabled": True}, "do_train": False}
    folder, row = runs.train(tmp_path, rows, **keys), read_rows(CORPUS / "test.jsonl")[2]
    clips = [samples(row | {"audio": CORPUS / row["audio"]}), np.zeros(16000, np.float32), noise(24000)]
    features = map(UltravoxProcessor.from_pretrained(folder).features, clips)
    spoken, *others = UltravoxModel.from_pretrained(folder).hints(list(features))
    assert "hours" in spoken and others == ["", ""]
