"""Has a model answer sets, and writes results.json and predictions.jsonl."""

import itertools
import json
import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from ultravox.data.augmentation import Augmentation, augment
from ultravox.data.conversations import read_conversation
from ultravox.data.data_set import DataSet, SkippedRow
from ultravox.data.records import estimated_seconds
from ultravox.evaluation.metrics import score
from ultravox.inference.responder import Request, Responder
from ultravox.model.chat_text import TOKEN_BREAK
from ultravox.model.input_errors import InputError
from ultravox.runtime.durable_files import write_atomically
from ultravox.runtime.ranks import Ranks

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluator:
    responder: Responder
    ranks: Ranks
    batch_size: int
    seed: int = 0
    augmentations: list[Augmentation] = field(default_factory=list)

    def _answer(self, data_set: DataSet, indices: list[int]) -> dict[int, tuple[str, str] | SkippedRow]:
        """Each row's reference and prediction, or why it has none."""
        outcomes: dict[int, tuple[str, str] | SkippedRow] = {}
        references, requests = {}, []
        for index in indices:
            row, rng = data_set.row(index), np.random.default_rng([self.seed, index])
            try:
                conversation = read_conversation(row.record, row.entry)
                if conversation.reply is None:
                    raise InputError("The row has no reference: give 'text' or 'response'.")
                self.responder.processor.chat.render(conversation.turns, conversation.tools)
                clips = [augment(clip.read(row.max_seconds), self.augmentations, rng) for clip in conversation.clips]
            except InputError as error:
                outcomes[index] = SkippedRow.of(row, error)
                continue
            references[index] = conversation.reply["content"].replace(TOKEN_BREAK, "")
            requests.append(Request(conversation.turns, clips, conversation.tools))
        for (index, reference), prediction in zip(references.items(), self.responder(requests), strict=True):
            outcomes[index] = reference, prediction
        return outcomes

    def _answer_all(self, data_set: DataSet) -> list[tuple[str, str] | SkippedRow]:
        order = list(range(data_set.size))
        if not data_set.source.is_stream:
            order.sort(key=lambda index: -estimated_seconds(data_set.source.metadata(index)))
        rounds = range(0, len(order), self.batch_size * self.ranks.size)
        outcomes: dict[int, tuple[str, str] | SkippedRow] = {}
        for start in tqdm(rounds, f"Scoring {data_set.entry.name}", disable=None if self.ranks.is_first else True):
            own = start + self.ranks.rank * self.batch_size
            outcomes |= self._answer(data_set, order[own : own + self.batch_size])
        outcomes = dict(itertools.chain.from_iterable(part.items() for part in self.ranks.gather(outcomes)))
        return [outcomes[index] for index in range(data_set.size)]

    def run(self, sets: list[DataSet], folder: Path) -> dict[str, dict[str, Any]]:
        torch.manual_seed(self.seed + self.ranks.rank)
        results, lines = {}, []
        for data_set in sets:
            name, outcomes = data_set.entry.name, self._answer_all(data_set)
            pairs = [outcome for outcome in outcomes if isinstance(outcome, tuple)]
            skipped = [outcome for outcome in outcomes if isinstance(outcome, SkippedRow)]
            if not pairs:
                raise InputError(f"No row of {name} can be scored. For example, {skipped[0]}")
            for row in skipped:
                log.warning("Skipped %s", row)
            scores = score(data_set.entry.eval_config, [pair[0] for pair in pairs], [pair[1] for pair in pairs])
            results[name] = scores | {"samples": len(pairs), "skipped": len(skipped)}
            lines += [
                {"set": name, "reference": reference, "prediction": prediction} for reference, prediction in pairs
            ]
            figures = ", ".join(f"{key} {value:.4f}" for key, value in scores.items() if isinstance(value, float))
            log.info("%s, %d rows: %s", name, len(pairs), figures)
        if self.ranks.is_first:
            folder.mkdir(parents=True, exist_ok=True)
            text = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)
            write_atomically(folder / "predictions.jsonl", text)
            write_atomically(folder / "results.json", json.dumps(results, indent=2, ensure_ascii=False) + "\n")
        return results
