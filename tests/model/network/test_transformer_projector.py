import pytest
import torch
import torch.nn.functional as F

from tests import runs
from tests.recordings import noise
from ultravox import UltravoxModel, UltravoxProcessor


@pytest.fixture(scope="module")
def folder(rows, tmp_path_factory):
    keys = {"num_projector_layers": 2, "stack_factor": 2, "alignment_config": {"steps": 2, "batch_size": 4}}
    return runs.train(tmp_path_factory.mktemp("transformer"), rows, max_steps=2, **keys)


def test_its_tensors_have_the_published_names(folder):
    names = {name.removeprefix("multi_modal_projector.") for name in runs.weights(folder)}
    outer = {"ln_pre.weight", "embed_positions.weight", "ln_post.weight"}
    outer |= {f"linear_{side}.{part}" for side in ("in", "out") for part in ("weight", "bias")}
    encoder = UltravoxModel.from_pretrained(folder).audio_tower
    assert names == outer | {f"layers.{name}" for name in encoder.layers.state_dict()}


@torch.no_grad()
def test_each_chunk_of_a_batch_gets_the_published_arithmetic_alone(folder):
    model, processor = UltravoxModel.from_pretrained(folder), UltravoxProcessor.from_pretrained(folder)
    chunks, own = [processor.features(noise(size, size))[0] for size in (1500, 9000)], model.multi_modal_projector
    for chunk, heard in zip(chunks, model.project(model.encode(chunks)), strict=True):
        (frames,) = model.config.encoder.encode(model.audio_tower, [chunk], None)
        stacked = F.pad(frames, (0, 0, 0, len(frames) % 2)).view(-1, 32)
        hidden = own.linear_in(F.rms_norm(stacked, [32], own.ln_pre.weight, 1e-6))
        hidden = (hidden + own.embed_positions.weight[: len(hidden)])[None]
        for layer in own.layers:
            hidden = layer(hidden, None)
        torch.testing.assert_close(heard, own.linear_out(F.rms_norm(hidden[0], [16], own.ln_post.weight, 1e-6)))
