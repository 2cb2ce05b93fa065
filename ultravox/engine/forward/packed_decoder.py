"""Drives an LLM's stock layers over a packed sequence."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ultravox.engine.forward.attention import PACKED_ATTENTION
from ultravox.engine.forward.llm_families import head_width


@torch.compiler.disable
def _give_own_attention(place: int, _layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """Outside the layer's graph, which would otherwise be compiled for each layer's number."""
    return (args, kwargs | {"packed": kwargs["packed"][place]}) if "packed" in kwargs else None


class PackedDecoder:
    """Nothing attends to the last layer's output, so its MLP runs only on the tokens whose states are wanted."""

    def __init__(self, decoder: Any) -> None:
        self.decoder, self.config = decoder, decoder.config
        # Gemma 4's layers differ in their heads.
        self.layer_configs = list(self.config.per_layer_config)
        self.key_shapes = [(layer.num_key_value_heads, head_width(layer)) for layer in self.layer_configs]
        # Of the stock kinds, only the eager one applies a soft cap.
        capped = getattr(self.config, "attn_logit_softcapping", None)
        self._stock_attention = "eager" if capped else self.config._attn_implementation
        decoder.set_attn_implementation(PACKED_ATTENTION)
        self._hooks = [
            layer.register_forward_pre_hook(functools.partial(_give_own_attention, place), with_kwargs=True)
            for place, layer in enumerate(decoder.layers)
        ]
        *self.whole_layers, last = decoder.layers
        self._hooks += [last.mlp.register_forward_pre_hook(self._narrow), last.mlp.register_forward_hook(self._widen)]
        # Kept until the next call, as a checkpointed layer runs again in the backward pass.
        self._wanted: torch.Tensor | None = None
        self._tokens = 0

    @contextlib.contextmanager
    def stock_attention(self) -> Iterator[None]:
        """Inside this, the LLM's own forward works."""
        self._wanted = None
        self.decoder.set_attn_implementation(self._stock_attention)
        try:
            yield
        finally:
            self.decoder.set_attn_implementation(PACKED_ATTENTION)

    def remove(self) -> None:
        """Gives the LLM its own forward back for good."""
        self.decoder.set_attn_implementation(self._stock_attention)
        for hook in self._hooks:
            hook.remove()

    def _narrow(self, _mlp: nn.Module, args: Any) -> Any:
        return None if self._wanted is None else args[0].index_select(1, self._wanted)

    def _widen(self, _mlp: nn.Module, _args: Any, narrow: torch.Tensor) -> Any:
        if self._wanted is None:
            return None
        return narrow.new_zeros(1, self._tokens, narrow.shape[2]).index_copy(1, self._wanted, narrow)

    def __call__(
        self,
        inputs: dict[str, torch.Tensor],
        positions: torch.Tensor,
        attentions: list[Any],
        wanted: torch.Tensor | None,
    ) -> torch.Tensor:
        """The final hidden states of one sequence, (tokens, width). If any are `wanted`, only those hold."""
        self._wanted, self._tokens = wanted, positions.shape[1]
        outputs = self.decoder(**inputs, position_ids=positions, packed=attentions, use_cache=False)
        return outputs.last_hidden_state[0]
