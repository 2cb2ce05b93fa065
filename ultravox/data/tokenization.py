"""Tokenizes a conversation for training, and marks the tokens under loss."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ultravox.data.conversations import Conversation
from ultravox.model.chat.chat_text import AUDIO_ID, ChatText
from ultravox.model.chat.messages import is_learnt
from ultravox.model.chat.reply_writing import ReplyWriter
from ultravox.model.input_errors import InputError
from ultravox.model.request import spliced

NO_LOSS, LOSS, END_OF_TURN = 0, 1, 2


@dataclass(frozen=True)
class TokenSequence:
    """`marks` says for each token whether it is predicted, and whether it ends a reply."""

    ids: np.ndarray
    marks: np.ndarray

    @property
    def targets(self) -> np.ndarray:
        return np.flatnonzero(self.marks)

    @property
    def inputs(self) -> np.ndarray:
        """The last predicted token, and anything after it, is never read."""
        return self.ids[: self.targets[-1]]


@dataclass(frozen=True)
class TokenizedChat:
    """Holds one AUDIO_ID for each clip. A transcript in a clip's place goes without the `clip_markers` around it."""

    sequence: TokenSequence
    transcripts: list[list[int]] | None
    reply_was_cut: bool
    clip_markers: Sequence[int] = ()

    def with_transcripts(self) -> TokenSequence:
        if self.transcripts is None:
            raise InputError("The row has no 'text', which distillation's teacher reads in place of the audio.")
        read = self.with_clips(self.transcripts)
        kept = ~np.isin(read.ids, self.clip_markers)
        return TokenSequence(read.ids[kept], read.marks[kept])

    def with_clips(self, clips: list[list[int]]) -> TokenSequence:
        """`clips` is the ids that stand for each."""
        repeats = np.ones(len(self.sequence.ids), np.int64)
        repeats[self.sequence.ids == AUDIO_ID] = [len(clip) for clip in clips]
        ids = np.array(spliced(self.sequence.ids.tolist(), clips), np.int64)
        return TokenSequence(ids, np.repeat(self.sequence.marks, repeats))


class ChatTokenizer:
    def __init__(self, chat: ChatText, loss_mask_type: str = "last_assistant", max_reply_tokens: int | None = None):
        self.chat = chat
        self.loss_mask_type = loss_mask_type
        self.max_reply_tokens = max_reply_tokens
        self.writer = ReplyWriter(chat)
        self.end_of_turn_id = self.writer.end_of_turn_id

    def _mark_earlier_replies(self, conversation: Conversation, prompt: list[int], marks: np.ndarray) -> None:
        turns, reply, tools = conversation.turns, conversation.reply, conversation.tools
        for index, turn in enumerate(turns):
            # A last reply that reports a tool's result would teach nothing of calling the tool.
            is_call = self.loss_mask_type == "last_assistant" and bool(turn.get("tool_calls"))
            wanted = (self.loss_mask_type == "all_assistant" or is_call) and index > 0 and is_learnt(turn)
            unwanted = (
                self.loss_mask_type in ("all", "after_audio") and turn["role"] == "assistant" and not is_learnt(turn)
            )
            if reply is not None and (wanted or unwanted):
                span = self.writer.span(turns, index, reply, tools, prompt)
                marks[span.start : span.stop] = LOSS if wanted else NO_LOSS
                if wanted and span and prompt[span[-1]] in self.writer.stop_ids:
                    marks[span[-1]] = END_OF_TURN

    def __call__(self, conversation: Conversation) -> TokenizedChat:
        if conversation.reply is None:
            raise InputError(
                "The row has no text to learn: give 'text', 'response' or an assistant message whose weight is not 0."
            )
        if conversation.reply_was_cut and not (conversation.reply["content"] or conversation.reply.get("tool_calls")):
            raise InputError("The reply was cut before its answer began. Run `prepare respond` with more max_tokens.")
        self.chat.check(conversation.turns)
        prompt, reply = self.writer.ids(conversation.turns, conversation.reply, conversation.tools)
        if prompt.count(AUDIO_ID) != len(conversation.clips):
            raise InputError("The chat template dropped or repeated an audio placeholder.")
        cut = self.max_reply_tokens is not None and len(reply) - 1 > self.max_reply_tokens
        ends = not (cut or conversation.reply_was_cut)
        ids = np.array(prompt + (reply if ends else reply[:-1][: self.max_reply_tokens]), np.int64)
        marks = np.zeros(len(ids), np.int8)
        marks[len(prompt) :] = LOSS
        if self.loss_mask_type == "all":
            marks[1:] = LOSS
        elif self.loss_mask_type == "after_audio" and conversation.clips:
            marks[np.flatnonzero(ids == AUDIO_ID)[-1] :] = LOSS
        self._mark_earlier_replies(conversation, prompt, marks)
        marks[np.isin(ids, [AUDIO_ID, *self.chat.clip_markers])] = NO_LOSS
        if ends:
            marks[-1] = END_OF_TURN
        transcripts = None
        if conversation.transcripts is not None or not conversation.clips:
            transcripts = [self.chat.encode(self.chat.defuse(text)) for text in conversation.transcripts or []]
        return TokenizedChat(TokenSequence(ids, marks), transcripts, cut, self.chat.clip_markers)
