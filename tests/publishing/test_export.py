import shutil

import pytest
import torch

from tests import runs, tiny_models
from tests.model.test_saving import logits
from ultravox import export
from ultravox.model.input_errors import InputError


def test_an_export_is_merged_whole_and_free_of_local_paths(rows, tmp_path):
    llm = tiny_models.save_llm(tmp_path / "llm", "qwen2")
    run = runs.train(tmp_path / "run", rows, text_model=llm, save_steps=4, **runs.LORA)
    wanted, words = logits(run), ["--model", str(run / "checkpoint-4"), "--output_dir", str(tmp_path / "out")]
    export.main(words)
    shutil.rmtree(llm)
    torch.testing.assert_close(logits(tmp_path / "out"), wanted, atol=1e-4, rtol=0)
    assert not any("lora" in name or "base_layer" in name for name in runs.weights(tmp_path / "out"))
    assert not any(str(tmp_path.parent).encode() in file.read_bytes() for file in (tmp_path / "out").iterdir())
    with pytest.raises(InputError, match="never overwritten"):
        export.main(words)


def test_an_adapter_on_tied_embeddings_is_not_merged_into_both(rows, tmp_path):
    run = runs.train(tmp_path / "run", rows, text_model_lora_config={"r": 2, "target_modules": ["lm_head"]})
    with pytest.raises(InputError, match="tied"):
        export.main(["--model", str(run), "--output_dir", str(tmp_path / "out")])
