"""Tokenizes a conversation for training, and marks the tokens under loss."""

import os
from dataclasses import dataclass

import numpy as np

from ultravox.data.conversations import Conversation
from ultravox.model.chat_text import ChatText
from ultravox.model.input_errors import InputError

AUDIO_ID = -1
NO_LOSS, LOSS, END_OF_TURN = 0, 1, 2
_PROBE_REPLY = "probe7reply"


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
    """Holds one AUDIO_ID for each clip."""

    sequence: TokenSequence
    transcripts: list[list[int]] | None
    reply_was_cut: bool

    def with_audio(self, token_counts: list[int]) -> TokenSequence:
        return self._splice([[AUDIO_ID] * count for count in token_counts])

    def with_transcripts(self) -> TokenSequence:
        if self.transcripts is None:
            raise InputError("The row has no 'text', which distillation's teacher reads in place of the audio.")
        return self._splice(self.transcripts)

    def _splice(self, clips: list[list[int]]) -> TokenSequence:
        is_clip = self.sequence.ids == AUDIO_ID
        repeats = np.ones(len(is_clip), np.int64)
        repeats[is_clip] = [len(clip) for clip in clips]
        ids = np.repeat(self.sequence.ids, repeats)
        ids[ids == AUDIO_ID] = [token for clip in clips for token in clip]
        return TokenSequence(ids, np.repeat(self.sequence.marks, repeats))


class ChatTokenizer:
    def __init__(self, chat: ChatText, loss_mask_type: str = "last_assistant", max_reply_tokens: int | None = None):
        self.chat = chat
        self.loss_mask_type = loss_mask_type
        self.max_reply_tokens = max_reply_tokens
        probe = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _PROBE_REPLY}]
        whole = chat.render(probe, for_reply=False)
        if _PROBE_REPLY not in whole:
            raise InputError("The chat template does not write the assistant's reply. Set chat_template.")
        self._reply_ending = whole.rpartition(_PROBE_REPLY)[2]
        closing = [token for token in chat.encode(self._reply_ending) if token in chat.control_ids]
        self.end_of_turn_id: int = closing[0] if closing else chat.tokenizer.eos_token_id
        if self.end_of_turn_id is None:
            raise InputError("Neither the chat template nor the tokenizer has a token that ends a reply.")

    def _encode(self, text: str) -> list[int]:
        ids, *pieces = self.chat.encode_around_audio(text)
        return ids + [token for piece in pieces for token in (AUDIO_ID, *piece)]

    def _reply_ids(self, conversation: Conversation, prompt: str) -> list[int]:
        """The reply as the model would generate it after `prompt`, up to its end of turn."""
        if conversation.reply is None:
            raise InputError("The row has no text to learn: give 'text', 'response' or a last assistant message.")
        whole = self.chat.render([*conversation.turns, conversation.reply], conversation.tools, for_reply=False)
        if calls := conversation.reply.get("tool_calls"):
            whole = whole[len(os.path.commonprefix([prompt, whole])) :]
            if calls[0]["function"]["name"] not in whole:
                raise InputError("The chat template does not write tool calls. Set a chat_template that does.")
        elif whole.startswith(prompt):
            whole = whole[len(prompt) :]
        else:
            # Some templates open a reply differently when they prompt for it than when they replay it.
            whole = self.chat.defuse(conversation.reply["content"]) + self._reply_ending
        ids = self.chat.encode(whole)
        if self.end_of_turn_id in ids:
            return ids[: ids.index(self.end_of_turn_id) + 1]
        return [*ids, self.end_of_turn_id]

    def _mark_earlier_replies(self, conversation: Conversation, ids: list[int], marks: np.ndarray) -> None:
        for index, turn in enumerate(conversation.turns):
            if turn["role"] == "assistant" and index > 0:
                opening = self._encode(self.chat.render(conversation.turns[:index], conversation.tools))
                start = len(os.path.commonprefix([opening, ids]))
                if self.end_of_turn_id not in ids[start:]:
                    raise InputError("all_assistant needs a chat template that ends each reply with a special token.")
                end = ids.index(self.end_of_turn_id, start)
                marks[start:end], marks[end] = LOSS, END_OF_TURN

    def __call__(self, conversation: Conversation) -> TokenizedChat:
        text = self.chat.render(conversation.turns, conversation.tools)
        prompt, reply = self._encode(text), self._reply_ids(conversation, text)
        if prompt.count(AUDIO_ID) != len(conversation.clips):
            raise InputError("The chat template dropped or repeated an audio placeholder.")
        cut = self.max_reply_tokens is not None and len(reply) - 1 > self.max_reply_tokens
        ids = np.array(prompt + (reply[: self.max_reply_tokens] if cut else reply), np.int64)
        marks = np.zeros(len(ids), np.int8)
        marks[len(prompt) :] = LOSS
        if self.loss_mask_type == "all":
            marks[1:] = LOSS
        elif self.loss_mask_type == "after_audio" and conversation.clips:
            marks[np.flatnonzero(ids == AUDIO_ID)[-1] :] = LOSS
        elif self.loss_mask_type == "all_assistant":
            self._mark_earlier_replies(conversation, prompt, marks)
        marks[ids == AUDIO_ID] = NO_LOSS
        if not cut:
            marks[-1] = END_OF_TURN
        transcripts = None
        if conversation.transcripts is not None or not conversation.clips:
            transcripts = [self.chat.encode(self.chat.defuse(text)) for text in conversation.transcripts or []]
        return TokenizedChat(TokenSequence(ids, marks), transcripts, cut)
