"""Drives an LLM's stock layers over a packed sequence."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ultravox.engine.forward.attention import PACKED_ATTENTION
from ultravox.engine.forward.llm_families import head_width
from ultravox.engine.kernels.compiling import compile_layer


@dataclass(frozen=True)
class PackedPass:
    """One sequence, with what each layer attends by. If any tokens are `wanted`, only their final states hold."""

    inputs: dict[str, torch.Tensor]
    positions: torch.Tensor
    attentions: list[Any]
    wanted: torch.Tensor | None


class _StandIn(nn.Module):
    def __init__(self, work: Callable[..., Any]) -> None:
        super().__init__()
        self.work = work

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.work(*args, **kwargs)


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
            layer.register_forward_pre_hook(functools.partial(self._before_layer, place), with_kwargs=True)
            for place, layer in enumerate(decoder.layers)
        ]
        last = decoder.layers[-1]
        self._hooks += [last.mlp.register_forward_pre_hook(self._narrow), last.mlp.register_forward_hook(self._widen)]
        # Kept until the next call, as a checkpointed layer runs again in the backward pass.
        self._wanted: torch.Tensor | None = None
        self._tokens = 0
        self._compiled: dict[int, Callable[..., Any]] = {}
        self._accompany: Callable[[int, nn.Module], None] | None = None

    def compile_layers(self, joined: bool) -> None:
        """All but the last, which has other shapes."""
        self._compiled = {place: compile_layer(layer, joined) for place, layer in enumerate(self.decoder.layers[:-1])}

    @torch.compiler.disable  # or the layer's graph would be compiled for each layer's number
    def _before_layer(self, place: int, layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        """FSDP has gathered the layer by now."""
        if self._accompany:
            self._accompany(place, layer)
        return (args, kwargs | {"packed": kwargs["packed"][place]}) if "packed" in kwargs else None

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

    def _narrow_for(self, one: PackedPass) -> None:
        self._wanted, self._tokens = one.wanted, one.positions.shape[1]

    def _run(self, one: PackedPass) -> torch.Tensor:
        outputs = self.decoder(**one.inputs, position_ids=one.positions, packed=one.attentions, use_cache=False)
        return outputs.last_hidden_state[0]

    def __call__(self, one: PackedPass) -> torch.Tensor:
        """The final hidden states, (tokens, width)."""
        self._narrow_for(one)
        return self._run(one)

    def _around_layers(self, one: PackedPass, work: Callable[..., Any]) -> torch.Tensor:
        """What the stock decoder does before and after its layers, with `work` in the place of each."""
        layers = self.decoder.layers
        self.decoder.layers = nn.ModuleList([_StandIn(work)] * len(layers))
        try:
            return self._run(one)
        finally:
            self.decoder.layers = layers

    def together(
        self, one: PackedPass, other: PackedPass, as_other: Callable[[], contextlib.AbstractContextManager[Any]]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Both passes' states. Each layer reads `other`, inside `as_other`, and then `one`, so it is gathered once."""
        calls: list[tuple[Any, dict[str, Any]]] = []
        hidden: Any = None

        def note_call(given: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
            nonlocal hidden
            calls.append((args, kwargs | {"packed": other.attentions[len(calls)]}))
            return (hidden := given)

        def accompany(place: int, layer: nn.Module) -> None:
            nonlocal hidden
            self._narrow_for(other)
            with as_other():
                hidden = self._compiled.get(place, layer.forward)(hidden, *calls[place][0], **calls[place][1])
            self._narrow_for(one)

        with as_other():
            self._around_layers(other, note_call)
        self._accompany = accompany
        try:
            states = self._run(one)
        finally:
            self._accompany = None
        with as_other():
            return states, self._around_layers(other, lambda *_, **__: hidden)
