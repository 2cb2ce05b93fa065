import types

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ultravox.data.tokenization import AUDIO_ID, TokenSequence
from ultravox.engine.forward.attention import Reach, attention_for
from ultravox.engine.forward.audio_packing import AudioPacker
from ultravox.engine.forward.packing import pack, shared_prefixes
from ultravox.training.batching.batches import Collator, Example

CONFIG = types.SimpleNamespace(num_attention_heads=1, head_dim=8)
PACKER = AudioPacker(CONFIG, stack_factor=8)


@st.composite
def examples(draw):
    before, after = (draw(st.lists(st.integers(1, 2), min_size=1, max_size=5)) for _ in range(2))
    ids = np.array([*before, *[AUDIO_ID] * draw(st.integers(0, 6)), *after, 3])
    marks = np.array([0, *(draw(st.booleans()) for _ in ids[2:]), 2]) * (ids != AUDIO_ID)
    return Example(TokenSequence(ids, marks), [])


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(examples(), min_size=1, max_size=7), st.booleans(), st.sampled_from([None, 3]))
def test_each_predicting_token_sees_exactly_its_own_row(batch, fixed_shapes, window):
    rows = [example.student for example in batch]
    layout = pack(rows, shared_prefixes([row.inputs for row in rows]), fixed_shapes)
    ids, ragged = layout.ids[0].numpy().copy(), layout.segments.ragged
    ids[layout.audio_at] = AUDIO_ID
    assert len(ids) % (16 if fixed_shapes else 1) == 0
    assert set(layout.predict_at.tolist()) <= set(layout.wanted.tolist()) and layout.wanted.unique().numel() == len(
        layout.wanted
    )
    # With equal scores and a value for each token, an output shows which tokens were attended to, and how often.
    attention = attention_for(layout.segments, Reach(True, window), CONFIG, torch.float32)
    values = torch.eye(len(ids))[:, None]
    weights = attention.attend(values * 0, values * 0, values, 1.0, None)[:, 0]
    places = iter(layout.predict_at.tolist())
    for row in rows:
        for target in row.targets:
            place = next(places)
            segment = int((ragged.query_bounds <= place).sum()) - 1
            keys = ragged.keys[ragged.key_bounds[segment] : ragged.key_bounds[segment + 1]]
            seen = keys[keys <= place].numpy()
            assert ids[seen].tolist() == row.ids[:target].tolist()
            assert layout.positions[0, seen].tolist() == list(range(target))
            torch.testing.assert_close(weights[place], values[seen[-(window or target) :], 0].mean(0))


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(examples(), max_size=9), st.integers(1, 40), st.booleans())
def test_passes_keep_every_row_and_the_token_limit(batch, limit, packed):
    collator = Collator(packed, PACKER, max_tokens=limit)
    groups = collator.split(batch)
    assert sorted(id(example) for group in groups for example in group) == sorted(map(id, batch))
    assert all(len(group) == 1 or collator.micro_batch(group).student.ids.numel() <= limit for group in groups)


def test_a_shared_prompt_is_packed_once():
    row = TokenSequence(np.array([5] * 30 + [AUDIO_ID, 7, 2]), np.array([0] * 31 + [1, 2]))
    assert Collator(True, PACKER).lay_out([row] * 8).ids.numel() == 30 + 8 * 2
