"""The fields of OpenAI's requests that the server takes. Any other is refused, so that none is dropped unseen."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

_Text = Annotated[str, Field(min_length=1, max_length=1000)]
# They have no bearing on a reply.
_LABELS = {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"}
# Clients send these unasked, with the values that turn them off.
_NEUTRAL = {
    "n": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logprobs": False,
    "top_logprobs": 0,
    "logit_bias": {},
    "modalities": ["text"],
    "response_format": {"type": "text"},
}


class _Form(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    model: str = ""
    stream: bool = False
    temperature: float | None = Field(None, ge=0, le=100)
    hot_words: Any = None
    hints: bool | None = None
    trust: float | None = Field(None, ge=0, le=100)
    ctc_guide: float | None = Field(None, ge=0, le=100)
    loop_guard_tokens: int | None = Field(None, ge=0)


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatRequest(_Form):
    messages: list[dict[str, Any]] = Field(min_length=1)
    tools: list[dict[str, Any]] | None = Field(None, max_length=128)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    repetition_penalty: float | None = Field(None, ge=0.001, le=1000)
    seed: int | None = None
    stop: list[_Text] = Field([], max_length=16)
    constrain: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        kept = {name: value for name, value in given.items() if value not in (None, _NEUTRAL.get(name))}
        kept |= {"stop": [kept["stop"]]} if isinstance(kept.get("stop"), str) else {}
        return {name: value for name, value in kept.items() if name not in _LABELS}


class TranscriptionRequest(_Form):
    """The form's fields beside `file`."""

    prompt: str = ""
    language: str = ""
    response_format: Literal["json", "text"] = "json"
