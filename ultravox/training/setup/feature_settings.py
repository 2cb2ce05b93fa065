"""The groups of training keys that turn a feature on. The docstrings are the text of `--help`."""

from dataclasses import dataclass, field
from typing import Any

from ultravox.cli.value_checks import at_least, one_of
from ultravox.model.input_errors import InputError
from ultravox.runs.records import INTEGER_GROUP_SIZE

# In a field's metadata: it changes no weight, so a resumed run may have another value.
ONLY_DECODES = "only_decodes"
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
        mode = "none" if self.mode is None else one_of("quantization_config.mode", self.mode, ("nf4", "qat", "none"))
        if mode == "none":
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


@dataclass
class HintSettings:
    """Each clip's transcript by Whisper or by the encoder's CTC head, which the LLM reads after the audio tokens."""

    enabled: bool | None = None
    """Give the LLM hints, in training and whenever the model is used. Unset: false, or the loaded model's."""
    language: str | None = None
    """The language that is spoken, as a code such as en. Unset: detected in each clip, or the loaded model's."""
    lowercase: bool | None = None
    """Write hints in lower case and without punctuation. Unset: false, or the loaded model's."""
    template: str | None = None
    """The text after a clip, with {hint} in it. Unset: a new line and 'Transcript: {hint}', or the loaded model's."""
    silence_secs: float | None = None
    """Silence after each clip, without which Whisper's decoder runs on. Unset: 8, or the loaded model's."""
    context: str | None = None
    """Text that Whisper reads before each clip; tools lists their enums' values. Unset: none, or the loaded model's."""
    beams: int | None = None
    """Search this many of Whisper's transcripts at once, up to 16. Unset: 1, which is greedy, or the loaded model's."""
    rescorer: str | None = None
    """A small LLM, by Hub id or folder, that helps to choose among the beams. Unset: none, or the loaded model's."""
    mute_if_empty: bool | None = None
    """Give the LLM no audio for a clip in which Whisper finds no speech. Unset: false, or the loaded model's."""
    tool_spelling: bool | None = None
    """Write the tools' values in a lower-case hint as the tools list them. Unset: false, or the loaded model's."""
    for_typed_turns: bool | None = None
    """Write a typed turn as a hint, so that text rows teach speech too. Unset: false, or the loaded model's."""
    trust: float | None = field(default=None, metadata={ONLY_DECODES: True})
    """A transcript leaves its hint only for a token whose logit is so much higher. Unset: 0, or the loaded model's."""
    drop_share: float = 0.2
    """The share of training clips that get no hint."""
    corrupt_share: float = 0.2
    """The share of training clips whose hint is given wrong words."""
    corrupt_word_share: float = 0.15
    """The share of such a hint's words that are changed, doubled or left out."""

    def check(self) -> None:
        at_least(0, self, "drop_share", "corrupt_share", prefix="hint_config.")
        if self.drop_share + self.corrupt_share > 1 or not 0 < self.corrupt_word_share <= 1:
            raise InputError(
                "hint_config: drop_share and corrupt_share must add up to at most 1, and corrupt_word_share must be "
                "above 0 and at most 1."
            )
        if self.silence_secs is not None and not 0.1 <= self.silence_secs <= 15:
            raise InputError("hint_config.silence_secs must be from 0.1 to 15.")
        if self.beams is not None and not 1 <= self.beams <= 16:
            raise InputError("hint_config.beams must be from 1 to 16.")
        if self.trust is not None and not 0 <= self.trust <= 100:
            raise InputError("hint_config.trust must be from 0 to 100.")
        if self.template is not None and self.template.count("{hint}") != 1:
            raise InputError("hint_config.template must hold {hint} once.")


@dataclass
class ConfidenceSettings:
    """Raises min_confidence, after the last step, to what the model's calls on held-out training rows show it needs."""

    held_out_share: float = 0.0
    """Keep this share of each training set's last rows, up to 300, out of training. 0 leaves the limit as it is."""
    wrong_share: float = field(default=0.01, metadata={ONLY_DECODES: True})
    """The limit is high enough that at most this share of those rows get a wrong call."""
    withheld_share: float = field(default=0.03, metadata={ONLY_DECODES: True})
    """As a margin for real speech, it is also high enough to withhold this share of their right calls."""
    highest_margin: float = field(default=0.9, metadata={ONLY_DECODES: True})
    """That margin alone raises the limit to at most this."""

    def check(self) -> None:
        at_least(0, self, *vars(self), prefix="confidence_config.")
        if max(vars(self).values()) >= 1:
            raise InputError("Each key of confidence_config must be below 1.")


@dataclass
class HotWordSettings:
    """Hot words for the training rows that have none: rare words of the transcript, among those of other rows."""

    share: float = 0.0
    """The share of rows that are given some, drawn afresh in each pass."""
    distractors: int = 20
    """The most words that are listed and not said."""

    def check(self) -> None:
        at_least(0, self, "share", "distractors", prefix="hot_words_config.")
        if self.share > 1:
            raise InputError("hot_words_config.share must be from 0 to 1.")
