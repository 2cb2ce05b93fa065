"""Turns encoder frames into vectors in the LLM's embedding space."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from transformers.models.whisper.modeling_whisper import WhisperEncoderLayer

from ultravox.model.network.config import UltravoxConfig


class RMSNorm(nn.Module):
    """Normalises in fp32 and keeps the input's dtype, so an fp32 weight can train beside 16-bit activations."""

    def __init__(self, width: int, initial_weight: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.full((width,), initial_weight))

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return (F.rms_norm(hidden.float(), self.weight.shape, eps=1e-6) * self.weight).to(hidden.dtype)


class Projector(nn.Module):
    """Its forward takes stacked frames, (tokens, width), and how many of those tokens each chunk has in turn."""

    def __init__(self, config: UltravoxConfig) -> None:
        super().__init__()
        self.stack_factor = config.stack_factor
        self.stacked_width = config.encoder.width * config.stack_factor
        self.text_width = config.text_config.get_text_config().hidden_size

    def stack(self, chunks: Sequence[torch.Tensor]) -> torch.Tensor:
        """(frames, width) per chunk -> (tokens of all chunks, width * stack_factor)."""
        padded = [F.pad(frames, (0, 0, 0, -len(frames) % self.stack_factor)) for frames in chunks]
        return torch.cat(padded).view(-1, self.stacked_width)


class UltravoxProjector(Projector):
    def __init__(self, config: UltravoxConfig) -> None:
        super().__init__(config)
        middle_width = config.hidden_size // 2
        self.ln_pre = RMSNorm(self.stacked_width, config.norm_init)
        self.linear_1 = nn.Linear(self.stacked_width, config.hidden_size, bias=False)
        self.ln_mid = RMSNorm(middle_width, config.norm_init) if config.projector_ln_mid else nn.Identity()
        self.linear_2 = nn.Linear(middle_width, self.text_width, bias=False)
        self.ln_post = nn.Identity() if config.projector_ln_mid else RMSNorm(self.text_width, config.norm_init)

    def forward(self, stacked: torch.Tensor, counts: Sequence[int] = ()) -> torch.Tensor:
        value, gate = self.linear_1(self.ln_pre(stacked)).chunk(2, dim=-1)
        return self.ln_post(self.linear_2(self.ln_mid(value * F.silu(gate))))


class TransformerProjector(Projector):
    """Layers of the encoder's shape, in which a token attends to those of its own chunk."""

    def __init__(self, config: UltravoxConfig) -> None:
        super().__init__(config)
        shape, width = copy.deepcopy(config.audio_config), config.audio_config.hidden_size
        shape.dropout = shape.attention_dropout = shape.activation_dropout = 0.0
        shape._attn_implementation = "sdpa"
        self.ln_pre = RMSNorm(self.stacked_width, config.norm_init)
        self.linear_in = nn.Linear(self.stacked_width, width)
        self.embed_positions = nn.Embedding(shape.max_source_positions, width)
        self.layers = nn.ModuleList(WhisperEncoderLayer(shape) for _ in range(config.num_projector_layers))
        self.ln_post = RMSNorm(width, config.norm_init)
        self.linear_out = nn.Linear(width, self.text_width)

    def forward(self, stacked: torch.Tensor, counts: Sequence[int]) -> torch.Tensor:
        counts = list(counts) or [1]  # a rank with no audio still needs every weight in its graph
        tokens = self.linear_in(self.ln_pre(stacked[: sum(counts)]))
        hidden = pad_sequence(list(tokens.split(counts)), batch_first=True)
        hidden = hidden + self.embed_positions.weight[: max(counts)].to(hidden.dtype)
        real = torch.arange(max(counts)) < torch.tensor(counts)[:, None]
        places, mask = (one.to(hidden.device) for one in (real.flatten().nonzero()[:, 0], real[:, None, None]))
        for layer in self.layers:
            hidden = layer(hidden, mask)
        return self.linear_out(self.ln_post(hidden.flatten(0, 1)[places]))


def empty_stock_model(config: UltravoxConfig) -> Any:
    """The audio LLM's own class, with no weights."""
    with torch.device("meta"):
        return config.encoder.stock_class()(copy.deepcopy(config.whole_config)).eval()


class StockProjector(Projector):
    """An audio LLM's own. Its weights must be loaded."""

    def __init__(self, config: UltravoxConfig) -> None:
        super().__init__(config)
        self.stock = getattr(empty_stock_model(config).model, config.encoder.projector_name)
        self.stock.to_empty(device=torch.empty(0).device)
        self.input_width = config.encoder.width if config.encoder.projector_stacks else self.stacked_width

    def forward(self, stacked: torch.Tensor, counts: Sequence[int] = ()) -> torch.Tensor:
        return self.stock(stacked.view(1, -1, self.input_width))[0, : len(stacked)]


def projector_of(config: UltravoxConfig) -> Projector:
    if config.audio_llm:
        return StockProjector(config)
    return TransformerProjector(config) if config.num_projector_layers else UltravoxProjector(config)
