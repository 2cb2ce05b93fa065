"""The shell commands that serve a vLLM or GGUF export, and ask it as `evaluate` does."""

import json
import shlex
from pathlib import PurePath

from ultravox.evaluation.settings import EvaluateSettings
from ultravox.model.network.config import UltravoxConfig
from ultravox.publishing.folders import TOOL_PARSER_FILE
from ultravox.publishing.gguf_files import ENCODER_FILE, LLM_FILE

HOST, PORT = "127.0.0.1", 8000


def server_command(export_format: str, location: str, config: UltravoxConfig) -> str:
    """`location` is the export's folder."""
    if export_format == "vllm":
        words = ["vllm", "serve", location, "--trust-remote-code", "--enable-auto-tool-choice"]
        words += ["--tool-call-parser", "ultravox", "--tool-parser-plugin", str(PurePath(location, TOOL_PARSER_FILE))]
        words += ["--dtype", "float32"] if config.needs_float32 else []  # vLLM narrows float32 unless it is told
    else:
        llm, encoder = (str(PurePath(location, name)) for name in (LLM_FILE, ENCODER_FILE))
        words = ["llama-server", "-m", llm, "--mmproj", encoder, "--jinja"]
    return shlex.join([*words, "--host", HOST, "--port", str(PORT)])


def request_command() -> str:
    """The clip goes alone, as the chat template holds the prompt. curl drops the line breaks that base64 writes."""
    clip = {"type": "input_audio", "input_audio": {"format": "wav", "data": "$(base64 < speech.wav)"}}
    body = {
        "temperature": 0,
        "max_tokens": EvaluateSettings.eval_max_tokens,
        "messages": [{"role": "user", "content": [clip]}],
    }
    url = f"http://{HOST}:{PORT}/v1/chat/completions"
    return f"curl -sS {url} -H 'Content-Type: application/json' -d @- <<EOF\n{json.dumps(body)}\nEOF"
