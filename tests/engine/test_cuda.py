"""What only a GPU runs: the variable-length kernel, compiled layers, and running out of device memory."""

import pytest
import torch

from tests import runs, tiny_models
from tests.evaluation.test_evaluate import predicted
from tests.publishing.test_export import exported
from tests.recordings import read_rows
from tests.training.objectives.test_exactness import SGD, assert_matches_reference, case_options
from ultravox import infer
from ultravox.engine.attention import CausalLayout, ChunkLayout
from ultravox.engine.packing import Segment
from ultravox.model.input_errors import InputError

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
SEGMENTS = [Segment(0, 41), Segment(41, 150, 0, 41), Segment(191, 1, 0, 41), Segment(192, 70), Segment(262, 38, 0, 41)]


@pytest.mark.parametrize("kind", ["causal", "window", "chunks"])
def test_the_variable_length_kernel_matches_fp32_attention(kind):
    device, results = torch.device("cuda"), []
    module = type("Layer", (), {"layer_idx": 0})
    torch.manual_seed(0)
    inputs = [
        torch.randn(300, heads, 64, device=device).half() for heads in (4, *[4 if kind == "chunks" else 2] * 2, 4)
    ]
    for dtype in (torch.float16, torch.float32):
        layout = CausalLayout(SEGMENTS, [7 if kind == "window" else None], device)
        layout = ChunkLayout([segment.length for segment in SEGMENTS], None, device) if kind == "chunks" else layout
        *tensors, upstream = (tensor.to(dtype).detach().requires_grad_() for tensor in inputs)
        output = layout.attend(module, *tensors, 0.125, None)
        assert ("Flash" in output.grad_fn.name()) == (dtype == torch.float16)
        results.append([tensor.float() for tensor in (output, *torch.autograd.grad(output, tensors, upstream))])
    torch.testing.assert_close(*results, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gemma2", "mixtral", "gpt_neox"])
def test_fp32_matches_the_reference(family, varied_rows, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    options = case_options(tmp_path, family, "kl", "lora", "cache") | {"device": "cuda"}
    assert_matches_reference(runs.train(tmp_path / "run", varied_rows, **SGD, **options), varied_rows, options)


@pytest.mark.parametrize(
    "options", [{"data_type": "bfloat16"}, {"data_type": "float16"}, {"torch_compile": True}], ids=str
)
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_16_bit_and_compiled_runs_follow_fp32_on_cpu(family, options, varied_rows, tmp_path):
    shared = runs.LORA | runs.KL | {"text_model": tiny_models.llm(family), "val_sets": varied_rows, "lr": 1e-3}
    exact = runs.train(tmp_path / "cpu", varied_rows, **shared)
    fast = runs.train(tmp_path / "cuda", varied_rows, **shared, **options, device="cuda", num_workers=2, save_steps=2)
    tolerance = 1e-3 if "torch_compile" in options else 0.05
    for key in ("loss", "grad_norm", "val_loss"):
        assert runs.figures(fast, key) == pytest.approx(runs.figures(exact, key), rel=tolerance)


def test_running_out_of_memory_gives_advice(rows, tmp_path):
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.002)
    try:
        with pytest.raises(InputError, match="Out of memory on cuda"):
            runs.train(tmp_path, rows, device="cuda", projector_hidden_size=1 << 18)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


FEATURES = {
    "nf4": {"quantization_config": {"mode": "nf4"}},
    "qat": {"quantization_config": {"mode": "qat"}},
    "warm_start": {"alignment_config": {"steps": 4, "weight": 0.3}, "stack_factor": 2, "frame_dropout": 0.1},
}


@pytest.mark.parametrize("data_type", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", FEATURES)
def test_quantized_and_warm_started_runs_follow_the_cpu(name, data_type, varied_rows, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    shared = runs.LORA | runs.KL | FEATURES[name] | {"text_model": tiny_models.llm("qwen2"), "lr": 1e-3}
    exact = runs.train(tmp_path / "cpu", varied_rows, **shared)
    fast = runs.train(tmp_path / "cuda", varied_rows, **shared, data_type=data_type, device="cuda")
    for key in ("loss", "alignment_loss", "ctc_loss"):
        assert runs.figures(fast, key) == pytest.approx(
            runs.figures(exact, key), rel=0.01 if "32" in data_type else 0.1
        )


@pytest.mark.parametrize("data_type", ["float32", "bfloat16"])
def test_a_packed_model_is_scored_and_answers_on_the_gpu(data_type, overfitted, tmp_path, capsys):
    folder, manifest = overfitted
    packed, flags = exported(tmp_path / "int8", folder, quantize="int8"), ["--device", "cuda", "--data_type", data_type]
    assert all(row["prediction"] == row["reference"] for row in predicted(packed, manifest, tmp_path, *flags))
    infer.main(["--model", str(packed), "--audio", manifest.replace("rows.jsonl", "3.wav"), *flags])
    assert capsys.readouterr().out == read_rows(manifest)[3]["text"] + "\n"
