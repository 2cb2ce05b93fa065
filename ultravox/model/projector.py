"""Turns encoder frames into vectors in the LLM's embedding space."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import nn

from .ultravox_config import UltravoxConfig


class RMSNorm(nn.Module):
    """Normalises in fp32 and keeps the input's dtype, so an fp32 weight can train beside 16-bit activations."""

    def __init__(self, width: int, initial_weight: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.full((width,), initial_weight))

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return (F.rms_norm(hidden.float(), self.weight.shape, eps=1e-6) * self.weight).to(hidden.dtype)


class UltravoxProjector(nn.Module):
    def __init__(self, config: UltravoxConfig) -> None:
        super().__init__()
        self.stack_factor = config.stack_factor
        stacked_width = config.audio_config.hidden_size * config.stack_factor
        text_width = config.text_config.get_text_config().hidden_size
        middle_width = config.hidden_size // 2
        self.ln_pre = RMSNorm(stacked_width, config.norm_init)
        self.linear_1 = nn.Linear(stacked_width, config.hidden_size, bias=False)
        self.ln_mid = RMSNorm(middle_width, config.norm_init) if config.projector_ln_mid else nn.Identity()
        self.linear_2 = nn.Linear(middle_width, text_width, bias=False)
        self.ln_post = nn.Identity() if config.projector_ln_mid else RMSNorm(text_width, config.norm_init)

    def stack(self, chunks: Sequence[torch.Tensor]) -> torch.Tensor:
        """(frames, width) per chunk -> (tokens of all chunks, width * stack_factor)."""
        padded = [F.pad(frames, (0, 0, 0, -len(frames) % self.stack_factor)) for frames in chunks]
        return torch.cat(padded).view(-1, self.linear_1.in_features)

    def forward(self, stacked: torch.Tensor) -> torch.Tensor:
        value, gate = self.linear_1(self.ln_pre(stacked)).chunk(2, dim=-1)
        return self.ln_post(self.linear_2(self.ln_mid(value * F.silu(gate))))
