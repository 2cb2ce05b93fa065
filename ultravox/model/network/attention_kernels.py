"""Keeps attention off cuDNN, which an H100 prefers, and which plans anew for each shape: in generation, each token."""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """The commands turn it off for good. A pipeline runs in its caller's process, and so puts it back."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)
