"""Brings a request inside what a model learnt of tools and dialogues, or refuses it."""

from dataclasses import dataclass

from ultravox.model.chat.messages import Message, Tool, parameters_by_name
from ultravox.model.input_errors import InputError
from ultravox.model.network.config import UltravoxConfig


@dataclass(frozen=True)
class ToolLimits:
    """A model reads the user's last `turns` turns, or with None all. `by_heart` is tools that its prompt only names.

    An LLM that was not tuned on tools keeps what it could do before, and has no such limits.
    """

    turns: int | None
    calls_after_results: bool
    by_heart: list[Tool] | None

    @classmethod
    def of(cls, config: UltravoxConfig, max_turns: int | None = None) -> "ToolLimits":
        is_listed = (config.chat_template_kwargs or {}).get("tool_listing", "schemas") == "schemas"
        by_heart = None if is_listed else config.default_tools
        if not by_heart and config.calls_after_results is None:
            return cls(max_turns, True, None)
        learnt = config.most_turns or 1  # the models that have no record were made from single orders
        return cls(
            max_turns or (learnt if by_heart or learnt == 1 else None), bool(config.calls_after_results), by_heart
        )

    @property
    def on_turns(self) -> str:
        if self.turns == 1:
            return "This model answers each request alone, and does not read earlier turns."
        return f"This model reads only the user's last {self.turns} turns." if self.turns else ""

    @property
    def on_results(self) -> str:
        return "" if self.calls_after_results else "This model makes no call after a result until it is asked again."

    def recent(self, turns: list[Message]) -> list[Message]:
        asked = [place for place, turn in enumerate(turns) if turn["role"] == "user"]
        first = asked[-self.turns] if self.turns and len(asked) > self.turns else 0
        return [turn for place, turn in enumerate(turns) if place >= first or turn["role"] == "system"]

    def check(self, tools: list[Tool] | None) -> None:
        known = parameters_by_name(self.by_heart)
        for name, parameters in parameters_by_name(tools).items() if known else ():
            own = known.get(name, {}).get("properties") or {}
            new = (parameters.get("properties") or {}).keys() - own.keys()
            if name not in known or new:
                what = f"the argument '{min(new)}' of {name}" if name in known else f"the tool '{name}'"
                raise InputError(
                    f"This model learnt its tools by heart, and does not know {what}. A request may leave tools out "
                    f"or change their values, but anything new needs training. Its tools are: {', '.join(known)}."
                )
