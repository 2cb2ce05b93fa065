"""Lets a compiled layer call an attention that is plain Python, so that one graph serves passes of any make-up."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

_LIBRARY = torch.library.Library("ultravox", "FRAGMENT")
_LIBRARY.define(
    "opaque_attention(Tensor holder, Tensor query, Tensor key, Tensor value, float scale, float? cap) -> Tensor"
)


def _attend(holder: Any, *given: Any) -> torch.Tensor:
    return holder.attend(*given).contiguous()


_LIBRARY.impl("opaque_attention", _attend, "CompositeExplicitAutograd")
torch.library.register_fake("ultravox::opaque_attention", lambda _, query, *__: query.new_empty(query.shape))


@dataclass(frozen=True)
class OpaqueAttention:
    """An operator takes only tensors, so an empty one carries the function."""

    holder: torch.Tensor

    @classmethod
    def of(cls, attend: Callable[..., torch.Tensor]) -> "OpaqueAttention":
        holder: Any = torch.empty(0)
        holder.attend = attend
        return cls(holder)

    def attend(self, *given: Any) -> torch.Tensor:
        return (torch.ops.ultravox.opaque_attention if torch.compiler.is_compiling() else _attend)(self.holder, *given)
