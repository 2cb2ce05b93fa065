"""The options of `infer`, and those that `serve` and `demo` share with it. The docstrings are the text of `--help`."""

from dataclasses import dataclass, field

from ultravox.cli.typed_values import KEEPS_EMPTY
from ultravox.cli.value_checks import at_least
from ultravox.evaluation.decoding_settings import DecodingSettings
from ultravox.model.input_errors import InputError


@dataclass
class ReplySettings(DecodingSettings):
    """Which model answers, and how."""

    model: str = ""
    """A run folder, a checkpoint folder, a Hub id or wandb://entity/project/artifact:version."""
    system_prompt: str | None = field(default=None, metadata={KEEPS_EMPTY: True})
    """A system message to put first; '' for none. Unset: the one that the model was trained with."""
    tools: str | None = None
    """The tools to offer, in OpenAI's form: a JSON file or a JSON list. Unset: those that it was trained with."""
    hot_words: list[str] = field(default_factory=list)
    """Names and terms that the clips may hold, so that they are spelt this way."""
    max_new_tokens: int = 256
    """The longest reply."""
    temperature: float | None = None
    """Sampling temperature. 0 is greedy. Unset: 0, or 1 with top_p or top_k."""
    top_p: float | None = None
    """Sample only from the likeliest tokens that together have this probability."""
    top_k: int | None = None
    """Sample only from this many likeliest tokens."""
    repetition_penalty: float | None = None
    """Above 1, makes tokens that have already occurred less likely."""
    seed: int | None = None
    """Makes sampling repeatable."""
    data_type: str = "auto"
    """auto, bfloat16, float16 or float32."""
    device: str = "auto"
    """auto, cpu, cuda or mps."""

    def check(self) -> None:
        if not self.model:
            raise InputError("Give --model.")
        super().check()
        at_least(1, self, "max_new_tokens", "top_k")
        at_least(0, self, "temperature", "seed")
        at_least(0.001, self, "top_p", "repetition_penalty")
        if (self.top_p or 0) > 1:
            raise InputError(f"top_p must be at most 1, not {self.top_p:g}.")
        if self.temperature == 0 and (self.top_p or self.top_k):
            raise InputError("top_p and top_k shape sampling, which temperature 0 turns off. Remove one or the other.")


@dataclass
class InferSettings(ReplySettings):
    """What to ask, and how to answer."""

    audio: list[str] = field(default_factory=list)
    """The clips of one turn, in any common format."""
    start: float = 0.0
    """Hear each clip of --audio from this many seconds in."""
    end: float | None = None
    """Hear each clip of --audio up to this many seconds in. Unset: to its end."""
    channel: int | None = None
    """Hear only this channel, from 0, such as one side of a call. Unset: the mix."""
    audio_track: int | None = None
    """Hear this audio track, from 0, of a file that has several."""
    max_audio_duration_secs: float | None = None
    """Refuse a longer clip, before it is decoded. Unset: no limit or, with chat, which holds its clips, 600."""
    prompt: str | None = None
    """The user's turn, with <|audio|> where each clip goes, if not at its end. Unset: the one that the model learnt."""
    chat: bool = False
    """Go on with a turn for each line of input. `/audio FILE` adds a clip to the next, and `/reset` starts anew."""

    def check(self) -> None:
        super().check()
        at_least(0, self, "start", "channel", "audio_track")
        at_least(0.01, self, "max_audio_duration_secs")
        if self.end is not None and self.end <= self.start:
            raise InputError(f"--end must be after --start, and {self.end:g} is not after {self.start:g}.")
        if (self.start or self.end or (self.channel is not None and not self.chat)) and not self.audio:
            raise InputError("--start, --end and --channel choose a part of --audio, which is not given.")
