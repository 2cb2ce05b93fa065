"""Gives an LLM embeddings in place of token ids.

Gemma 3n and Gemma 4 look each token up in a second table, which feeds every layer. Those vectors are kept behind the
token's embedding, in one tensor, so that code which cuts or joins tokens need not know of them.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn


def _per_layer_table(llm: Any) -> nn.Module | None:
    return getattr(llm.base_model, "embed_tokens_per_layer", None)


def with_per_layer_embeddings(llm: Any, embeddings: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """`ids` is 0 wherever audio stands, as it is for these LLMs' own audio and images."""
    if _per_layer_table(llm) is None:
        return embeddings
    return torch.cat([embeddings, llm.base_model.get_per_layer_inputs(ids).flatten(-2).to(embeddings)], -1)


def embedding_arguments(llm: Any, embeddings: torch.Tensor) -> dict[str, torch.Tensor]:
    """What the forward of the LLM, or of its decoder, takes in place of `input_ids`."""
    if _per_layer_table(llm) is None:
        return {"inputs_embeds": embeddings}
    width, layers = llm.config.hidden_size, llm.config.num_hidden_layers
    return {
        "inputs_embeds": embeddings[..., :width],
        "per_layer_inputs": embeddings[..., width:].unflatten(-1, (layers, -1)),
    }


@contextlib.contextmanager
def _first_lookup_replaced(table: nn.Module, vectors: torch.Tensor) -> Iterator[None]:
    pending = [vectors]

    def hide(_table: Any, args: Any) -> Any:
        return torch.zeros_like(args[0]) if pending else None  # a placeholder's id may lie past the table

    def swap(_table: Any, _args: Any, looked_up: torch.Tensor) -> Any:
        if not pending:
            return None
        unread = pending.pop()[:, -looked_up.shape[1] :].to(looked_up.device)
        return unread.repeat_interleave(len(looked_up) // len(unread), 0)

    with table.register_forward_pre_hook(hide), table.register_forward_hook(swap):
        yield


@contextlib.contextmanager
def prompt_swapped_in(llm: Any, embeddings: torch.Tensor) -> Iterator[None]:
    """For an LLM that generates only from ids: its first pass reads `embeddings`, whatever the ids are."""
    parts = embedding_arguments(llm, embeddings).values()
    tables: list[Any] = [llm.get_input_embeddings(), _per_layer_table(llm)]
    with contextlib.ExitStack() as stack:
        for table, part in zip(tables, parts, strict=False):
            stack.enter_context(_first_lookup_replaced(table, part.flatten(2)))
        yield
