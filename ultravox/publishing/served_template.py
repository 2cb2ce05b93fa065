"""The chat template for vLLM and llama.cpp, which read none of our config: a prelude applies the model's defaults."""

import re
import string
from typing import Any

from ultravox.model.audio.processor import UltravoxProcessor
from ultravox.model.chat.messages import AUDIO_PLACEHOLDER, DEFAULT_PROMPT, without_breaks
from ultravox.model.request import default_prompt, transcription_prompt

_OPENING, _CLOSING = "{#- ultravox defaults -#}", "{#- end of the defaults #}"
_EARLIER_PRELUDE = re.compile(f"{re.escape(_OPENING)}.*?{re.escape(_CLOSING)}", re.DOTALL)
# What llama-server asks at /v1/audio/transcriptions. It adds " (language: xx)" if the request names one.
_LLAMA_CPP_REQUEST = "Transcribe audio to text"
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r"})
# vLLM gives a clip as a part without text, once it sees a loop over `message["content"]`. llama.cpp gives it as a
# marker in the text, which is another in each process, and has no `dict`.
# ChatText, which has applied the defaults, sets `as_given`.
_PRELUDE = """
{%- if as_given is not defined -%}
  {%- set asked = namespace(turns=[], text="", has_system=false) -%}
  {%- for message in messages -%}
    {%- set asked.text = message["content"] if message["content"] is string else "" -%}
    {%- if message["content"] and message["content"] is not string -%}
      {%- for part in message["content"] -%}
        {%- set is_clip = part["type"] in ["audio", "input_audio", "audio_url"] -%}
        {%- set asked.text = asked.text ~ ("<__media_part>" if is_clip else part["text"]) -%}
      {%- endfor -%}
    {%- endif -%}
    {%- if message["role"] == "user" and "<__media_" in asked.text -%}
      {%- set marker = "<__media_" ~ asked.text.split("<__media_")[1].split(">")[0] ~ ">" -%}
      {%- set clip = "<|audio|>" if marker == "<__media_part>" else marker -%}
      {%- set pieces = asked.text.split(marker) -%}
      {%- set words = pieces | join(" ") | trim -%}
      {%- set words = words.split() | join(" ") -%}
      {%- if words == transcription_request or words.startswith(transcription_request ~ " (language: ") -%}
        {%- if only_calls -%}
          {{- raise_exception("This model was trained to call tools, and cannot transcribe.") -}}
        {%- endif -%}
        {%- set words = transcription_request -%}
      {%- endif -%}
      {%- if "<|audio|>" in words -%}
        {%- set asked.text = pieces | join("") | replace("<|audio|>", clip) -%}
      {%- elif pieces | length > 1 and words in known_prompts -%}
        {%- set asked.text = clip -%}
        {%- for piece in pieces[2:] -%}{%- set asked.text = asked.text ~ " " ~ clip -%}{%- endfor -%}
        {%- set asked.text = known_prompts[words] | replace("<|audio|>", asked.text) -%}
      {%- else -%}
        {%- set asked.text = pieces | join(clip) -%}
      {%- endif -%}
    {%- endif -%}
    {%- set asked.has_system = asked.has_system or message["role"] == "system" -%}
    {%- if message["role"] == "system" and default_system_prompt and not asked.text -%}
    {%- elif asked.text == message["content"] -%}
      {%- set asked.turns = asked.turns + [message] -%}
    {%- elif message["tool_calls"] or message["tool_call_id"] or message["reasoning_content"] -%}
      {%- set asked.turns = asked.turns + [dict(message, content=asked.text)] -%}
    {%- else -%}
      {%- set asked.turns = asked.turns + [{"role": message["role"], "content": asked.text}] -%}
    {%- endif -%}
  {%- endfor -%}
  {%- if default_system_prompt and not asked.has_system -%}
    {%- set asked.turns = [{"role": "system", "content": default_system_prompt}] + asked.turns -%}
  {%- endif -%}
  {%- set messages = asked.turns -%}
  {%- if default_tools and (tools is not defined or tools is none) -%}{%- set tools = default_tools -%}{%- endif -%}
{%- endif -%}
"""


def _literal(value: Any) -> str:
    """In the Jinja that both runtimes read: llama.cpp knows few escapes, and neither knows JSON's null."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(_literal, value)) + "]"
    if isinstance(value, str):
        return '"' + without_breaks(value).translate(_ESCAPES) + '"'
    return repr(value).lower()


def _words(prompt: str) -> str:
    return " ".join(prompt.replace(AUDIO_PLACEHOLDER, " ").split())


def served_template(processor: UltravoxProcessor) -> str:
    """A clip with no words gets the trained prompt. So does one with that prompt's words, on whichever side."""
    config, template = processor.config, _EARLIER_PRELUDE.sub("", processor.tokenizer.get_chat_template())
    prompt = default_prompt(config, 1)
    known = {_LLAMA_CPP_REQUEST: transcription_prompt(config), _words(DEFAULT_PROMPT): DEFAULT_PROMPT}
    values = {
        "known_prompts": known | {"": prompt, _words(prompt): prompt},
        "transcription_request": _LLAMA_CPP_REQUEST,
        "only_calls": bool(config.default_tools) and not config.transcribes,
        "default_system_prompt": config.default_system_prompt,
        "default_tools": config.default_tools,
    }
    settings = [f"{{%- set {name} = {_literal(value)} -%}}" for name, value in values.items()]
    settings += [
        f"{{%- if {name} is not defined %}}{{%- set {name} = {_literal(value)} %}}{{%- endif %}}"
        for name, value in processor.chat.template_kwargs.items()
        if name in template
    ]
    return _OPENING + "".join(settings) + _PRELUDE + _CLOSING + template


def llama_cpp_template(processor: UltravoxProcessor) -> str:
    """Respells what our tool template uses and llama.cpp's Jinja lacks. All beyond ASCII then counts as a letter."""
    signs = string.punctuation + " \t\n\r"
    in_no_name = _literal([sign for sign in signs if sign not in "-._"])
    spellings = {
        'name.replace("-", "_").replace(".", "_").isidentifier()': (
            f'(name[:1] not in "{string.digits}" and not ({in_no_name} | select("in", name) | list))'
        ),
        "value[:1].isalpha()": f"value and value[:1] not in {_literal(signs + string.digits)}",
        'dict(turn, reasoning_content=message["reasoning_content"])': (
            '{"role": role, "content": turn["content"], "reasoning_content": message["reasoning_content"]}'
        ),
    }
    template = served_template(processor)
    for ours, theirs in spellings.items():
        template = template.replace(ours, theirs)
    # llama-server always passes this, as true unless told otherwise, so a default would never apply.
    thinks = _literal(processor.chat.template_kwargs["enable_thinking"])
    return f"{{%- set enable_thinking = {thinks} -%}}{template}"
