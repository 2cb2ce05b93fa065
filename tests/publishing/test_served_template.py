"""The template that vLLM and llama.cpp get, on messages as each hands them over. tests/gguf runs it in llama.cpp."""

import shutil

import jinja2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.chat_templates import RESULT, TOOLS, calls
from tests.exports import exported
from tests.publishing.served_prompts import PROMPT, SILENCE, here, model_with_defaults
from ultravox import UltravoxConfig, UltravoxProcessor
from ultravox.model.chat.messages import DEFAULT_PROMPT, read_messages
from ultravox.model.network.config import REPLY, TRANSCRIPT
from ultravox.publishing.served_template import llama_cpp_template, served_template

MARKER = "<__media_0i3emGdM__>"
CLIP = {"type": "audio"}


def text(words):
    return {"type": "text", "text": words}


def user(*parts):
    return {"role": "user", "content": list(parts)}


@pytest.fixture(scope="module")
def run(rows, tmp_path_factory):
    return model_with_defaults(tmp_path_factory.mktemp("served") / "run", rows)


@pytest.fixture(scope="module")
def processor(run):
    return UltravoxProcessor.from_pretrained(run)


def there(processor, template, messages, tools=None):
    options = {"tools": tools, "chat_template": template, "tokenize": False, "add_generation_prompt": True}
    return processor.tokenizer.apply_chat_template(messages, **options)


@pytest.mark.parametrize(
    ("parts", "prompt"),
    [
        ([CLIP], PROMPT),
        ([CLIP, CLIP], "go <|audio|> <|audio|> left"),
        ([CLIP, text("go left\n")], PROMPT),
        ([text("go left"), CLIP], PROMPT),
        ([CLIP, text(DEFAULT_PROMPT.removesuffix("<|audio|>"))], DEFAULT_PROMPT),
        ([text("up "), CLIP, text(" down")], "up <|audio|> down"),
        ([CLIP, text("up <|audio|> down")], "up <|audio|> down"),
        ([text("go left")], "go left"),
    ],
)
def test_each_runtime_gives_the_model_the_prompt_that_it_has_here(parts, prompt, processor):
    wanted = here(processor, prompt=prompt, audios=[SILENCE] * parts.count(CLIP))
    assert there(processor, served_template(processor), [user(*parts)]) == wanted
    joined = {"role": "user", "content": "".join(part.get("text", MARKER) for part in parts)}
    assert there(processor, llama_cpp_template(processor), [joined]) == wanted.replace("<|audio|>", MARKER)


@pytest.mark.parametrize(("system", "tools"), [("", []), ("no", TOOLS[:1])])
def test_a_request_overrides_each_default_and_keeps_its_calls(system, tools, processor):
    turns = [{"role": "system", "content": system}, {"role": "user", "content": "up"}]
    turns = read_messages([*turns, calls(("walk", {"to": "up", "note": "1, 2"})), RESULT])
    in_parts = [turn | {"content": [text(turn["content"])]} for turn in turns]
    for template in (served_template(processor), llama_cpp_template(processor)):
        assert there(processor, template, in_parts, tools) == here(processor, turns=turns, tools=tools)


@pytest.mark.parametrize("language", ["", " (language: de)"])
@pytest.mark.parametrize(("task", "prompt"), [(TRANSCRIPT, PROMPT), (REPLY, DEFAULT_PROMPT)])
def test_llama_servers_transcription_route_asks_as_our_own_does(language, task, prompt, run):
    processor = UltravoxProcessor.from_pretrained(run)
    processor.config.update({"task": task, "default_tools": None})
    asked = {"role": "user", "content": f"Transcribe audio to text{language}{MARKER}"}
    wanted = here(processor, prompt=prompt, audio=SILENCE).replace("<|audio|>", MARKER)
    assert there(processor, llama_cpp_template(processor), [asked]) == wanted


def test_that_route_is_refused_by_a_model_that_only_makes_calls(processor):
    with pytest.raises(jinja2.TemplateError, match="cannot transcribe"):
        there(processor, llama_cpp_template(processor), [user(text("Transcribe audio to text"), CLIP)])


def test_llama_servers_own_choice_to_think_does_not_override_training(run):
    processor = UltravoxProcessor.from_pretrained(run)
    processor.tokenizer.chat_template = "{{ 'thinks' if enable_thinking else 'answers' }}"
    options = {"chat_template": llama_cpp_template(processor), "enable_thinking": True, "tokenize": False}
    assert processor.tokenizer.apply_chat_template([user(CLIP)], **options) == "answers"


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.text("ab \n\r\t\\\"'{}%#-é日", min_size=1))
def test_a_default_stays_text_in_the_template(processor, words):
    config = UltravoxConfig.from_dict(processor.config.to_dict() | {"default_prompt": words + "<|audio|>"})
    config.default_system_prompt = words
    other = UltravoxProcessor(processor.audio_processor, processor.tokenizer, config)
    assert there(other, served_template(other), [user(CLIP)]) == here(other, audio=SILENCE)


def test_the_vllm_folder_is_asked_as_before_here_and_can_be_exported_again(run, processor, tmp_path, log):
    folder = exported(tmp_path / "one", run, format="vllm")
    assert f"vllm serve {folder} --trust-remote-code" in log.text and '"temperature": 0' in log.text
    plugin = folder / "vllm_tool_parser.py"
    assert f"--enable-auto-tool-choice --tool-call-parser ultravox --tool-parser-plugin {plugin} " in log.text
    assert 'register_module("ultravox")' in plugin.read_text()
    bare = {"audio": SILENCE, "prompt": "<|audio|>", "tools": [], "turns": [{"role": "system", "content": ""}]}
    served = UltravoxProcessor.from_pretrained(folder)
    assert here(served, **bare) == here(processor, **bare)
    assert there(served, None, [user(CLIP)]) == here(processor, audio=SILENCE)
    again = exported(tmp_path / "two", shutil.move(folder, tmp_path / "moved"), format="vllm")
    assert UltravoxProcessor.from_pretrained(again).chat_template == served.chat_template
