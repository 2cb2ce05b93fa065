"""Synthetic recordings, in which each word is a tone, and manifests of them."""

import json
from pathlib import Path

import av
import numpy as np
import soundfile

from tests.tiny_models import WORDS


def speech(text, rate=16000, word_seconds=0.2):
    time = np.arange(int(word_seconds * rate)) / rate
    tones = [
        np.sin(2 * np.pi * (300 + 330 * WORDS.index(word)) * time) * np.hanning(len(time)) for word in text.split()
    ]
    return (0.4 * np.concatenate(tones)).astype(np.float32)


def noise(samples, seed=0):
    return np.random.default_rng(seed).uniform(-0.3, 0.3, samples).astype(np.float32)


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def spoken_rows(folder, count, seed=0):
    """Rows whose clips and replies differ in length."""
    folder.mkdir(parents=True, exist_ok=True)
    rng, rows = np.random.default_rng(seed), []
    for index in range(count):
        text = " ".join(rng.choice(WORDS, 1 + index % 5))
        samples = speech(text, word_seconds=0.2 + index % 7 / 300)
        soundfile.write(folder / f"{index}.wav", samples, 16000)
        rows.append({"audio": f"{index}.wav", "text": text, "duration": len(samples) / 16000})
    return rows


def manifest(folder, count=16, seed=0):
    return write_rows(folder / "rows.jsonl", spoken_rows(folder, count, seed))


def varied_manifest(folder):
    """Eight rows with every kind of conversation."""
    rows = spoken_rows(folder, 8)
    rows[1] = {"prompt": "go up", "response": "no no"}
    rows[2] = {"audio": ["2.wav", "1.wav"], "text": ["one", "two up"], "prompt": "A: <|audio|> B: <|audio|> Both?"}
    earlier = [
        {"role": "system", "content": "go"},
        {"role": "user", "content": "one"},
        {"role": "assistant", "content": "yes"},
    ]
    rows[3]["messages"] = [
        *earlier,
        {"role": "user", "content": "<|audio|>"},
        {"role": "assistant", "content": "stop left"},
    ]
    rows[4] |= {"prompt": "Write this: <|audio|> now", "response": "right right right"}
    return write_rows(folder / "rows.jsonl", rows)


def write_encoded(path, channels, rate):
    """(channels, samples) in the usual codec of the path's suffix."""
    codecs = {".wav": "pcm_s16le", ".flac": "flac", ".mp3": "libmp3lame", ".m4a": "aac"}
    layout = "mono" if len(channels) == 1 else "stereo"
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codecs.get(path.suffix, "libopus"), rate=rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(channels), format="fltp", layout=layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
