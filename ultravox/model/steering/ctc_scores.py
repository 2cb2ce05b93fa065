"""How CTC reads the projector's outputs as tokens, in training and in decoding. It has no weights of its own.

An output's score for a token is a multiple of the cosine between it and the LLM's input embedding of that token, both
less the mean embedding.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F

from ultravox.model.chat.chat_text import ChatText

COSINE_SCALE = 25.0
_TOKENS_AT_A_TIME = 4096


def blank_token(chat: ChatText) -> int:
    """The space."""
    return (chat.encode("a ") or [0])[-1]


def spoken_tokens(chat: ChatText, text: str) -> list[int]:
    """After a space, so that the first word has the tokens that it has anywhere else."""
    return chat.encode(" " + chat.defuse(text))


class TokenDirections:
    """`embed` takes ids on any device, and the table has `size` of them."""

    def __init__(self, embed: Callable[[torch.Tensor], torch.Tensor], size: int) -> None:
        self.embed, parts = embed, torch.arange(size).split(_TOKENS_AT_A_TIME)
        self.mean = torch.stack([embed(ids).float().sum(0) for ids in parts]).sum(0) / size

    def of(self, vectors: torch.Tensor) -> torch.Tensor:
        return F.normalize(vectors - self.mean, dim=-1)
