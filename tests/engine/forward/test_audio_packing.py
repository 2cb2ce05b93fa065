import dataclasses

import numpy as np
import pytest
import torch

from tests import tiny_models
from tests.recordings import noise
from ultravox import UltravoxConfig, UltravoxProcessor
from ultravox.engine.forward.audio_packing import AudioPacker
from ultravox.engine.forward.packed_encoder import log_mels
from ultravox.engine.kernels.fixed_shapes import fixed_size


@pytest.mark.parametrize("padded", [False, True])
def test_log_mels_made_on_the_device_are_the_feature_extractors(padded):
    ids = {"text_model_id": tiny_models.llm(), "audio_model_id": tiny_models.encoder()}
    processor = UltravoxProcessor.from_config(UltravoxConfig(**ids, pad_audio_to_30s=padded))
    on_host = AudioPacker(processor.config.encoder, 8, packs=True)
    # A faint clip beside a loud one, and a long one whose second chunk is faint.
    fading = np.concatenate([noise(480_000), noise(700) * 1e-6])
    clips = [noise(1), noise(799) * 1e-5, fading, noise(800), np.zeros(4000, np.float32), noise(16_001)]
    wanted, made = (
        packer.for_encoder([chunk for clip in clips for chunk in packer.chunks(processor, clip)])
        for packer in (on_host, dataclasses.replace(on_host, leaves_mels=True))
    )
    torch.testing.assert_close(log_mels(made.samples, made.clips, 80), wanted.mels, rtol=0, atol=1e-4)
    assert made.frame_columns.equal(wanted.frame_columns)


@pytest.mark.parametrize("typical", [500, 2000, 10_000])
def test_passes_fall_into_a_few_sizes_with_under_a_twentieth_of_padding(typical):
    lengths = np.random.default_rng(0).normal(typical, typical / 12, 1000).astype(int).tolist()
    sizes = list(map(fixed_size, lengths))
    assert all(size >= length for size, length in zip(sizes, lengths, strict=True))
    assert len(set(sizes)) <= 16 and sum(sizes) < 1.05 * sum(lengths)
