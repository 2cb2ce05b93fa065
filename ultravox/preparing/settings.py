"""The options of each `prepare` task. The docstrings are the text of `--help`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ultravox.cli.layered_settings import structured
from ultravox.data.settings import SetChoice, SetEntry
from ultravox.training.setup.settings import TrainSettings

SPOKEN_BATCH_ROWS = 16


@dataclass
class CheckSettings(TrainSettings):
    """Decode every row, and report on the data as a recipe's model would see it. Takes train's keys too."""

    input: Sequence[SetChoice] = structured()
    """The sets to check. Unset: the recipe's train_sets, val_sets and eval_sets."""
    output: str | None = None
    """A new JSONL file for the unusable rows, which are also printed."""


@dataclass
class TaskSettings:
    input: str = ""
    """A manifest, a folder, a glob, or the name of a set."""
    output: str = ""
    """The JSONL manifest to write; for split and pack, a folder."""
    input_split: str = "train"
    """Which split of a named set to read: train, validation or test."""
    max_samples: int | None = None
    """Use only the first rows."""
    data_sets: Sequence[SetEntry] = structured()
    """Named sets, as for train."""
    cache_dir: str | None = None
    """Where row counts of streams are kept. Unset: ~/.cache/ultravox."""


@dataclass
class SplitSettings(TaskSettings):
    """Divide a set into train.jsonl, validation.jsonl and test.jsonl."""

    group_by: str | None = None
    """A column whose values each stay in one split, as recordings do; audio for none. Unset: speaker and text."""
    validation: float = 0.1
    """The share of rows for validation."""
    test: float = 0.1
    """The share of rows for testing."""
    seed: int = 42
    """Seeds the division."""


@dataclass
class SegmentSettings(TaskSettings):
    """Cut long recordings into rows: by the subtitles beside them, or else at pauses."""

    max_seconds: float = 30.0
    """The longest row."""
    pause_seconds: float = 2.0
    """A pause of this length always ends a row. Shorter ones do, longest first, only to keep within max_seconds."""
    by_channel: bool = False
    """Cut each channel at its own pauses, as for a call with a side on each. Subtitles are of the mix."""
    threshold: float = 0.5
    """How sure the detector must be that it hears speech. Lower it for faint speech, and raise it in noise."""


# The kinds of row that `expand` makes, with their weights.
KINDS = {
    "order": 27,
    "aside": 4,
    "new_name": 10,
    "two": 9,
    "dialogue": 6,
    "talk": 15,
    "near_miss": 16,
    "other_intent": 10,
    "unknown_name": 3,
}


@dataclass
class ExpandSettings:
    """Draw sentences from Home Assistant's templates, each with the tool calls that it means, or with none."""

    input: list[str] = structured()
    """Files of templates, folders of them, or Home Assistant's intents as a checkout or as JSON. Merged in order."""
    output: str = ""
    """The JSONL manifest to write."""
    language: str | None = None
    """The language to take from a folder that has several, as a code such as de. Unset: that of the other files."""
    intents: list[str] = structured()
    """The intents that become tools. The others' sentences get no call. Unset: all."""
    count: int = 1000
    """Rows to draw."""
    kinds: dict[str, Any] = structured(dict)
    """The kinds of row to make, with their weights, as in '{order: 3, talk: 1}'. Unset: all, in a safe mix."""
    optional_share: float = 0.5
    """How often a part in [brackets] is spoken."""
    seed: int = 42
    """Seeds the draws."""


@dataclass
class SharedTaskSettings(TaskSettings):
    num_processes: int | None = None
    """Processes that share the rows. Unset: one per GPU or, for speak, one per core."""


@dataclass
class ModelTaskSettings(SharedTaskSettings):
    batch_size: int = 16
    """Rows at a time."""
    device: str = "auto"
    """auto, cpu, cuda or mps."""
    data_type: str = "auto"
    """auto, bfloat16, float16 or float32."""


@dataclass
class RespondSettings(ModelTaskSettings):
    """Have an LLM write a reply to each transcript, for distillation to train on."""

    model: str = ""
    """The LLM that you will train with: a Hub id or a folder, or its name on the server."""
    server_url: str | None = None
    """An OpenAI-compatible server, such as http://localhost:8000/v1. Its key is read from OPENAI_API_KEY."""
    prompt: str | None = None
    """The user's turn, with <|audio|> where the speech goes. Unset: the row's own, or the speech alone."""
    continuation: bool = False
    """Ask for a continuation of the text in under 50 words, and also store it in the column continuation."""
    language: str | None = None
    """The language that the continuation's prompt names, as a code such as de."""
    max_tokens: int = 128
    """The longest reply."""


@dataclass
class TranscribeSettings(ModelTaskSettings):
    """Label recordings with Whisper. Rows that have text keep it."""

    model: str = "openai/whisper-small"
    """A Whisper model: a Hub id or a folder."""
    language: str | None = None
    """The spoken language, as a code such as de. Unset: Whisper guesses for each clip."""


@dataclass
class SpeakSettings(SharedTaskSettings):
    """Voice the text column with Piper. In a row's messages, the clip takes the sentence's place."""

    voices: list[str] = structured()
    """Piper voices to take in turn: names such as en_US-john-medium, or .onnx files. Unset: three English ones."""
    takes: int = 1
    """Clips of each row, each in the next voice and at a pace of its own. 0 makes only the noise of noise_share."""
    pace: list[float] = structured()
    """The speed of speech, or the lowest and highest to draw from. Unset: 1, or 0.8 1.2 with several takes."""
    noise_share: float = 0.0
    """For this share of the rows, add a clip of noise with no speech, to which the reply is empty."""
    seed: int = 42
    """Seeds the paces and the noise. Piper's own variation cannot be seeded."""


@dataclass
class PackSettings(TaskSettings):
    """Write Parquet shards with the audio inside."""

    rows_per_shard: int = 1000
    """Rows in each shard."""


TASKS: dict[str, type] = {
    "check": CheckSettings,
    "split": SplitSettings,
    "segment": SegmentSettings,
    "expand": ExpandSettings,
    "respond": RespondSettings,
    "transcribe": TranscribeSettings,
    "speak": SpeakSettings,
    "pack": PackSettings,
}
