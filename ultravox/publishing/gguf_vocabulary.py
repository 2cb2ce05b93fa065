"""Describes a tokenizer to llama.cpp."""

import json
from typing import Any

from ultravox.model.audio.processor import UltravoxProcessor
from ultravox.model.input_errors import InputError
from ultravox.publishing.served_template import llama_cpp_template

_NORMAL, _CONTROL, _USER_DEFINED, _UNUSED = 1, 3, 4, 5
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
# llama.cpp has each way of splitting text built in, under a name.
_SPLITTERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_WORDS % r"\p{N}{1,3}",): "llama-bpe",
    (_WORDS % r"\p{N}",): "qwen2",
}


def splitter_name(tokenizer: Any) -> str:
    described = json.loads(tokenizer.backend_tokenizer.to_str())
    splitter = described["pre_tokenizer"] or {"type": None}
    steps = splitter.get("pretokenizers", [splitter])
    found = tuple(
        step.get("pattern", {}).get("Regex", step["type"]) for step in steps if step.get("use_regex") is not False
    )
    plain_bytes = any(step["type"] == "ByteLevel" and not step["add_prefix_space"] for step in steps)
    if described["model"]["type"] != "BPE" or not plain_bytes or found not in _SPLITTERS:
        raise InputError(
            "The GGUF writer takes the byte-level tokenizers of Llama 3, Qwen, SmolLM and GPT-2, and this LLM's "
            "splits text in another way. Use --format hf or vllm."
        )
    return _SPLITTERS[found]


def add_vocabulary(writer: Any, processor: UltravoxProcessor, size: int, end_of_turn_id: int) -> None:
    tokenizer = processor.tokenizer
    texts, added = {index: text for text, index in tokenizer.get_vocab().items()}, tokenizer.added_tokens_decoder
    kinds = dict.fromkeys(texts, _NORMAL) | {i: _CONTROL if t.special else _USER_DEFINED for i, t in added.items()}
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitter_name(tokenizer))
    writer.add_token_list([texts.get(index, f"[PAD{index}]") for index in range(size)])
    writer.add_token_types([kinds.get(index, _UNUSED) for index in range(size)])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_eos_token_id(tokenizer.eos_token_id or end_of_turn_id)
    writer.add_eot_token_id(end_of_turn_id)
    if tokenizer.bos_token_id is not None:
        writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_add_bos_token(False)  # the template writes one where it is wanted
    writer.add_chat_template(llama_cpp_template(processor))
