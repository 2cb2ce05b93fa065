"""Write the demo corpus: short commands, voiced by Piper's three public-domain voices.

Needs the `speak` extra. Piper samples noise, so a new run gives the same sentences in slightly different audio.
"""

import argparse
import itertools
import json
import random
from pathlib import Path
from typing import Any

import av
import numpy as np
from librosa.effects import trim

from ultravox.preparing.speak import DEFAULT_VOICES, load_voice, speak

RATE = 16_000
GAP_SECONDS = 0.1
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


def say(voice: Any, sentence: str, slowness: float) -> np.ndarray:
    samples = speak(voice, sentence.capitalize() + ".", length_scale=slowness)
    return trim(samples, top_db=45, frame_length=512, hop_length=160)[0]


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
    voices = {name.split("-")[1]: load_voice(name) for name in DEFAULT_VOICES}
    rng = random.Random(1)
    splits = split_sentences()
    for split, sentences in splits.items():
        rows = []
        for index, (name, voice) in enumerate(voices.items()):
            # One file per voice, as a thousand tiny files would take twice the space on disk.
            file, clips, start = f"{split}-{name}.opus", [], 0
            for sentence in sentences if split == "train" else sentences[index :: len(voices)]:
                clip = say(voice, sentence, rng.uniform(0.85, 1.05))
                clips += [clip, np.zeros(round(GAP_SECONDS * RATE), np.float32)]
                span = {"start": start / RATE, "end": (start + len(clip)) / RATE}
                rows.append({"audio": file, **span, "text": sentence, "speaker": name})
                start += len(clip) + len(clips[-1])
            write_opus(folder / file, np.concatenate(clips))
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    write_opus(folder / "example.opus", say(voices["john"], splits["test"][0], 1.0))


if __name__ == "__main__":
    main()
