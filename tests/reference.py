"""The losses written plainly: one row at a time, stock modules, and logits at every position."""

import json
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers

from tests.recordings import read_rows
from ultravox import UltravoxModel, UltravoxProcessor
from ultravox.model.weights.lora_adapters import plain_name

PROMPT = "Write down exactly what is said, and nothing else: <|audio|>"


def _listed(value):
    return value if isinstance(value, list) else [] if value is None else [value]


def loss_and_gradients(folder, manifest, distil, temperature=2.0, eot_weight=1.0, teacher_model=None):
    """For the model saved in `folder`, with the whole manifest as one batch."""
    model = UltravoxModel.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    for weight in model.parameters():
        weight.requires_grad_(weight.is_floating_point())
    processor = UltravoxProcessor.from_pretrained(folder)
    tokenizer = processor.tokenizer
    source = teacher_model or json.loads((Path(folder) / "config.json").read_text())["text_model_id"]
    teacher = distil and transformers.AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, attn_implementation="eager"
    )

    def encode(text):
        return tokenizer.encode(text, add_special_tokens=False)

    per_token = []
    for row in read_rows(manifest):
        texts = _listed(row.get("text"))
        *turns, reply = row.get("messages") or [
            {"role": "user", "content": row.get("prompt", PROMPT)},
            {"role": "assistant", "content": row.get("response", " ".join(texts))},
        ]
        chat = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
        targets = torch.tensor(encode(reply["content"] + "<|im_end|>"))
        inputs = dict(processor(chat, [Path(manifest).parent / name for name in _listed(row.get("audio"))]))
        inputs["input_ids"] = torch.cat([inputs["input_ids"], targets[None]], 1)
        del inputs["attention_mask"]
        logits = model(**inputs).logits[0, -len(targets) - 1 : -1]
        if not distil:
            per_token.append(F.cross_entropy(logits, targets, reduction="none"))
            continue
        pieces = chat.split("<|audio|>")
        read = [
            token for piece, text in zip(pieces, [*texts, ""], strict=True) for token in encode(piece) + encode(text)
        ]
        with torch.no_grad():
            taught = teacher(torch.tensor([read + targets.tolist()])).logits[0, -len(targets) - 1 : -1]
        student, wanted = (
            (logits / temperature).log_softmax(-1),
            (taught[:, : logits.shape[1]] / temperature).softmax(-1),
        )
        per_token.append(F.kl_div(student, wanted, reduction="none").sum(-1))
    loss = torch.cat(per_token).mean()
    if distil:
        loss = loss + eot_weight * torch.stack([losses[-1] for losses in per_token]).mean()
    loss.backward()
    return loss.item(), {
        plain_name(name): weight.grad for name, weight in model.named_parameters(remove_duplicate=False)
    }
