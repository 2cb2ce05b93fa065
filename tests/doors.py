"""Asks a model for its replies in each way that a user can."""

import contextlib
import io
import json
import logging
import os
import queue
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import torch

from tests.recordings import read_rows
from tests.runs import ROOT
from tests.serving.servers import audio, user
from ultravox import UltravoxModel, UltravoxPipeline, UltravoxProcessor, api, infer, serve

ALONE = ROOT / "tests/pipeline_alone.py"


def gist(message):
    """A message's text, and its calls by name and arguments."""
    functions = [call["function"] for call in message.get("tool_calls") or []]
    calls = [[function["name"], json.loads(function["arguments"])] for function in functions]
    return {"content": message["content"] or "", "calls": calls}


def requests_of(manifest):
    """The pipeline's request for each row."""
    return [
        {"audio": str(Path(manifest).parent / row["audio"])} | {key: row.get(key) for key in ("tools", "hot_words")}
        for row in read_rows(manifest)
    ]


def from_evaluate(model, manifest, folder, tokens, **options):
    """The lines of predictions.jsonl."""
    keys = {"eval_sets": [str(manifest)], "output_dir": str(folder), "eval_max_tokens": tokens}
    api.evaluate(model=str(model), data_type="float32", device="cpu", **keys, **options)
    return read_rows(folder / "predictions.jsonl")


def from_pipeline(model, requests, tokens, **options):
    loaded = UltravoxModel.from_pretrained(model, dtype=torch.float32)
    pipeline = UltravoxPipeline(loaded, processor=UltravoxProcessor.from_pretrained(model), device="cpu")
    return list(map(gist, pipeline(requests, max_new_tokens=tokens, return_message=True, **options)))


def _reply_flags(model, tokens):
    return ["--model", str(model), "--max_new_tokens", str(tokens), "--data_type", "float32", "--device", "cpu"]


def from_infer(model, clip, tokens):
    """For a reply that is all text or all calls. Those are printed as lines of JSON."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        infer.main([*_reply_flags(model, tokens), "--audio", clip])
    text = printed.getvalue().removesuffix("\n")
    if not text.startswith('{"name": '):
        return {"content": text, "calls": []}
    return {"content": "", "calls": [[call["name"], call["arguments"]] for call in map(json.loads, text.splitlines())]}


def from_serve(model, clips, tokens):
    """The command runs on this thread, which alone gets signals. A client asks from another, and then ends it."""
    addresses = queue.SimpleQueue()

    class Announcement(logging.Handler):
        def emit(self, record):
            if found := re.search(r"http://127\.0\.0\.1:\d+/v1", record.getMessage()):
                addresses.put(found[0])

    def ask_all():
        if not (address := addresses.get()):
            return None
        try:
            with httpx.Client(base_url=address, timeout=120, trust_env=False) as http:
                bodies = [{"model": "any", "messages": [user(audio(Path(clip).read_bytes()))]} for clip in clips]
                answers = [http.post("/chat/completions", json=body).raise_for_status().json() for body in bodies]
            return [gist(answer["choices"][0]["message"]) for answer in answers]
        finally:
            signal.raise_signal(signal.SIGTERM)

    logger, announcement = logging.getLogger("ultravox"), Announcement()
    logger.addHandler(announcement)
    on_sigterm = signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        with ThreadPoolExecutor(1) as client:
            replies = client.submit(ask_all)
            try:
                serve.main([*_reply_flags(model, tokens), "--port", "0"])
            finally:
                addresses.put(None)
        return replies.result()
    finally:
        signal.signal(signal.SIGTERM, on_sigterm)
        logger.removeHandler(announcement)


@contextlib.contextmanager
def remote_code(scratch, **variables):
    """Gives a function that asks a folder's own code, in one other process that cannot import this package.

    That function raises RuntimeError with the error that the other process met.
    """
    environment = {**os.environ, "HF_MODULES_CACHE": str(scratch / "modules"), "PYTHONPATH": "", **variables}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-P", ALONE], cwd=scratch, env=environment, **pipes) as process:

        def ask(model, requests, tokens):
            print(json.dumps([str(model), requests, tokens]), file=process.stdin, flush=True)
            answer = json.loads(process.stdout.readline())
            if "error" in answer:
                raise RuntimeError(answer["error"])
            return list(map(gist, answer["messages"]))

        yield ask
