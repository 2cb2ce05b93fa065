"""Write a model as a clean folder for others to load with transformers."""

import logging
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from ultravox.cli.layered_settings import parse_settings
from ultravox.cli.terminal import run_command
from ultravox.cli.value_checks import one_of
from ultravox.model.input_errors import InputError


@dataclass
class ExportSettings:
    """What to export, and where."""

    NOT_YET_SUPPORTED: ClassVar = {"push_to_hub": [None], "quantize": [None]}

    model: str = ""
    """A run folder, a checkpoint folder or a Hub id."""
    output_dir: str = ""
    """A new or empty folder."""
    format: str = "hf"
    """hf: a transformers pipeline with LoRA merged. vllm and gguf are not supported yet."""


def main(argv: Sequence[str]) -> None:
    settings = parse_settings(ExportSettings, argv, "ultravox export", __doc__)
    if not (settings.model and settings.output_dir):
        raise InputError("Give --model and --output_dir.")
    if one_of("format", settings.format, ("hf", "vllm", "gguf")) != "hf":
        raise InputError(f"--format {settings.format} is not supported yet. Use hf.")

    from ultravox.publishing.clean_folder import export

    export(settings.model, Path(settings.output_dir).expanduser().absolute())
    logging.getLogger("ultravox").info("Wrote %s.", settings.output_dir)


if __name__ == "__main__":
    sys.exit(run_command(main))
