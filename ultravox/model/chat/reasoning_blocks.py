"""How LLMs set their reasoning apart from their answer."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class ReasoningBlock:
    """`gap` stands between the block and the answer."""

    opening: str
    closing: str
    gap: str = ""

    def split(self, text: str, is_open: bool = False) -> tuple[str | None, str]:
        """The reasoning that `text` begins with, if any, and the answer. `is_open` if the prompt began the block."""
        if text.lstrip().startswith(self.opening):
            text = text.lstrip().removeprefix(self.opening)
        elif not is_open:
            return None, text
        reasoning, _, answer = text.partition(self.closing)
        return reasoning.strip(), answer.lstrip("\n")

    def write(self, reasoning: str, is_open: bool) -> str:
        return ("" if is_open else f"{self.opening}\n") + f"{reasoning}\n{self.closing}{self.gap}"

    def is_open(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.opening)

    def removed_from(self, prompt: str) -> str:
        """The prompt without the open or empty block that it may end in."""
        return re.sub(rf"{re.escape(self.opening)}\s*({re.escape(self.closing)}\s*)?\Z", "", prompt)


THINK = ReasoningBlock("<think>", "</think>", "\n\n")
_BLOCKS = (
    THINK,
    ReasoningBlock("<|channel>thought", "<channel|>"),  # Gemma 4
    ReasoningBlock("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),  # gpt-oss
    ReasoningBlock("[THINK]", "[/THINK]"),  # Magistral
)


def block_in(template: str) -> ReasoningBlock | None:
    return next((block for block in _BLOCKS if block.opening in template or block.closing in template), None)
