"""The tokens that a model writes for an assistant's turn, and where earlier turns lie in a prompt."""

import functools
import os
from typing import Any

from ultravox.model.chat.chat_text import PROBE_TOOL, PROBE_TURNS, QUESTION, ChatText
from ultravox.model.chat.messages import Message, Tool
from ultravox.model.input_errors import InputError

_WORDS = "probe7reply"
_PLAIN_REPLY: Message = {"role": "assistant", "content": _WORDS}


def shared_length(first: Any, second: Any) -> int:
    return len(os.path.commonprefix([first, second]))


def _altered(turn: Message) -> Message:
    """The turn with another first character in its words and in its calls' names."""

    def changed(text: str) -> str:
        return ("b" if text.lstrip().startswith("a") else "a") + text

    calls = [
        call | {"function": call["function"] | {"name": changed(call["function"]["name"])}}
        for call in turn.get("tool_calls", [])
    ]
    words = {"content": changed(turn["content"])} if turn["content"] or not calls else {}
    return turn | words | ({"tool_calls": calls} if calls else {})


class ReplyWriter:
    def __init__(self, chat: ChatText) -> None:
        self.chat = chat

    def _first_control(self, text: str) -> int | None:
        return next((token for token in self.chat.encode(text) if token in self.chat.control_ids), None)

    def _after_words(self, *later_turns: Message) -> str:
        whole = self.chat.render([QUESTION, _PLAIN_REPLY, *later_turns], for_reply=False)
        if _WORDS not in whole:
            raise InputError("The chat template does not write the assistant's reply. Set chat_template.")
        return whole.rpartition(_WORDS)[2]

    @functools.cached_property
    def _replayed_end_id(self) -> int | None:
        """The control token after a reply once the dialogue has gone on."""
        return self._first_control(self._after_words(QUESTION))

    @functools.cached_property
    def end_of_turn_id(self) -> int:
        # GLM closes no turn. Its reply ends in the token that opens the next.
        for token in (
            self._first_control(self._after_words()),
            self._replayed_end_id,
            self.chat.tokenizer.eos_token_id,
        ):
            if token is not None:
                return token
        raise InputError("Neither the chat template nor the tokenizer has a token that ends a reply.")

    @functools.cached_property
    def end_of_call_id(self) -> int:
        """Some families end a call in a token of its own, which hands over to the tool."""
        if not self.chat.carries_tools:
            return self.end_of_turn_id
        question, call, _ = PROBE_TURNS
        ids = self.chat.encode(self.texts([question], call, [PROBE_TOOL])[1].rstrip())
        if self.end_of_turn_id in ids:
            return self.end_of_turn_id
        if self._first_control(self._after_words()) is not None:
            return ids[-1] if ids[-1] in self.chat.control_ids else self.end_of_turn_id
        called, answered = (self.chat.render(PROBE_TURNS[:count], [PROBE_TOOL], False) for count in (2, 3))
        following = self._first_control(answered[shared_length(called, answered) :])
        return self.end_of_turn_id if following is None else following

    @property
    def stop_ids(self) -> list[int]:
        return list(dict.fromkeys([self.end_of_turn_id, self.end_of_call_id]))

    def _answer_alone(self, reply: Message, tools: list[Tool] | None, options: dict[str, Any]) -> str:
        """For a template that replays a reply, or the turns before it, otherwise than it prompts for it."""
        chat, reply = self.chat, reply | {"reasoning_content": ""}
        prompt = chat.reasoning.removed_from(chat.render([QUESTION], tools, **options))
        plain, whole = (chat.render([QUESTION, turn], tools, False, **options) for turn in (_PLAIN_REPLY, reply))
        # The plain reply keeps the boundary from sliding into a token that merely begins as the prompt's next does.
        return chat.reasoning.split(whole[min(shared_length(prompt, plain), shared_length(prompt, whole)) :])[1]

    def _options(self, reply: Message) -> dict[str, Any]:
        """A reply with reasoning is asked for with thinking on, or it would follow a block that is already closed."""
        return {"enable_thinking": True} if self.chat.with_reasoning_apart(reply).get("reasoning_content") else {}

    def texts(self, turns: list[Message], reply: Message, tools: list[Tool] | None) -> tuple[str, str]:
        """The prompt, and the text that continues it with `reply`. Together they have at most one new block."""
        chat, block, options = self.chat, self.chat.reasoning, self._options(reply)
        reply = chat.with_reasoning_apart(reply)
        reasoning = chat.defuse_data(reply.get("reasoning_content", "")).strip()
        prompt, whole = chat.render(turns, tools, **options), chat.render([*turns, reply], tools, False, **options)
        if not whole.startswith(prompt):
            answer = self._answer_alone(reply, tools, options)
        elif reasoning and whole == chat.render([*turns, reply | {"reasoning_content": ""}], tools, False, **options):
            answer = block.split(whole[len(prompt) :], block.is_open(prompt))[1]  # the template drops reasoning
        else:
            return prompt, whole[len(prompt) :]
        if block.is_open(prompt):
            return prompt, block.write(reasoning, True) + answer
        return (block.removed_from(prompt), block.write(reasoning, False) + answer) if reasoning else (prompt, answer)

    def ids(self, turns: list[Message], reply: Message, tools: list[Tool] | None) -> tuple[list[int], list[int]]:
        """The prompt's ids as generation gets them, and the reply's up to the token that stops generation."""
        prompt, text = self.texts(turns, reply, tools)
        prompt_ids, ids = self.chat.encode_with_audio(prompt), self.chat.encode_with_audio(prompt + text)
        merged = ids[: len(prompt_ids)] != prompt_ids  # as two line breaks do, which generation cannot undo
        ids = self.chat.encode_continuation(text) if merged else ids[len(prompt_ids) :]
        stop = self.end_of_call_id if reply.get("tool_calls") else self.end_of_turn_id
        return prompt_ids, [*(ids[: ids.index(stop)] if stop in ids else ids), stop]

    def alone(self, reply: Message, tools: list[Tool] | None = None) -> str:
        """A reply's text between its reasoning and its stop token."""
        prompt, text = self.texts([QUESTION], reply, tools)
        stop = self.end_of_call_id if reply.get("tool_calls") else self.end_of_turn_id
        answer = self.chat.reasoning.split(text, self.chat.reasoning.is_open(prompt))[1]
        return answer.partition(self.chat.tokenizer.convert_ids_to_tokens(stop))[0]

    @functools.cached_property
    def words_opening(self) -> str:
        """What comes before an answer in words, such as the name of gpt-oss's final channel."""
        return self.alone(_PLAIN_REPLY).partition(_WORDS)[0]

    def _openings(self, turn: Message, tools: list[Tool] | None) -> list[list[int]]:
        """The ids before a turn's first word or name, with and without what a template may leave out of a replay."""
        own, other = (self.ids([QUESTION], one, tools)[1] for one in (turn, _altered(turn)))
        openings = [own[: shared_length(own, other)]]
        for shorter in (turn, turn | {"content": ""}):
            own, other = (self.chat.encode_continuation(self.alone(one, tools)) for one in (shorter, _altered(shorter)))
            openings.append(own[: shared_length(own, other)])
        return openings

    def span(self, turns: list[Message], index: int, reply: Message, tools: list[Tool] | None, ids: list[int]) -> range:
        """Where `turns[index]` lies in `ids`, the prompt for `reply`, with its end if that would stop generation.

        Templates move tools and drop reasoning as a dialogue grows, so a shorter dialogue's length is no guide. The
        turn is found as the place where the ids change when it does.
        """
        turn = self.chat.with_reasoning_apart(turns[index])
        changed = self.chat.render([*turns[:index], _altered(turn), *turns[index + 1 :]], tools, **self._options(reply))
        inside = shared_length(ids, self.chat.encode_with_audio(changed))
        before = max(
            (len(one) for one in self._openings(turn, tools) if ids[inside - len(one) : inside] == one), default=0
        )
        ends = {*self.stop_ids, None if turn.get("tool_calls") else self._replayed_end_id}
        end = next((place for place in range(inside, len(ids)) if ids[place] in ends), None)
        if end is None:
            raise InputError("To find earlier replies, the chat template must end each with a special token.")
        return range(inside - before, end + (ids[end] in self.stop_ids))
