"""A Gradio page on which to talk to a model. It is served on loopback, and reaches no other host."""

import logging
import os
from collections.abc import Iterator
from typing import Any

import torch

from ultravox.inference.chat_session import open_session
from ultravox.inference.settings import DemoSettings
from ultravox.inference.terminal_chat import placed_prompt, user_turn
from ultravox.model.input_errors import InputError, first_line, require

log = logging.getLogger(__name__)


def _page(gradio: Any, settings: DemoSettings) -> Any:
    session = open_session(settings)

    def answer(clip: str | None, prompt: str) -> Iterator[str]:
        clips, reply = [clip] if clip else [], ""
        if settings.seed is not None:
            torch.manual_seed(settings.seed)
        try:
            if not (clips or prompt.strip()):
                raise InputError("Record or upload a clip, or type a prompt.")
            turn = user_turn(placed_prompt(prompt, len(clips)), clips)
            yield reply
            for piece in session.anew().reply(*turn, **settings.generation_options):
                yield (reply := reply + piece)
        except InputError as error:
            yield f"error: {error}"

    with gradio.Blocks(title="ultravox", analytics_enabled=False) as page:
        gradio.Markdown("# Talk to the model")
        with gradio.Row():
            with gradio.Column():
                clip = gradio.Audio(sources=["upload", "microphone"], type="filepath", label="Speech", buttons=[])
                prompt = gradio.Textbox(label="Prompt", placeholder="Leave it empty for the model's own prompt")
                send = gradio.Button("Send", variant="primary")
            # A text box shows the reply as text, where a chat box would render its Markdown and fetch its images.
            reply = gradio.Textbox(label="Reply", lines=12, interactive=False)
        gradio.on([send.click, prompt.submit], answer, [clip, prompt], reply, api_name="answer")
    return page


def serve(settings: DemoSettings) -> None:
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
    gradio = require("gradio", "demo")
    page = _page(gradio, settings)
    # The stock themes fetch their fonts from Google.
    theme = gradio.themes.Default(font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"])
    local = {"server_name": "127.0.0.1", "server_port": settings.port, "share": False, "ssr_mode": False}
    try:
        page.launch(**local, theme=theme, footer_links=[], max_file_size="200mb", quiet=True, prevent_thread_lock=True)
    except OSError as error:
        raise InputError(
            f"Cannot serve on port {settings.port}; choose another --port. ({first_line(error)})"
        ) from error
    log.info("Open http://127.0.0.1:%d in a browser. Ctrl-C ends the demo.", settings.port)
    page.block_thread()
