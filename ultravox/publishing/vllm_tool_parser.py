"""A plugin for `vllm serve` that reads calls as the model's own pipeline does. It runs from the export's folder."""

import functools
import json
import uuid
from pathlib import Path
from typing import Any

import transformers
from vllm.tool_parsers import abstract_tool_parser as parsing

_FOLDER = Path(__file__).absolute().parent
_STOP_IDS = json.loads((_FOLDER / "generation_config.json").read_bytes())["eos_token_id"]


@functools.cache
def _reader() -> Any:
    return transformers.AutoProcessor.from_pretrained(_FOLDER, trust_remote_code=True).replies


@parsing.ToolParserManager.register_module("ultravox")
class UltravoxToolParser(parsing.ToolParser):
    _prompt: Any = None
    _sent = ""

    def adjust_request(self, request: Any) -> Any:
        if request.tool_choice in ("auto", None):
            # Some calls are marked by special tokens, and only its stop token shows that a reply was not cut.
            request.skip_special_tokens = request.spaces_between_special_tokens = False
            request.include_stop_str_in_output = True
        return super().adjust_request(request)

    def _prompt_for(self, request: Any) -> Any:
        if self._prompt is None:
            tools = [tool.model_dump(exclude_none=True) for tool in request.tools or []]
            self._prompt = _reader().prompt([{"role": "user", "content": "?"}], tools or None)
        return self._prompt

    def _read(self, ids: list[int], request: Any) -> tuple[str, list[dict[str, Any]]]:
        reply = _reader().read(ids, self._prompt_for(request), _STOP_IDS)
        calls = reply.message.get("tool_calls") or []
        return reply.words, [call | {"id": f"call{uuid.uuid4().hex}"} for call in calls]

    def extract_tool_calls(self, model_output: str, request: Any) -> Any:
        words, calls = self._read(_reader().chat.encode(model_output), request)
        # Even with no call, as vLLM would otherwise answer with the raw text, stop token included.
        return parsing.ExtractedToolCallInformation(tools_called=True, tool_calls=calls, content=words or None)

    def extract_tool_calls_streaming(
        self, _before: str, text: str, _new: str, _ids_before: Any, _ids: Any, _new_ids: Any, request: Any
    ) -> Any:
        ids, calls = _reader().chat.encode(text), list[dict[str, Any]]()
        if ids and ids[-1] in _STOP_IDS:
            words, calls = self._read(ids, request)
        else:
            words = _reader().read_so_far(ids, self._prompt_for(request))
        new, self._sent = words[len(self._sent) :], max(words, self._sent, key=len)
        if not (new or calls):
            return None
        numbered = [call | {"index": index} for index, call in enumerate(calls)]
        return parsing.DeltaMessage(content=new or None, tool_calls=numbered)
