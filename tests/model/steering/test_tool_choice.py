"""A reply can be held to no call, to at least one, or to at most one, in every family's way of writing calls."""

import pytest
import torch

from tests.chat_templates import ASK, FILES, ONE_CALL_A_TURN, TOOLS, calls, family, says
from ultravox.model.steering.call_constraint import CallConstraint
from ultravox.model.steering.call_grammar import CallCount

WALK = ("walk", {"to": "up"})


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(("kind", "thinking"), [("special", False), ("text", True)])
def test_only_replies_with_an_allowed_number_of_calls_are_admitted(shared, name, kind, thinking):
    llm = family(shared, name, kind, enable_thinking=thinking)
    replies = [says("go up"), calls(WALK), calls(WALK, WALK)][: 2 if name in ONE_CALL_A_TURN else 3]
    scores = torch.zeros(1, len(llm.chat.tokenizer))
    for allowed in (CallCount(0, 0), CallCount(0, 1), CallCount(1, 1), CallCount(1, None)):
        for count, reply in enumerate(replies):
            ids = llm.learnt([ASK, reply | {"reasoning_content": "let me see" if thinking else None}], TOOLS)
            constraint, written = CallConstraint(llm.reader, [TOOLS], llm.stops, calls=allowed), torch.tensor([ids])
            admitted = all(constraint(written[:, :at], scores)[0, token] == 0 for at, token in enumerate(ids))
            assert admitted == (allowed.least <= count <= (2 if allowed.most is None else allowed.most)), (
                allowed,
                count,
            )
