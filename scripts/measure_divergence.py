"""KL(first model || each other) per reply token, with every model hearing the clips and reading the true replies.

Usage: measure_divergence.py MANIFEST MODEL OTHER_MODEL...
"""

import sys
from collections.abc import Iterator

import torch

from ultravox import UltravoxModel, UltravoxProcessor
from ultravox.data.conversations import read_conversation
from ultravox.data.opening import open_sets
from ultravox.data.settings import DatasetArgs, SetChoice
from ultravox.runtime.hardware import choose_device, choose_dtype

_BATCH_SIZE = 16


@torch.no_grad()
def reply_log_probabilities(source: str, manifest: str) -> Iterator[torch.Tensor]:
    processor, place = UltravoxProcessor.from_pretrained(source), choose_device("auto")
    model = UltravoxModel.from_pretrained(source, dtype=choose_dtype("auto", place), device_map=place)
    (data_set,), chat = open_sets([SetChoice(manifest)], [], DatasetArgs(), "test"), processor.chat
    rows = [read_conversation(row.record, row.entry) for row in data_set.sample(data_set.size)]
    for start in range(0, len(rows), _BATCH_SIZE):
        batch = rows[start : start + _BATCH_SIZE]
        replies = [row.reply["content"] if row.reply else "" for row in batch]
        texts = [chat.render(row.turns) + reply for row, reply in zip(batch, replies, strict=True)]
        counts = [len(chat.encode(reply)) + 1 for reply in replies]  # with the end of turn
        inputs = processor(texts, [clip.read(data_set.max_seconds) for row in batch for clip in row.clips])
        logits = model(**inputs.to(model.device), logits_to_keep=max(counts)).logits
        yield from (row[-count:].float().log_softmax(-1) for row, count in zip(logits, counts, strict=True))


if __name__ == "__main__":
    manifest, first, *others = sys.argv[1:]
    wanted = torch.cat(list(reply_log_probabilities(first, manifest)))
    for other in others:
        given = torch.cat(list(reply_log_probabilities(other, manifest)))
        print(f"{other}: {(wanted.exp() * (wanted - given)).sum(-1).mean():.4f}")
