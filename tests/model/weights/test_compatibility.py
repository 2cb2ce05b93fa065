import json

import pytest
import torch

from tests.runs import weights
from ultravox import UltravoxModel, UltravoxProcessor


@pytest.mark.parametrize("name", ["v0_5-trained", "v0_4-lora"])
def test_a_published_checkpoint_gives_its_expected_outputs(name, shared, tmp_path):
    folder = shared / "compat" / name
    model, processor = (
        UltravoxModel.from_pretrained(folder, dtype=torch.float32),
        UltravoxProcessor.from_pretrained(folder),
    )
    for case in json.loads((folder / "expected.json").read_text()):
        inputs = processor(text=case["text"], audios=[shared / "compat/clips" / clip for clip in case["audios"]])
        assert inputs["input_ids"].shape[1] == case["input_length"]
        with torch.no_grad():
            logits = model(**inputs).logits[0, -1]
        assert logits[case["top_ids"]].tolist() == pytest.approx(case["top_logits"], abs=0.01)
        ids = model.generate(**inputs, max_new_tokens=16)[0].tolist()
        assert ids == inputs["input_ids"][0].tolist() + case["greedy_ids"]

    model.save_pretrained(tmp_path)
    assert weights(tmp_path).keys() == weights(folder).keys()
