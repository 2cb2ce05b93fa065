"""Exports a run, and reads a saved model as its users do."""

import os
import subprocess
import sys

from tests.recordings import noise
from ultravox import UltravoxModel, UltravoxProcessor, export


def exported(folder, *models, **flags):
    flags = {"check_samples": 1} | flags
    words = [word for name, value in flags.items() for word in (f"--{name}", str(value))]
    export.main(["--model", *map(str, models), "--output_dir", str(folder), *words])
    return folder


WITHOUT_THIS_PACKAGE = """
import sys
sys.modules["ultravox"] = None
import transformers
print(transformers.pipeline(model=sys.argv[1], trust_remote_code=True)(sys.argv[2], max_new_tokens=8))
"""


def answer_without_this_package(model, clip, scratch, **variables):
    environment = {**os.environ, "HF_MODULES_CACHE": str(scratch / "modules"), "PYTHONPATH": "", **variables}
    words = [sys.executable, "-c", WITHOUT_THIS_PACKAGE, str(model), clip]
    result = subprocess.run(
        words, capture_output=True, text=True, cwd=scratch, env=environment, stdin=subprocess.DEVNULL
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.removesuffix("\n")


def logits(folder):
    inputs = UltravoxProcessor.from_pretrained(folder)("go <|audio|> up", [noise(8000)])
    return UltravoxModel.from_pretrained(folder)(**inputs).logits
