"""A model with default prompts and tools, and the prompt that this package gives it."""

import numpy as np

from tests import runs
from tests.chat_templates import NO_TOOLS_TEMPLATE, TOOLS
from ultravox import UltravoxProcessor
from ultravox.model.network.config import REPLY
from ultravox.model.pipeline import read_request
from ultravox.model.request import with_defaults

SYSTEM, PROMPT = 'Say "{{ 7 * 7 }}" -%} \\n\n', "go <|audio|> left"
SILENCE = np.zeros(1600, np.float32)


def model_with_defaults(folder, rows, **keys):
    run = runs.train(folder, rows, do_train=False, chat_template=NO_TOOLS_TEMPLATE, **keys)
    processor = UltravoxProcessor.from_pretrained(run)
    processor.chat.adopt_tool_template()
    processor.config.update({"default_prompt": PROMPT, "default_system_prompt": SYSTEM, "default_tools": TOOLS})
    processor.config.task = REPLY
    processor.save_pretrained(run)
    processor.config.save_pretrained(run)
    return run


def here(processor, **request):
    return processor.chat.render(*with_defaults(processor.config, read_request(request)))
