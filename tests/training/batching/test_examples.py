import numpy as np
import pytest
import torch

from tests import runs
from ultravox.data.tokenization import AUDIO_ID
from ultravox.engine.forward.packing import shared_prefixes
from ultravox.model.input_errors import InputError
from ultravox.runtime.ranks import Ranks
from ultravox.training.setup.preparation import prepare


def test_a_share_of_rows_reads_the_transcript_and_still_shares_the_prompt(rows, tmp_path):
    settings = runs.settings(runs.flags(tmp_path, rows, **runs.LORA, text_only_share=0.3, batch_size=20))
    prepared = prepare(settings, Ranks(torch.device("cpu")))
    passes = [[(row, prepared.maker.example(row)) for row in prepared.mix.rows(step)] for step in range(10)]
    read = [{row.record.line for row, example in one if not example.chunks} for one in passes]
    assert 40 <= sum(map(len, read)) <= 80 and read[0] != read[1]
    for row, example in passes[0]:
        assert (AUDIO_ID in example.student.ids) == bool(example.chunks)
        if not example.chunks:
            assert np.array_equal(example.student.ids, prepared.maker.text_of(row)[1].with_transcripts().ids)
    (prefix,) = set(shared_prefixes([example.student.inputs for _, example in passes[0]]))
    assert len(prefix) > 5


def test_text_only_rows_need_an_llm_that_trains(rows, tmp_path):
    with pytest.raises(InputError, match="which is frozen"):
        runs.train(tmp_path, rows, text_only_share=0.3)
