import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from ultravox.data.tokenization import AUDIO_ID, TokenSequence
from ultravox.training.batching.batches import Collator, Example


@st.composite
def examples(draw):
    before, after = (draw(st.lists(st.integers(1, 2), min_size=1, max_size=5)) for _ in range(2))
    ids = np.array([*before, *[AUDIO_ID] * draw(st.integers(0, 6)), *after, 3])
    marks = np.array([0, *(draw(st.booleans()) for _ in ids[2:]), 2]) * (ids != AUDIO_ID)
    return Example(TokenSequence(ids, marks), [])


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(examples(), min_size=1, max_size=7), st.sampled_from([1, 8]))
def test_each_predicting_token_sees_exactly_its_own_row(batch, multiple):
    layout = Collator(packed=True, multiple_of=multiple).lay_out([example.student for example in batch])
    ids = layout.ids[0].numpy().copy()
    ids[layout.audio_at] = AUDIO_ID
    assert len(ids) % multiple == 0
    places = iter(layout.predict_at.tolist())
    for row in (example.student for example in batch):
        for target in row.targets:
            place = next(places)
            keys = next(s for s in layout.segments if s.start <= place < s.start + s.length).keys()
            seen = keys[keys <= place]
            assert ids[seen].tolist() == row.ids[:target].tolist()
            assert layout.positions[0, seen].tolist() == list(range(target))


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(examples(), max_size=9), st.integers(1, 40), st.booleans())
def test_passes_keep_every_row_and_the_token_limit(batch, limit, packed):
    collator = Collator(packed, max_tokens=limit)
    groups = collator.split(batch)
    assert sorted(id(example) for group in groups for example in group) == sorted(map(id, batch))
    assert all(len(group) == 1 or collator.micro_batch(group).student.ids.numel() <= limit for group in groups)


def test_a_shared_prompt_is_packed_once():
    row = TokenSequence(np.array([5] * 30 + [AUDIO_ID, 7, 2]), np.array([0] * 31 + [1, 2]))
    assert Collator(packed=True).lay_out([row] * 8).ids.numel() == 30 + 8 * 2
