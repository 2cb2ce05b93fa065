"""A small LLM that judges how well each of Whisper's transcripts of a chunk reads.

Like Whisper's decoder it is no part of the model: each process loads its own copy, which never trains.
"""

import os
from typing import Any

import torch
import torch.nn.functional as F

from ultravox.model.audio.processor import load_tokenizer
from ultravox.model.listening.hint_config import HintConfig
from ultravox.model.weights.backbones import Backbone
from ultravox.model.weights.model_files import hub_revision, read_backbone_config

ROLE = "hint_config.rescorer"
# A CPU plans a 16-bit kernel for each shape.
_LENGTH_STEP = 16


def rescorer_backbone(hint_config: HintConfig, **access: Any) -> Backbone:
    source, revision = str(hint_config.rescorer), hint_config.rescorer_revision
    return Backbone("rescorer", ROLE, read_backbone_config(source, ROLE, revision, **access), source, revision)


def _as_tree(rows: list[list[int]]) -> tuple[list[int], list[torch.Tensor]]:
    """The rows' tokens, with a beginning that several share only once, and each row's places among them."""
    places: dict[tuple[int, ...], int] = {}
    paths = [[places.setdefault(tuple(row[: end + 1]), len(places)) for end in range(len(row))] for row in rows]
    return [beginning[-1] for beginning in places], list(map(torch.tensor, paths))


class Rescorer:
    def __init__(self, hint_config: HintConfig, device: torch.device, dtype: torch.dtype, **access: Any) -> None:
        own = rescorer_backbone(hint_config, **access)
        revision = hub_revision(own.revision) or "main"
        self.tokenizer = load_tokenizer(str(own.source), own.config, revision=revision, **access)
        self.llm = own.load(dtype, device_map={"": device}, attn_implementation="eager", **access)

    def __call__(self, earlier: str, texts: list[str]) -> list[float]:
        """Each text's log chance as the line after `earlier`, less that of the tokens which they all begin with."""
        # The first word must have a token before it, which a line break alone does not give in every tokenizer.
        rows = self.tokenizer([f"{earlier or '.'}\n{text}" for text in texts], split_special_tokens=True)["input_ids"]
        ids, paths = _as_tree(rows)
        first, size = max(len(os.path.commonprefix(rows)), 1), len(ids) + -len(ids) % _LENGTH_STEP
        tokens, seen = F.pad(torch.tensor(ids), (0, size - len(ids))), torch.eye(size, dtype=torch.bool)
        for path in paths:
            seen[path[:, None], path] = torch.ones(len(path), len(path), dtype=torch.bool).tril()
        mask = ~seen * torch.tensor(torch.finfo(self.llm.dtype).min, dtype=self.llm.dtype)
        given = {"input_ids": tokens, "position_ids": seen.sum(1) - 1, "attention_mask": mask[None]}
        given = {name: tensor[None].to(self.llm.device) for name, tensor in given.items()}
        skipped = (first - 1) // _LENGTH_STEP * _LENGTH_STEP
        chances = self.llm(**given, use_cache=False, logits_to_keep=size - skipped).logits[0, skipped - size :]
        chances = chances.log_softmax(1, dtype=torch.float32)
        return [chances[path[first - 1 : -1] - skipped, tokens[path[first:]]].sum().item() for path in paths]
