"""Turns a row's conversation into the questions that a model is scored on."""

import dataclasses
import json
from dataclasses import dataclass

from ultravox.data.conversations import Conversation
from ultravox.model.audio.processor import UltravoxProcessor
from ultravox.model.chat.messages import AUDIO_PLACEHOLDER, is_learnt, with_transcripts, without_breaks
from ultravox.model.input_errors import InputError
from ultravox.model.network.config import UltravoxConfig
from ultravox.model.request import Request, default_prompt


@dataclass(frozen=True)
class Question:
    """`conversation` ends at the reply that is scored, which is the row's message number `turn`, from 0.

    `request` asks for it, once it is given the clips.
    """

    conversation: Conversation
    turn: int
    reference: str
    request: Request

    @property
    def text(self) -> str:
        turns, transcripts = self.conversation.turns, self.conversation.transcripts
        turns = with_transcripts(turns, transcripts) if transcripts else turns
        asked = [turn["content"] for turn in turns if turn["role"] == "user"]
        return without_breaks(asked[-1].replace(AUDIO_PLACEHOLDER, "[audio]")) if asked else ""

    @property
    def is_about_calls(self) -> bool:
        """Whether the right reply is a call, or to leave the tools alone and say nothing."""
        reply = self.conversation.reply or {}
        return bool(reply.get("tool_calls") or (self.conversation.tools and not self.reference))


def request_for(conversation: Conversation, config: UltravoxConfig, wants_answer: bool = True) -> Request:
    """With the model's defaults, as a caller gets them, unless the row wants a transcript, whatever the model's job."""
    turns, said, terms = conversation.turns, conversation.transcripts, conversation.hot_words or []
    if not wants_answer and said and (conversation.reply or {}).get("content") == " ".join(said):
        return Request(turns, system_prompt="", tools=conversation.tools or [], hot_words=terms)
    if not conversation.has_prompt:
        turns = [*turns[:-1], {"role": "user", "content": default_prompt(config, len(conversation.clips))}]
    return Request(turns, tools=conversation.tools, hot_words=terms)


def questions_of(
    conversation: Conversation, processor: UltravoxProcessor, every_turn: bool, wants_answer: bool = False
) -> list[Question]:
    """With `wants_answer`, a row of audio and its transcript is not taken to ask for that transcript."""
    if conversation.reply is None:
        raise InputError("The row has no reference: give 'text' or 'response'.")
    messages, questions = conversation.messages, []
    for turn in range(1 if every_turn else len(conversation.turns), len(messages)):
        if is_learnt(messages[turn]):
            reply = without_breaks(messages[turn])
            calls = [
                {key: call["function"][key] for key in ("name", "arguments")} for call in reply.get("tool_calls", [])
            ]
            words = processor.chat.reasoning.split(processor.chat.with_reasoning_apart(reply)["content"])[1]
            request = request_for(asked := conversation.up_to(turn), processor.config, wants_answer)
            tools = processor.config.default_tools if request.tools is None else request.tools
            asked = dataclasses.replace(asked, turns=request.turns, tools=tools)
            questions.append(Question(asked, turn, json.dumps(calls, ensure_ascii=False) if calls else words, request))
    return questions
