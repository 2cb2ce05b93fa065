"""The fields of OpenAI's requests that the server takes. Any other is refused, so that none is dropped unseen."""

import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from ultravox.model.chat.messages import read_tools

_Text = Annotated[str, Field(min_length=1, max_length=1000)]
# They have no bearing on a reply.
_LABELS = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "include_obfuscation"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "prompt_cache_breakpoint", "cache_control"),
    # A client's own notes on a reply, which it sends back with the conversation.
    *("annotations", "parsed", "parsed_arguments", "index", "provider_specific_fields", "finish_reason"),
    *("confidence", "withheld_calls", "notice"),
}
# Clients send these unasked, with the values that turn them off.
_NEUTRAL = {"n": 1, "modalities": ["text"]}


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {
            name: one for name, one in given.items() if name not in _LABELS and one not in (None, _NEUTRAL.get(name))
        }


class _Form(_Strict):
    model: str = ""
    stream: bool = False
    temperature: float | None = Field(None, ge=0, le=100)
    hot_words: Any = None
    hints: bool | None = None
    trust: float | None = Field(None, ge=0, le=100)
    ctc_guide: float | None = Field(None, ge=0, le=100)
    loop_guard_tokens: int | None = Field(None, ge=0)


class _AudioData(_Strict):
    data: str
    format: str = ""  # the file's own header tells


class _AudioUrl(_Strict):
    url: str


class Part(_Strict):
    """It holds the field that its `type` names."""

    type: Literal["text", "refusal", "input_audio", "audio_url"]
    text: str | None = None
    refusal: str | None = None
    input_audio: _AudioData | None = None
    audio_url: _AudioUrl | None = None

    @model_validator(mode="after")
    def _holds_its_own(self) -> "Part":
        if self.model_fields_set != {"type", self.type}:
            raise ValueError(f"a part of type {self.type} has its data in the field {self.type}, and no other")
        return self


class _CalledFunction(_Strict):
    name: str
    arguments: str | dict[str, Any] = ""


class _Call(_Strict):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _CalledFunction


class Turn(_Strict):
    role: str
    content: list[Part] = []
    refusal: str = ""
    name: str | None = None
    tool_calls: list[_Call] = []
    tool_call_id: str | None = None
    reasoning_content: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _in_parts(cls, given: Any) -> Any:
        content = given.get("content") if isinstance(given, dict) else None
        if content is None or isinstance(content, list):
            return given
        return given | {
            "content": [
                {
                    "type": "text",
                    "text": content if isinstance(content, str) else json.dumps(content, ensure_ascii=False),
                }
            ]
        }


class _Function(_Strict):
    name: str
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False


class _Tool(_Strict):
    type: Literal["function"] = "function"
    function: _Function


class _AllowedTools(_Strict):
    mode: Literal["auto", "required"]
    tools: list[_Tool]


class ToolChoice(_Strict):
    type: Literal["function", "allowed_tools"] = "function"
    function: _Function | None = None
    allowed_tools: _AllowedTools | None = None


class _JsonSchema(_Strict):
    name: str = ""
    description: str = ""
    schema_: dict[str, Any] = Field({}, alias="schema")
    strict: bool = False  # a reply always fits


class ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _JsonSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> "ResponseFormat":
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("json_schema goes with the type json_schema, and no other")
        return self


class StreamOptions(_Strict):
    include_usage: bool = False


class ChatRequest(_Form):
    messages: list[Turn] = Field(min_length=1)
    tools: list[dict[str, Any]] | None = Field(None, max_length=128)  # as given, since their order is in the prompt
    tool_choice: ToolChoice | Literal["auto", "none", "required"] = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat()
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    repetition_penalty: float | None = Field(None, ge=0.001, le=1000)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    presence_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=1024)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    verbosity: Literal["low", "medium", "high"] = "medium"
    seed: int | None = None
    stop: list[_Text] = Field([], max_length=16)
    constrain: bool | None = None
    min_confidence: float | None = Field(None, ge=0, le=1)
    max_turns: int | None = Field(None, ge=1)

    @model_validator(mode="before")
    @classmethod
    def _with_stops_listed(cls, given: Any) -> Any:
        return (
            given | {"stop": [given["stop"]]}
            if isinstance(given, dict) and isinstance(given.get("stop"), str)
            else given
        )

    @model_validator(mode="after")
    def _has_known_tools(self) -> "ChatRequest":
        for tool in read_tools(self.tools or []):
            _Tool.model_validate(
                tool if "function" in tool else {"function": {k: tool[k] for k in tool.keys() - {"type"}}}
            )
        return self


class TranscriptionRequest(_Form):
    """The form's fields beside `file`. Long audio is always cut at its pauses, whatever `chunking_strategy` says."""

    prompt: str = Field("", max_length=10_000)
    language: str = ""
    languages: list[str] = Field([], max_length=100)
    keywords: list[str] = []
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    include: list[Literal["logprobs"]] = []
    timestamp_granularities: list[Literal["segment"]] = []
    chunking_strategy: Any = None

    @classmethod
    def of_form(cls, items: list[tuple[str, Any]]) -> "TranscriptionRequest":
        """A form repeats the name of a list, with or without `[]`, and gives an object's fields as `name[field]`."""
        values: dict[str, list[Any]] = {}
        for name, value in items:
            values.setdefault(name.partition("[")[0], []).extend([value] if value else [])
        lists = {name for name, field in cls.model_fields.items() if field.default == []}
        return cls.model_validate(
            {name: own if name in lists or own[1:] else own[0] for name, own in values.items() if own}
        )
