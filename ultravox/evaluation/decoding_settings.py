"""The keys that every command takes wherever a model answers. The docstrings are the text of `--help`."""

from dataclasses import dataclass

from ultravox.cli.value_checks import at_least


@dataclass(kw_only=True)
class DecodingSettings:
    hints: bool | None = None
    """Let the model read Whisper's transcript of each clip. Unset: if it was trained to."""
    trust: float | None = None
    """A transcript leaves its hint only for a token whose logit is this much higher. Unset: the model's."""
    ctc_guide: float | None = None
    """The weight of CTC's scores in a transcript, if the model was trained with one. 0 is off. Unset: the model's."""
    loop_guard_tokens: int | None = None
    """End a reply that loops for 16 times this many tokens, and drop its repeats. 0 is off. Unset: the model's."""
    constrain: bool | None = None
    """Hold each tool call to its schema. Unset: the model's own setting."""
    min_confidence: float | None = None
    """Withhold the calls of a reply whose confidence is lower. 0 withholds none. Unset: the model's."""
    max_turns: int | None = None
    """Read only the user's last turns. Unset: all, or as many as a model that was tuned on tools has learnt."""
    max_clip_secs: float | None = None
    """The longest clip that is heard at once. A longer one is transcribed in pieces, or refused. Unset: the model's."""

    def check(self) -> None:
        at_least(0, self, "trust", "ctc_guide", "loop_guard_tokens", "min_confidence")
        at_least(1, self, "max_clip_secs", "max_turns")
