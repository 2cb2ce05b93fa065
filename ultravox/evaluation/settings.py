"""The options of `evaluate`. The docstrings are the text of `--help`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ultravox.cli.layered_settings import structured
from ultravox.cli.value_checks import at_least, one_of
from ultravox.data.settings import DatasetArgs, SetChoice, SetEntry
from ultravox.evaluation.decoding_settings import DecodingSettings
from ultravox.model.input_errors import InputError

_REFERENCE_LINES = ("whisper", "llm", "cascade")


@dataclass
class JudgeSettings:
    """The LLM that judges the sets whose metric is judge. It replaces any that a set names."""

    model: str | None = None
    """A Hub id or a folder or, with server_url, the model's name on that server."""
    server_url: str | None = None
    """An OpenAI-compatible server, as in http://localhost:8000/v1. Its key is read from OPENAI_API_KEY."""
    max_tokens: int | None = None
    """The longest verdict, reasoning included. Unset: 16, or 1024 on a server."""
    options: dict[str, Any] = structured(dict)
    """More fields for each request to the server. A null removes one, as in '{temperature: null}'."""


@dataclass(kw_only=True)
class ScoringSettings:
    """The keys that `train` and `evaluate` share."""

    eval_sets: Sequence[SetChoice] = structured()
    """Data that the model answers and is scored on: paths or names of sets."""
    data_sets: Sequence[SetEntry] = structured()
    """Named sets, with templates over their columns and an eval_config."""
    eval_dataset_args: DatasetArgs = field(default_factory=DatasetArgs)
    eval_augmentations: list[Any] = structured()
    """Changes to the audio of eval_sets, each a name or '{name, p, ...}'."""
    max_skipped_share: float = 0.1
    """Stop when more than this share of the rows cannot be used."""
    eval_batch_size: int = 16
    """Rows per process when generating for eval_sets."""
    eval_max_tokens: int = 256
    """The longest reply generated for eval_sets."""
    eval_temperature: float = 0.0
    """Sampling temperature for eval_sets. 0 is greedy."""
    eval_references: list[str] = structured()
    """Lines to compare with: whisper (the encoder's own), llm (reading the transcript), cascade (both in turn)."""
    eval_judge: JudgeSettings = field(default_factory=JudgeSettings)
    eval_turns: str = "last_assistant"
    """The turns of a row that are answered and scored: last_assistant or all_assistant."""
    group_by: str | None = None
    """A column of eval_sets. The rows with each of its values are also scored apart."""

    def check_scoring_keys(self) -> None:
        at_least(1, self, "eval_batch_size", "eval_max_tokens")
        at_least(0, self, "eval_temperature", "max_skipped_share")
        at_least(1, self.eval_judge, "max_tokens", prefix="eval_judge.")
        self.eval_references = [one_of("eval_references", name, _REFERENCE_LINES) for name in self.eval_references]
        self.eval_turns = one_of("eval_turns", self.eval_turns, ("last_assistant", "all_assistant"))
        self.eval_dataset_args.check("eval_dataset_args")


@dataclass
class EvaluateSettings(ScoringSettings, DecodingSettings):
    """Evaluation keys. A --config_path file may be a training recipe, whose other keys are passed over."""

    model: str = ""
    """A run folder, a checkpoint folder, a Hub id or wandb://entity/project/artifact:version."""
    output_dir: str | None = None
    """Where results.json, predictions.jsonl and report.html go. Unset: runs/evaluation."""
    seed: int = 42
    """Seeds sampling and augmentation."""
    data_type: str = "auto"
    """auto, bfloat16, float16 or float32."""
    device: str = "auto"
    """auto, cpu, cuda or mps."""
    torch_compile: bool | None = None
    """Compile the layers: true, false or auto. Unset: auto, which does where there are enough rows to repay it."""
    use_fsdp: bool = False
    """Shard the model over the processes."""
    num_processes: int | None = None
    """Processes that share the rows. Unset: one or, with use_fsdp, one per GPU or two on CPU."""
    cache_dir: str | None = None
    """Where row counts of streams, and compiled code, are kept. Unset: ~/.cache/ultravox."""

    def check(self) -> None:
        if not (self.model and self.eval_sets):
            raise InputError("Give --model and --eval_sets.")
        at_least(1, self, "num_processes")
        at_least(0, self, "seed")
        super().check()
        self.check_scoring_keys()
