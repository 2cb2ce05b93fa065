"""The settings that name and describe data sets."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ultravox.cli.value_checks import at_least, one_of
from ultravox.model.input_errors import InputError

CORPUS = Path(__file__).with_name("demo_corpus")
CROSS_ENTROPY = "CrossEntropy"
DISTILLATION = "KL_Divergence"
LOSS_MASK_TYPES = ("last_assistant", "all_assistant", "after_audio", "all")
# Applies when max_audio_duration_secs is unset: an hour-long call given whole is a mistake, not a training row.
LONGEST_CLIP_SECONDS = 600.0


def loss_name(key: str, value: str) -> str:
    name = one_of(key, value, (CROSS_ENTROPY, DISTILLATION, "ce", "kl"))
    return {"ce": CROSS_ENTROPY, "kl": DISTILLATION}.get(name, name)


@dataclass
class SetChoice:
    """An entry of train_sets, val_sets or eval_sets. `text_only` declares that its rows need no audio."""

    name: str
    weight: float = 1.0
    loss_function: str | None = None
    text_only: bool = False

    def check(self) -> None:
        if self.weight <= 0:
            raise InputError(f"The weight of '{self.name}' must be above 0. Remove the set to leave it out.")
        if self.loss_function is not None:
            self.loss_function = loss_name(f"loss_function of '{self.name}'", self.loss_function)


@dataclass
class DatasetArgs:
    """Limits and order for one group of sets."""

    max_samples: int | None = None
    """Use only the first rows of each set. Unset or -1: all."""
    max_audio_duration_secs: float | None = None
    """Skip and count rows with a longer clip. Unset or -1: 600."""
    shuffle: bool | None = None
    """Shuffle training rows (the default). Validation and scores do not depend on the order."""
    shuffle_seed: int | None = None
    """Seed of the order. Unset: the run's seed."""
    ignore_system_prompt: bool = False
    """Leave out the rows' system messages."""

    def check(self, key: str) -> None:
        self.max_samples = None if self.max_samples == -1 else self.max_samples
        self.max_audio_duration_secs = None if self.max_audio_duration_secs == -1 else self.max_audio_duration_secs
        at_least(1, self, "max_samples", prefix=f"{key}.")
        at_least(0.01, self, "max_audio_duration_secs", prefix=f"{key}.")
        at_least(0, self, "shuffle_seed", prefix=f"{key}.")


@dataclass
class SplitEntry:
    """`name` is the source's own name for a split, and `split` its use: train, validation or test."""

    name: str
    split: str | None = None
    num_samples: int | None = None


@dataclass
class EvalConfig:
    metric: str = "wer"
    args: dict[str, Any] = field(default_factory=dict)


@dataclass
class SetEntry:
    """An entry of data_sets or of the catalog. Unset fields come from `base`."""

    name: str
    base: str | None = None
    path: str | None = None
    subset: str | None = None
    splits: list[SplitEntry] | None = None
    audio_field: str | None = None
    user_template: str | None = None
    user_template_args: dict[str, Any] | None = None
    assistant_template: str | None = None
    transcript_template: str | None = None
    system_prompt_template: str | None = None
    eval_config: EvalConfig | None = None
    text_only: bool | None = None
