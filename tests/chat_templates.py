"""Tiny tokenizers for the chat templates of published LLMs, and conversations to try on them."""

import functools
import json
import re

import tokenizers
import transformers

from tests import tiny_models
from ultravox.data.conversations import read_conversation
from ultravox.data.settings import SetEntry
from ultravox.data.sources.records import Record
from ultravox.data.tokenization import ChatTokenizer
from ultravox.model.chat.chat_text import ChatText
from ultravox.model.chat.reply_reading import ReplyReader

FILES = {
    "glm": "GLM-4.6",
    "smollm3": "HuggingFaceTB-SmolLM3-3B",
    "mistral": "Mistral-Small-3.2-24B-Instruct-2506",
    "gemma3": "gemma3",
    "gemma4": "google-gemma-4-31B-it",
    "gptoss": "gptoss",
    "granite": "ibm-granite-granite-3.3-2B-Instruct",
    "lfm2": "lfm2",
    "llama3": "llama3_2",
    "phi3": "phi3_5",
    "qwen2": "qwen2_5",
    "qwen3": "qwen3",
    "qwen3.5": "qwen3_5_think",
}
ONE_CALL_A_TURN = ("gptoss", "llama3")
# As SmolLM2's does, it writes only each turn's role and content.
NO_TOOLS_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_CONTROL = r'<\|[\w"]+\|?>|<\w+\|>|\[/?[A-Z_]{4,}\]|\[gMASK\]|<sop>|<(?:start|end)_of_turn>'
_TAGS = r"</?(?:think|tool_call|tool_response|arg_key|arg_value)>"
_CORPUS = [" ".join(tiny_models.WORDS), "user\n\nassistant\n\n", '{"name": "go", "arguments": {"to": 10}}'] * 3

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "walk",
            "description": "Walks somewhere.",
            "parameters": {
                "type": "object",
                "properties": {
                    "to": {"type": "string", "enum": ["up", "up left", "down"], "description": "Where."},
                    "steps": {"type": "integer", "minimum": 1, "maximum": 20, "description": "How far."},
                    "note": {"type": "string", "description": "Why."},
                },
                "required": ["to"],
            },
        },
    },
    {"type": "function", "function": {"name": "halt", "description": "Stops.", "parameters": {"type": "object"}}},
]
ASK = {"role": "user", "content": "one <|audio|>"}
RESULT = {"role": "tool", "content": "arrived"}


def says(content, **more):
    return {"role": "assistant", "content": content, **more}


def calls(*made, **more):
    """An assistant's turn from (name, arguments) pairs, as OpenAI writes it."""
    functions = [{"name": name, "arguments": json.dumps(arguments)} for name, arguments in made]
    return says(None, tool_calls=[{"type": "function", "function": function} for function in functions]) | more


def calls_in(message):
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in message["tool_calls"]]


def tokenizer_for(template, kind="special"):
    """`kind` says what tags such as <think> are: special tokens, added ones as in Qwen, or text. Or sentencepiece."""
    if kind == "sentencepiece":
        core = tokenizers.SentencePieceBPETokenizer()
        letters = [*map(chr, range(32, 127)), "\n"]
        core.train_from_iterator(_CORPUS, 140, initial_alphabet=letters, show_progress=False)
        steps = tokenizers.decoders  # Llama 2's, by which llguidance knows the kind
        core.decoder = steps.Sequence(
            [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)]
        )
    else:
        core = tokenizers.ByteLevelBPETokenizer()
        core.train_from_iterator(_CORPUS, 300, show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core._tokenizer, chat_template=template, bos_token="<s>", eos_token="</s>"
    )
    tokenizer.add_tokens(sorted(set(re.findall(_CONTROL, template))), special_tokens=True)
    if kind != "text":
        tokenizer.add_tokens(sorted(set(re.findall(_TAGS, template))), special_tokens=kind != "added")
    return tokenizer


class Family:
    """The conversation mechanism on one template."""

    def __init__(self, template, kind="special", **template_kwargs):
        self.chat = ChatText(tokenizer_for(template, kind), template_kwargs)
        self.reader = ReplyReader(self.chat)
        self.stops = self.reader.writer.stop_ids

    def conversation(self, messages, tools=None):
        clips = ["a.wav"] * json.dumps(messages).count("one <|audio|>")
        return read_conversation(Record({"audio": clips, "messages": messages, "tools": tools}, "", 1), SetEntry("set"))

    def trained(self, messages, tools=None, mask=None):
        """With no mask, the last reply alone is under loss."""
        conversation = self.conversation(messages, tools)
        for turn in [] if mask else conversation.turns:
            turn["weight"] = 0
        return ChatTokenizer(self.chat, mask or "last_assistant")(conversation).sequence

    def text(self, ids):
        return self.chat.tokenizer.decode([token for token in ids if token >= 0])

    def learnt(self, messages, tools=None, mask=None):
        sequence = self.trained(messages, tools, mask)
        return sequence.ids[sequence.targets].tolist()

    def prompt(self, messages, tools=None):
        conversation = self.conversation(messages, tools)
        return self.reader.prompt(conversation.turns, conversation.tools)

    def read_back(self, messages, tools=None):
        """What a model that has learnt the last turn by heart is understood to say."""
        return self.reader.read(self.learnt(messages, tools), self.prompt(messages, tools), self.stops)


@functools.cache
def family(shared, name, kind="special", **template_kwargs):
    return Family((shared / "chat_templates" / f"{FILES[name]}.jinja").read_text(), kind, **template_kwargs)
