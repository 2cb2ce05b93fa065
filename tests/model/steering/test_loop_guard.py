import pytest
import torch

from tests import tiny_models
from ultravox.model.steering.loop_guard import LoopGuard, settled, without_loop
from ultravox.model.steering.protocol import steered

STOP = 2


def guarded(ids, size):
    """What a model that wants to write `ids` and stop gets to write."""
    guard, written = LoopGuard(size, STOP), []
    for wanted in [*ids, STOP]:
        scores = torch.nn.functional.one_hot(torch.tensor(wanted), 400).float()
        if (token := int(steered([guard], written, scores).argmax())) == STOP:
            return written
        written.append(token)


@pytest.mark.parametrize("size", [4, 8])
@pytest.mark.parametrize(
    "text",
    [
        "2120000000",
        "1" + "0" * 40,
        '<call>{"name": "go", "arguments": {"to": 1}}</call>' * 4,
        "the third of May 1999, I said the third of May 1999",
    ],
)
def test_a_right_answer_that_repeats_itself_is_left_alone(text, size):
    ids = tiny_models.tokenizer().encode(text)
    assert without_loop(guarded(ids, size), size, has_ended=True) == ids


@pytest.mark.parametrize(("stretch", "stopped_at"), [([7], 66), ([7, 8, 9], 66), (list(range(10, 30)), 162)])
def test_a_loop_is_stopped_and_loses_its_repeats(stretch, stopped_at):
    written = guarded([5, 6, *stretch * 200], 4)
    assert len(written) == stopped_at
    assert without_loop(written, 4, has_ended=True) == [5, 6, *stretch]
    assert all(len(settled(written[:end], 4)) <= 2 + len(stretch) for end in range(len(written)))


def test_a_loop_that_reaches_the_token_limit_loses_its_repeats_too():
    ids = [5, *[7, 8, 9] * 4]
    assert without_loop(ids, 4, has_ended=False) == [5, 7, 8, 9]
    assert without_loop(ids, 4, has_ended=True) == without_loop(ids, 0, has_ended=False) == ids
