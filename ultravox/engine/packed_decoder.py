"""Drives an LLM's stock layers over a packed sequence."""

import functools
from typing import Any

import torch
from torch import nn

from ultravox.engine.attention import PACKED_ATTENTION


@torch.compiler.disable
def _give_own_attention(place: int, _layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """Outside the layer's graph, which would otherwise be compiled for each layer's number."""
    return args, kwargs | {"packed": kwargs["packed"][place]}


class PackedDecoder:
    """Nothing attends to the last layer's output, so its MLP runs only on the tokens whose states are wanted."""

    def __init__(self, decoder: Any) -> None:
        self.decoder, self.config = decoder, decoder.config
        decoder.set_attn_implementation(PACKED_ATTENTION)
        for place, layer in enumerate(decoder.layers):
            layer.register_forward_pre_hook(functools.partial(_give_own_attention, place), with_kwargs=True)
        *self.whole_layers, last = decoder.layers
        last.mlp.register_forward_pre_hook(self._narrow)
        last.mlp.register_forward_hook(self._widen)
        # Kept until the next call, as a checkpointed layer runs again in the backward pass.
        self._wanted: torch.Tensor | None = None
        self._tokens = 0

    def _narrow(self, _mlp: nn.Module, args: Any) -> Any:
        return None if self._wanted is None else args[0].index_select(1, self._wanted)

    def _widen(self, _mlp: nn.Module, _args: Any, narrow: torch.Tensor) -> Any:
        if self._wanted is None:
            return None
        return narrow.new_zeros(1, self._tokens, narrow.shape[2]).index_copy(1, self._wanted, narrow)

    def __call__(
        self, embeddings: torch.Tensor, positions: torch.Tensor, attentions: list[Any], wanted: torch.Tensor | None
    ) -> torch.Tensor:
        """(1, tokens, width) -> the final hidden states, (tokens, width). If any are `wanted`, only those hold."""
        self._wanted, self._tokens = wanted, embeddings.shape[1]
        outputs = self.decoder(inputs_embeds=embeddings, position_ids=positions, packed=attentions, use_cache=False)
        return outputs.last_hidden_state[0]
