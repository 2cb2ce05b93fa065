"""Finishes the batches whose hints the cache lacks. Whisper runs here, on the device, as the workers have no model."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ultravox.data.mix import Mix
from ultravox.engine.forward.audio_packing import AudioChunk
from ultravox.engine.forward.listening import EncoderInput, encode, transcribe
from ultravox.engine.forward.runner import ModelRunner
from ultravox.engine.loading.sharding import release_gathered
from ultravox.runtime.phases import phase
from ultravox.training.batching.batches import RankBatch
from ultravox.training.batching.examples import Drafts, ExampleMaker, ReadClip
from ultravox.training.batching.loader import Loader


def _with_hints(root: ModelRunner, clips: list[ReadClip]) -> list[ReadClip]:
    inputs = EncoderInput.of(root.packer, [clip.chunks for clip in clips])
    if root.encoder_trains:
        return [replace(clip, hint=hint) for clip, hint in zip(clips, transcribe(root, inputs), strict=True)]
    # The step takes these frames too, so the encoder runs once.
    encoded: list[Any] = root.gathered(lambda: encode(root, inputs))
    release_gathered(root)
    return [  # on the host, where the cached frames that they are laid out with are
        ReadClip([AudioChunk(frames=chunk.frames.cpu()) for chunk in chunks], hint, clip.seconds)
        for clip, (chunks, hint) in zip(clips, encoded, strict=True)
    ]


def _finished(batch: RankBatch | Drafts, maker: ExampleMaker, root: ModelRunner, loader: Loader) -> RankBatch:
    waiting = batch.unhinted if isinstance(batch, Drafts) else []
    in_lockstep = root.is_sharded and maker.processor.config.hint_config
    with phase("encoder"):
        is_needed = any(loader.ranks.gather(bool(waiting))) if in_lockstep else waiting
        hinted = _with_hints(root, waiting) if is_needed else []
    return maker.finished(batch.with_hinted(hinted)) if isinstance(batch, Drafts) else batch


@contextlib.contextmanager
def open_batches(
    loader: Loader, maker: ExampleMaker, root: ModelRunner, mix: Mix, steps: range
) -> Iterator[Iterator[RankBatch]]:
    with loader.open(maker.batch, mix, steps) as batches:
        yield (_finished(batch, maker, root, loader) for batch in batches)
