"""The options of `export`. The docstrings are the text of `--help`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from ultravox.cli.layered_settings import structured
from ultravox.cli.value_checks import at_least, one_of
from ultravox.data.settings import SetChoice
from ultravox.model.input_errors import InputError


@dataclass
class ExportSettings:
    """What to export, and where."""

    model: list[str] = field(default_factory=list)
    """A run folder, a checkpoint folder, a Hub id or wandb://. The weights of several are averaged."""
    output_dir: str = ""
    """A new or empty folder. It may be left out with push_to_hub."""
    format: str = "hf"
    """hf (a transformers pipeline), vllm, or gguf (for llama.cpp). LoRA is merged in each."""
    push_to_hub: str | None = None
    """Upload to this repository, as owner/name, and check what arrived."""
    public: bool = False
    """Allow the repository to be public. Without this it is private."""
    quantize: str | None = None
    """int4 or int8: pack the LLM's linear layers, as a QAT run trained them or else by plain rounding."""
    group_size: int | None = None
    """Weights that share a scale, with quantize. Unset: the QAT run's, or 32."""
    results: str | None = None
    """A results.json whose scores go on the model card. Unset: the run's own, if the export is that same model."""
    check_sets: Sequence[SetChoice] = structured()
    """Audio on which the export is compared with its source. Unset: the run's data, or the demo corpus."""
    check_samples: int = 8
    """How many rows that check uses. 0 turns it off."""
    keep_failed: bool = False
    """Write and upload an export that fails that check. Its card says that it failed."""

    @property
    def bits(self) -> int | None:
        return int(self.quantize.removeprefix("int")) if self.quantize else None

    def check(self) -> None:
        if not (self.model and (self.output_dir or self.push_to_hub)):
            raise InputError("Give --model, and --output_dir or --push_to_hub.")
        self.format = one_of("format", self.format, ("hf", "vllm", "gguf"))
        self.quantize = self.quantize and one_of("quantize", self.quantize, ("int4", "int8"))
        at_least(2, self, "group_size")
        at_least(0, self, "check_samples")
        if self.group_size and (self.group_size % 2 or not self.quantize):
            raise InputError("group_size must be even, and needs --quantize.")
        if self.quantize and self.format == "vllm":
            raise InputError("vLLM cannot read these packed weights. Leave out --quantize, or use --format hf or gguf.")
        if self.public and not self.push_to_hub:
            raise InputError("--public needs --push_to_hub.")
        if self.push_to_hub and not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", self.push_to_hub):
            raise InputError(f"push_to_hub must be a repository such as owner/name, not '{self.push_to_hub}'.")
