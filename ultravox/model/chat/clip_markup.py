"""Puts clips through an audio LLM's own chat template, which takes them as parts and writes markers around them."""

import re
from dataclasses import dataclass

from ultravox.model.chat.messages import AUDIO_PLACEHOLDER, DEFAULT_PROMPT, Message
from ultravox.model.input_errors import InputError


@dataclass(frozen=True)
class ClipMarkup:
    """The template writes `token` for a clip, and the family's processor puts `around` on its two sides.

    `transcription` is how the family asks for a transcript, and stands in for our own default prompt. Such a reply
    follows `lead`, which is part of the prompt, or else begins with `written_lead`, which ends in `lead_end`.
    """

    family: str
    token: str
    around: tuple[str, str] = ("", "")
    takes_parts: bool = True
    transcription: str = DEFAULT_PROMPT
    lead: str = ""
    written_lead: str = ""
    lead_end: str = ""
    only_transcribes: bool = False

    def _asks_for_transcript(self, turn: Message) -> bool:
        prompts = (DEFAULT_PROMPT, AUDIO_PLACEHOLDER) if self.only_transcribes else (DEFAULT_PROMPT,)
        return turn["role"] == "user" and turn["content"].strip() in prompts

    def check(self, turns: list[Message]) -> None:
        """Refuses what the template would leave out."""
        spoken = [turn for turn in turns if turn["role"] != "system"]
        if self.only_transcribes and not (len(spoken) == 1 and self._asks_for_transcript(spoken[0])):
            raise InputError(
                f"A {self.family} model only transcribes one clip: its chat template drops any other text or turn of "
                "the user's. Leave the prompt out, and give any context as the system prompt."
            )

    @staticmethod
    def parts(content: str) -> list[dict[str, str]]:
        pieces, clip = re.split(f"({re.escape(AUDIO_PLACEHOLDER)})", content), {"type": "audio", "audio": ""}
        return [clip if one == AUDIO_PLACEHOLDER else {"type": "text", "text": one} for one in pieces if one]

    def for_template(self, messages: list[Message]) -> list[Message]:
        given = []
        for earlier, turn in zip([None, *messages], messages, strict=False):
            if self._asks_for_transcript(turn):
                turn = turn | {"content": self.transcription}
            elif earlier and self._asks_for_transcript(earlier) and turn["role"] == "assistant":
                has_its_own = self.written_lead and self.lead_end in turn["content"]
                words = turn["content"] if has_its_own else self.written_lead + self.without_lead(turn["content"])
                turn = turn | {"content": self.lead + words}
            in_parts = self.takes_parts and AUDIO_PLACEHOLDER in turn["content"]
            given.append(turn | {"content": self.parts(turn["content"])} if in_parts else turn)
        return given

    def from_template(self, text: str, messages: list[Message], for_reply: bool) -> str:
        """With our placeholder where the clip's vectors go."""
        lead = self.lead if for_reply and self._asks_for_transcript(messages[-1]) else ""
        return text.replace(self.token, AUDIO_PLACEHOLDER.join(self.around)) + lead

    def without_lead(self, answer: str, is_whole: bool = True) -> str:
        """Of an answer that may go on, nothing is given while it may still be in its lead."""
        if self.lead_end and self.lead_end in answer:
            return answer.partition(self.lead_end)[2]
        opening = self.written_lead.partition(" ")[0]
        return "" if opening and not is_whole and opening.startswith(answer[: len(opening)]) else answer
