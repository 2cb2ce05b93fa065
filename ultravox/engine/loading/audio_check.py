"""Checks at start-up that an audio LLM hears a clip, and answers it, as its stock class does.

The stock forward runs on our own modules, so no weight is loaded twice.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ultravox.engine.forward.audio_packing import AudioChunk
from ultravox.engine.forward.runner import ModelRunner
from ultravox.engine.loading.self_check import ROUNDING_MARGIN, TOLERANCE, worst_of_ranks
from ultravox.engine.loading.sharding import release_gathered
from ultravox.model.audio.waveforms import SAMPLE_RATE
from ultravox.model.chat.chat_text import AUDIO_ID
from ultravox.model.input_errors import InputError, first_line
from ultravox.model.network.projector import empty_stock_model

# The checked clip comes second, so that a leak from its longer neighbour would show.
_SECONDS = (1.3, 0.87)
_TEXT_TOKENS = 3


@contextlib.contextmanager
def _stock_model(runner: ModelRunner) -> Iterator[Any]:
    model, family = runner.model, runner.packer.encoder
    stock, llm, tower = empty_stock_model(model.config), model.language_model, model.audio_tower
    stock.lm_head, stock.model.language_model = llm.get_output_embeddings(), llm.base_model
    stock.config.text_config = stock.model.config.text_config = llm.config
    setattr(stock.model, str(family.prefix), tower)
    setattr(stock.model, model.config.encoder.projector_name, model.multi_modal_projector.stock)
    attention = tower.config._attn_implementation
    with runner.stock_attention(llm), model.precision_for(model), contextlib.ExitStack() as stack:
        if runner.packer.packs:
            tower.set_attn_implementation("sdpa")
            stack.callback(tower.set_attn_implementation, attention)
        yield stock


def _clip(seconds: float) -> np.ndarray:
    time = np.arange(round(seconds * SAMPLE_RATE)) / SAMPLE_RATE
    noise = np.random.default_rng(0).normal(0, 0.02, len(time))
    return (0.3 * np.sin(2 * np.pi * (200 + 900 * time) * time) + noise).astype(np.float32)


def _gap(ours: torch.Tensor, own: torch.Tensor) -> float:
    """The worst token's, as a share of its spread."""
    return ((ours.float() - own.float()).std(-1) / own.float().std(-1).clamp(min=1e-6)).max().item()


def _gaps(runner: ModelRunner, extractor: Any, nudge: float) -> tuple[float, float]:
    """In the LLM's inputs, and in its logits. With a `nudge`, between the stock forward's own on two near inputs."""
    model, packer, clips = runner.model, runner.packer, list(map(_clip, _SECONDS))
    chunks = [[AudioChunk(one) for one in packer.encoder.features(extractor, clip)] for clip in clips]
    audio = packer.lay_out([chunk for clip in chunks for chunk in clip])
    vectors = runner.hear(runner.stacked_frames(audio), audio)[-sum(map(packer.tokens_in, chunks[-1])) :]
    vocabulary = model.config.vocab_size or 1
    text = np.random.default_rng(0).integers(vocabulary // 8, vocabulary // 4, _TEXT_TOKENS)
    ids = torch.tensor([[*text, *[AUDIO_ID] * len(vectors), *text]], device=model.device)
    inputs = {
        name: one.to(model.device) for name, one in model.config.encoder.stock_inputs(extractor, clips[-1]).items()
    }
    inputs["input_ids"] = ids.masked_fill(ids == AUDIO_ID, model.config.whole_config.audio_token_id)
    features, read = inputs.pop("input_features").to(model.dtype), []

    def keep_input(_llm: Any, _args: Any, kwargs: dict[str, Any]) -> None:
        read.append(kwargs["inputs_embeds"][0])

    with (
        _stock_model(runner) as stock,
        stock.model.language_model.register_forward_pre_hook(keep_input, with_kwargs=True),
    ):
        logits = stock(**inputs, input_features=features, use_cache=False).logits[0]
        if nudge:
            signs = torch.from_numpy(np.random.default_rng(0).choice([-1.0, 1.0], features.shape)).to(features)
            moved = stock(**inputs, input_features=features * (1 + nudge * signs), use_cache=False).logits[0]
            return _gap(read[1], read[0]), _gap(moved, logits)
    # The LLM reads the stock vectors, so that the encoder's rounding is not counted twice.
    with runner.stock_attention(model.language_model):
        embeddings = model.embed_heard(ids, read[0][ids[0] == AUDIO_ID])
        ours = runner.run_plain(model.language_model, embeddings)[0]
    return _gap(model.embed_heard(ids, vectors)[0, :, : read[0].shape[1]], read[0]), _gap(ours, logits)


def _fault(runner: ModelRunner, extractor: Any) -> str | None:
    dtype, device = runner.model.dtype, runner.model.device
    try:
        gaps = [worst_of_ranks(gap, device) for gap in _gaps(runner, extractor, 0)]
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a release that we do not know may fail in any way
        return f"fails ({type(error).__name__}: {first_line(error)})"
    if max(gaps) <= TOLERANCE[dtype]:
        return None
    rounding = [worst_of_ranks(gap, device) for gap in _gaps(runner, extractor, torch.finfo(dtype).eps)]
    for part, gap, moved in zip(("audio tokens", "logits"), gaps, rounding, strict=True):
        if not gap <= max(TOLERANCE[dtype], ROUNDING_MARGIN * moved) < np.inf:
            return f"gives {part} that differ from the stock forward's by {gap:.1%} of their spread"
    return None


@torch.no_grad()
def check_audio_path(runner: ModelRunner) -> None:
    """Every rank must call this."""
    config = runner.model.config
    if not config.audio_llm:
        return
    fault = runner.gathered(lambda: _fault(runner, config.encoder.extractor()))
    release_gathered(runner)
    if fault:
        raise InputError(
            f"Self-check: given a clip, this {config.audio_llm} model {fault}. Every result would be wrong, so this "
            "stops here. It differs from the releases of its family that ultravox knows."
        )
