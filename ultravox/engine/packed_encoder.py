"""Runs Whisper's encoder over chunks laid end to end, so that no work goes to padding."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from ultravox.engine.attention import ChunkLayout
from ultravox.engine.cpu_shapes import in_few_shapes

# Convolution libraries plan, and keep, a kernel for each new length.
_LENGTH_STEP = 1024


def encode_packed_whisper(
    encoder: Any, chunks: list[torch.Tensor], latency_block_size: int | None
) -> list[torch.Tensor]:
    """(mel bins, time) per chunk -> (frames, width) per chunk."""
    lengths = np.array([chunk.shape[1] for chunk in chunks])
    counts, device = (lengths + 1) // 2, chunks[0].device
    # A gap after each chunk stands in for the convolutions' zero padding, and starts the next on an even column.
    slots = 2 * counts + 2
    starts = np.cumsum(slots) - slots
    slots[-1] += -slots.sum() % _LENGTH_STEP
    mels = torch.cat([F.pad(chunk, (0, gap)) for chunk, gap in zip(chunks, (slots - lengths).tolist(), strict=True)], 1)
    real = np.concatenate([np.arange(slot) < length for slot, length in zip(slots, lengths, strict=True)])
    positions = np.concatenate([np.arange(count) for count in counts])
    real_columns, frame_columns, frame_positions = (
        torch.from_numpy(array).to(device, non_blocking=True)
        for array in (real, positions + np.repeat(starts // 2, counts), positions)
    )
    hidden = F.gelu(encoder.conv1(mels[None])) * real_columns
    hidden = F.gelu(encoder.conv2(hidden))[0].T[frame_columns]
    hidden = in_few_shapes(hidden + encoder.embed_positions(frame_positions).to(hidden.dtype))[None]
    filler = hidden.shape[1] - len(positions)
    layout = ChunkLayout([*counts.tolist(), *[filler] * bool(filler)], latency_block_size, device)
    for layer in encoder.layers:
        hidden = layer(hidden, None, packed_layout=layout)
    return list(encoder.layer_norm(hidden)[0].split(layout.lengths))[: len(chunks)]
