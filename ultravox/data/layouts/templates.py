"""Renders a set's Jinja templates over a row, in the sandbox. A row's text is a value, never a template."""

import functools
import re
import types
from typing import Any

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ultravox.data.settings import SetEntry
from ultravox.model.chat.messages import as_literal, map_text
from ultravox.model.input_errors import InputError

TEMPLATE_KEYS = ("user_template", "assistant_template", "transcript_template", "system_prompt_template")
_PUNCTUATION_TAGS = {"COMMA": ",", "PERIOD": ".", "QUESTIONMARK": "?", "EXCLAMATIONPOINT": "!"}
_SOUND_TAGS = re.compile(r"<(SIL|MUSIC|NOISE|OTHER)>")


def format_asr_text(text: str) -> str:
    """Turn GigaSpeech's tags into punctuation, and upper case into ordinary case."""
    text = _SOUND_TAGS.sub("", text)
    for tag, mark in _PUNCTUATION_TAGS.items():
        text = re.sub(rf"\s*<{tag}>", mark, text)
    text = " ".join(text.split())
    if not text.isupper():
        return text
    text = re.sub(r"\bi\b", "I", text.lower())
    return re.sub(r"(^|[.?!] )\w", lambda match: match[0].upper(), text)


@functools.cache
def compile_template(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        undefined=jinja2.StrictUndefined, finalize=lambda value: "" if value is None else value
    )
    return environment.from_string(source, {"text_proc": types.SimpleNamespace(format_asr_text=format_asr_text)})


def check_templates(entry: SetEntry) -> None:
    for key in TEMPLATE_KEYS:
        try:
            compile_template(getattr(entry, key) or "")
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"{key} of '{entry.name}' is not a valid template: {error.message}.") from error


def render_template(entry: SetEntry, key: str, row: dict[str, Any]) -> str:
    # Only a prompt column may place a clip.
    values = {name: value if name.endswith("prompt") else map_text(as_literal, value) for name, value in row.items()}
    try:
        return compile_template(getattr(entry, key)).render({**values, **(entry.user_template_args or {})})
    except (jinja2.TemplateError, TypeError, ValueError, ArithmeticError) as error:
        raise InputError(f"{key} failed: {error}. The row's columns are: {', '.join(row)}.") from error
