"""An LLM that reads text in place of audio: a local one, or one behind an OpenAI-compatible server."""

import contextlib
import ipaddress
import json
import logging
import os
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from ultravox.cli.launcher import started_by_launcher
from ultravox.model.chat.chat_text import ChatText
from ultravox.model.chat.messages import Message, in_openai_form, read_message, with_transcripts, without_breaks
from ultravox.model.chat.reply_reading import Prompt, Reply, ReplyReader
from ultravox.model.input_errors import InputError, require
from ultravox.model.weights.backbones import Backbone
from ultravox.model.weights.model_files import read_backbone_config
from ultravox.runtime.hardware import choose_dtype

log = logging.getLogger(__name__)

_RETRIES = 6
# These are about one request. Any other failure would meet every request, so it stops the work.
_STATUSES_OF_A_REQUEST = (400, 408, 413, 422)
_STOPPED_BY_THE_SERVER = re.compile("filter|refus|safety|error|abort", re.IGNORECASE)


@dataclass(frozen=True)
class Chat:
    """`transcripts` take the places of the placeholders in `turns`."""

    turns: list[Message]
    transcripts: list[str] = field(default_factory=list)
    tools: list[Any] | None = None


class LocalModel:
    """Replies greedily, whatever the model's own sampling defaults."""

    def __init__(self, source: str, device: torch.device, data_type: str = "auto") -> None:
        backbone = Backbone("language_model", "model", read_backbone_config(source, "model"), source, None)
        # A process that is alone may spread a large LLM over all GPUs. A rank keeps to its own.
        spreads = device.type == "cuda" and not started_by_launcher()
        self.model = backbone.load(choose_dtype(data_type, device.type), device_map="auto" if spreads else {"": device})
        self.chat = ChatText(transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False))
        self.reader, given = ReplyReader(self.chat), self.model.generation_config.eos_token_id or []
        self.stops = [*self.reader.writer.stop_ids, *([given] if isinstance(given, int) else given)]
        self.model.generation_config = transformers.GenerationConfig(
            eos_token_id=self.stops, pad_token_id=self.stops[0]
        )

    def _prompt(self, chat: Chat) -> Prompt:
        return self.reader.prompt(with_transcripts(chat.turns, chat.transcripts), chat.tools)

    def check(self, chat: Chat) -> None:
        limit = getattr(self.model.config.get_text_config(), "max_position_embeddings", None)
        if limit and (length := len(self.chat.encode(self._prompt(chat).text))) >= limit:
            raise InputError(f"The row is too long: it has {length} tokens, and the LLM takes {limit}.")

    def reply(self, chats: list[Chat], max_tokens: int) -> list[Reply]:
        prompts = [self._prompt(chat) for chat in chats]
        rows = [torch.tensor(self.chat.encode(prompt.text)) for prompt in prompts]
        ids = pad_sequence(rows, True, self.stops[0], padding_side="left").to(self.model.device)
        mask = pad_sequence([torch.ones_like(row) for row in rows], True, padding_side="left").to(ids.device)
        replies = self.model.generate(input_ids=ids, attention_mask=mask, max_new_tokens=max_tokens)[:, ids.shape[1] :]
        return [
            self.reader.read(row, prompt, self.stops) for row, prompt in zip(replies.tolist(), prompts, strict=True)
        ]


def _server_reply(choice: dict[str, Any]) -> Reply:
    given, ending = choice["message"], str(choice.get("finish_reason"))
    if given.get("refusal") or _STOPPED_BY_THE_SERVER.search(ending):
        raise InputError(f"The server withheld its reply: {given.get('refusal') or ending!s:.200}")
    turn = read_message({**given, "role": "assistant"})
    if ending == "tool_calls" and "tool_calls" not in turn:
        raise InputError("The server announced a call, and sent none.")
    words, reasoning = without_breaks(turn["content"]), given.get("reasoning_content") or given.get("reasoning")
    return Reply(words, words, reasoning, turn.get("tool_calls", []), ending == "length")


def _is_this_machine(url: str) -> bool:
    with contextlib.suppress(ValueError):
        if (host := urlsplit(url).hostname) in ("localhost", "0.0.0.0"):
            return True
        return ipaddress.ip_address(host or "").is_loopback
    return False


class ServerModel:
    """`options` are further fields of each request. One that is None is left out of it."""

    def __init__(self, url: str, name: str, options: dict[str, Any] | None = None) -> None:
        if not url.startswith(("http://", "https://")):
            raise InputError(f"The server's URL must start with http:// or https://, not '{url}'.")
        self.url, self.name, self.options = url.rstrip("/").removesuffix("/chat/completions"), name, options or {}
        self._openai, is_local = require("openai", "Asking a server"), _is_this_machine(url)
        self._sends_key = is_local or url.startswith("https://")
        self.client = self._openai.OpenAI(
            base_url=self.url,
            api_key=(self._sends_key and os.environ.get("OPENAI_API_KEY")) or "none",  # the client insists on one
            max_retries=_RETRIES,
            http_client=self._openai.DefaultHttpxClient(trust_env=not is_local),  # a proxy would hear the key
        )

    def check(self, chat: Chat) -> None:
        """Only the server knows its limits."""

    def _post(self, body: dict[str, Any], options: dict[str, Any]) -> bytes:
        """Models that reason refuse max_tokens and a temperature. What worked in their place is kept."""
        sent = {key: value for key, value in (body | options).items() if value is not None}
        try:
            answer = self.client.post("/chat/completions", cast_to=bytes, body=sent)
        except self._openai.BadRequestError as error:
            for key, instead in (("max_tokens", {"max_completion_tokens": body["max_tokens"]}), ("temperature", {})):
                if key in error.message and key not in options:
                    return self._post(body, instead | options | {key: None})
            raise
        if refused := body.keys() & options.keys() - self.options.keys():
            log.info("The server's model refuses %s, so requests now go without.", " and ".join(sorted(refused)))
            self.options = options
        return answer

    def _ask(self, chat: Chat, max_tokens: int) -> Reply | InputError:
        turns = with_transcripts(chat.turns, chat.transcripts)
        messages = [in_openai_form({key: value for key, value in turn.items() if key != "weight"}) for turn in turns]
        body = {"model": self.name, "messages": messages, "max_tokens": max_tokens, "temperature": 0}
        try:
            answer = self._post(body | {"tools": chat.tools or None}, self.options)
            return _server_reply(json.loads(answer)["choices"][0])
        except InputError as error:
            return error
        except UnicodeEncodeError:
            return InputError("The row's text is not valid Unicode.")
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise InputError(f"{self.url} did not answer in OpenAI's format. Check the URL.") from error
        except self._openai.APIError as error:
            if (status := getattr(error, "status_code", None)) in _STATUSES_OF_A_REQUEST:
                return InputError(f"The server refused the request: {error.message:.300}")
            advice = "The same command continues from here."
            if status in (401, 403):
                advice = (
                    "Set OPENAI_API_KEY." if self._sends_key else "No key is sent to another machine without https."
                )
            raise InputError(f"{self.url} failed: {error.message:.300} {advice}") from error

    def reply(self, chats: list[Chat], max_tokens: int) -> list[Reply | InputError]:
        """An error stands in the place of a reply that the server would not give, or gave malformed."""
        with ThreadPoolExecutor(len(chats)) as pool:
            return list(pool.map(lambda chat: self._ask(chat, max_tokens), chats))
