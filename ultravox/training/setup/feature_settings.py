"""The groups of training keys that turn a feature on. The docstrings are the text of `--help`."""

from dataclasses import dataclass
from typing import Any

from ultravox.cli.value_checks import at_least, one_of
from ultravox.model.input_errors import InputError

INTEGER_GROUP_SIZE = 32
_NF4_GROUP_SIZES = (64, 32, 128, 256, 512, 1024)


@dataclass
class QuantizationSettings:
    """How the LLM's linear layers are quantized."""

    mode: str | None = None
    """nf4 holds them in 4 bits (QLoRA). qat trains for an integer export. Unset: neither, or the loaded model's."""
    bits: int | None = None
    """4, or 8 with qat. Unset: 4."""
    group_size: int | None = None
    """Weights that share a scale. Unset: 64 for nf4, and 32 for qat."""

    def check(self) -> None:
        if (
            self.mode is None
            or (mode := one_of("quantization_config.mode", self.mode, ("nf4", "qat", "none"))) == "none"
        ):
            if self.mode is None and (self.bits or self.group_size):
                raise InputError("quantization_config needs a mode: nf4 or qat.")
            self.mode = self.bits = self.group_size = None
            return
        at_least(2, self, "bits", "group_size", prefix="quantization_config.")
        self.mode, self.bits = mode, self.bits or 4
        self.group_size = self.group_size or (_NF4_GROUP_SIZES[0] if mode == "nf4" else INTEGER_GROUP_SIZE)
        if mode == "nf4" and (self.bits != 4 or self.group_size not in _NF4_GROUP_SIZES):
            raise InputError(
                "quantization_config: nf4 has 4 bits, and a group_size that is a power of 2 from 32 to 1024."
            )
        if self.bits not in (4, 8) or self.group_size % 2:
            raise InputError("quantization_config: qat has 4 or 8 bits, and an even group_size.")

    def stored(self) -> dict[str, Any] | None:
        """As a model's config.json holds it."""
        return {"mode": self.mode, "bits": self.bits, "group_size": self.group_size} if self.mode else None


@dataclass
class AlignmentSettings:
    """The warm start, which first trains the projector alone, with CTC against the LLM's embeddings."""

    steps: float = 0
    """Steps of the warm start; below 1, a share of the normal steps. 0 turns it off, as model_load_dir does."""
    batch_size: int = 16
    """Rows of each of its steps, over all processes."""
    lr: float = 2e-3
    """Its peak learning rate."""
    frame_dropout: float = 0.1
    """frame_dropout during the warm start."""
    weight: float = 0.0
    """Keep the CTC term on after the warm start, with this weight."""

    def check(self) -> None:
        at_least(0, self, "steps", "lr", "frame_dropout", "weight", prefix="alignment_config.")
        at_least(1, self, "batch_size", prefix="alignment_config.")
        if self.steps > 1 and self.steps % 1:
            raise InputError("alignment_config.steps must be a whole number of steps, or a share below 1.")
