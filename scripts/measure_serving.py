"""Starts `ultravox serve`, and measures its throughput and time to the first token with one client and with many.

Usage: python scripts/measure_serving.py MANIFEST.jsonl --model MODEL [other flags of serve]
Each client streams one request after another through the `openai` package. Both rounds ask about the same clips.
The times of the first token and the whole reply are medians, and the CPU time is the server's.
"""

import argparse
import base64
import io
import itertools
import json
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import openai
import psutil
import soundfile

from ultravox.model.audio.waveforms import SAMPLE_RATE, read_audio

_REQUEST_NUMBERS = itertools.count()
_HEADER = """| Clients | Requests | Requests/s | Reply tokens/s | First token (95%) | Whole reply | CPU time each |
|---|---|---|---|---|---|---|"""


@dataclass(frozen=True)
class Timing:
    first_token: float
    whole: float
    tokens: int
    reply: str


def _messages(waveform: np.ndarray) -> list[Any]:
    """The first samples' lowest bits hold a number, so that the server cannot reuse an earlier request's clip."""
    samples, number = (waveform.clip(-1, 1) * 32767).astype(np.int16), next(_REQUEST_NUMBERS)
    samples[:15] = samples[:15] & ~1 | number >> np.arange(15) & 1
    soundfile.write(file := io.BytesIO(), samples, SAMPLE_RATE, format="WAV")
    part = {"type": "input_audio", "input_audio": {"data": base64.b64encode(file.getvalue()).decode(), "format": "wav"}}
    return [{"role": "user", "content": [part]}]


def _ask(client: Any, messages: list[Any]) -> Timing:
    began = time.perf_counter()
    stream = client.chat.completions.create(
        model="", messages=messages, stream=True, stream_options={"include_usage": True}
    )
    first = next(stream)  # the server sends nothing before the first token
    first_token = time.perf_counter() - began
    chunks: list[Any] = [first, *stream]
    last = chunks.pop()
    deltas = [chunk.choices[0].delta for chunk in chunks]
    reply = "".join(
        (one.content or "") + "".join(str(call.function) for call in one.tool_calls or []) for one in deltas
    )
    return Timing(first_token, time.perf_counter() - began, last.usage.completion_tokens, reply)


def _round(client: Any, server: Any, clips: list[np.ndarray], clients: int) -> tuple[float, list[str]]:
    """Prints a row of the table, and returns the requests a second and the replies."""
    requests = [_messages(clip) for clip in clips]
    began, spent = time.perf_counter(), sum(server.cpu_times()[:2])
    with ThreadPoolExecutor(clients) as pool:
        timings = list(pool.map(_ask, itertools.repeat(client), requests))
    seconds, firsts = time.perf_counter() - began, np.percentile([one.first_token for one in timings], [50, 95])
    print(
        f"| {clients} | {len(clips)} | {len(clips) / seconds:.2f} | {sum(one.tokens for one in timings) / seconds:.1f} "
        f"| {firsts[0]:.2f} s ({firsts[1]:.2f} s) | {np.median([one.whole for one in timings]):.2f} s "
        f"| {(sum(server.cpu_times()[:2]) - spent) / len(clips):.2f} s |",
        flush=True,
    )
    return len(clips) / seconds, [one.reply for one in timings]


def measure(client: Any, server: Any, clips: list[np.ndarray], clients: int, repeats: int) -> None:
    _ask(client, _messages(clips[0]))  # the first request pays for what loads late
    print(f"{len(clips)} clips, of {np.mean([len(clip) for clip in clips]) / SAMPLE_RATE:.1f} s on average.\n")
    print(_HEADER)
    (alone, replies), (together, others) = (
        _round(client, server, *one) for one in [(clips, 1), (clips * repeats, clients)]
    )
    same = sum(one == other for one, other in zip(replies * repeats, others, strict=True))
    print(f"\n{together / alone:.2f}x the throughput. {same} of {len(others)} replies were those of the one client.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("manifest", type=Path, help="JSONL rows with an `audio` path.")
    parser.add_argument("--clips", type=int, default=32, help="How many of its first rows to use.")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=5, help="How often the many clients ask about each clip.")
    given, flags = parser.parse_known_args()
    rows = map(json.loads, given.manifest.read_text(encoding="utf-8").splitlines()[: given.clips])
    clips = [read_audio(given.manifest.parent / row["audio"]) for row in rows]
    command = [sys.executable, "-m", "ultravox.serve", "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stderr or ():
                print(line, end="", file=sys.stderr)
                if url := re.search(r"^Serving .* at (http://\S+/v1)", line):
                    client = openai.OpenAI(base_url=url[1], api_key="none", max_retries=0)
                    return measure(client, psutil.Process(server.pid), clips, given.clients, given.repeats)
            sys.exit("The server did not start.")
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
