"""Write the demo corpus: short commands, voiced by Piper's three public-domain voices.

Needs the `speak` extra. Piper samples noise, so a new run gives the same sentences in slightly different audio.
"""

import argparse
import itertools
import json
import random
from pathlib import Path

import av
import librosa
import numpy as np
from huggingface_hub import hf_hub_download
from piper import PiperVoice, SynthesisConfig

RATE = 16_000
GAP_SECONDS = 0.1
VOICES = {
    "ljspeech": "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
    "john": "en/en_US/john/medium/en_US-john-medium.onnx",
    "cori": "en/en_GB/cori/high/en_GB-cori-high.onnx",
}
ROOMS = ["kitchen", "bedroom", "office", "garage", "basement", "garden"]
NUMBERS = ["two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
GRAMMAR = [
    [["start the", "stop the", "check the"], ROOMS, ["fan", "heater", "radio", "camera"]],
    [["open the", "close the", "lock the"], ROOMS, ["door", "window"]],
    [["wait", "sleep", "record"], NUMBERS, ["seconds", "minutes", "hours"]],
    [["play", "pause"], ["music", "jazz", "news"], ["in the"], ROOMS],
    [["order", "count"], NUMBERS, ["apples", "bananas", "tickets", "candles"]],
    [["call", "message", "visit"], ["my"], ["mother", "sister", "doctor", "teacher"], ["now", "today", "tomorrow"]],
]
HELD_OUT = {"validation": 24, "test": 48}


def split_sentences() -> dict[str, list[str]]:
    sentences = [" ".join(words) for rule in GRAMMAR for words in itertools.product(*rule)]
    random.Random(0).shuffle(sentences)
    splits = {name: [sentences.pop() for _ in range(count)] for name, count in HELD_OUT.items()}
    return {**splits, "train": sentences}


def load_voice(model_file: str) -> PiperVoice:
    model, config = (hf_hub_download("rhasspy/piper-voices", model_file + suffix) for suffix in ("", ".json"))
    return PiperVoice.load(model, config)


def speak(voice: PiperVoice, sentence: str, slowness: float) -> np.ndarray:
    chunks = voice.synthesize(sentence.capitalize() + ".", SynthesisConfig(length_scale=slowness, volume=0.7))
    samples = np.concatenate([chunk.audio_float_array for chunk in chunks])
    samples = librosa.resample(samples, orig_sr=voice.config.sample_rate, target_sr=RATE)
    return librosa.effects.trim(samples, top_db=45, frame_length=512, hop_length=160)[0]


def write_opus(path: Path, samples: np.ndarray) -> None:
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libopus", rate=RATE, layout="mono")
        stream.bit_rate = 20_000
        frame = av.AudioFrame.from_ndarray(samples[None].astype(np.float32), format="flt", layout="mono")
        frame.sample_rate, frame.pts = RATE, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path(__file__).parents[1] / "ultravox/data/demo_corpus")
    folder = parser.parse_args().output
    folder.mkdir(parents=True, exist_ok=True)
    voices = {name: load_voice(file) for name, file in VOICES.items()}
    rng = random.Random(1)
    splits = split_sentences()
    for split, sentences in splits.items():
        rows = []
        for index, (name, voice) in enumerate(voices.items()):
            # One file per voice, as a thousand tiny files would take twice the space on disk.
            file, clips, start = f"{split}-{name}.opus", [], 0
            for sentence in sentences if split == "train" else sentences[index :: len(voices)]:
                clip = speak(voice, sentence, rng.uniform(0.85, 1.05))
                clips += [clip, np.zeros(round(GAP_SECONDS * RATE), np.float32)]
                span = {"start": start / RATE, "end": (start + len(clip)) / RATE}
                rows.append({"audio": file, **span, "text": sentence, "speaker": name})
                start += len(clip) + len(clips[-1])
            write_opus(folder / file, np.concatenate(clips))
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    write_opus(folder / "example.opus", speak(voices["john"], splits["test"][0], 1.0))


if __name__ == "__main__":
    main()
