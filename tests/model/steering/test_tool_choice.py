"""A reply can be held to no call, to at least one, or to at most one, in every family's way of writing calls."""

import pytest
import torch

from tests.chat_templates import ASK, FILES, ONE_CALL_A_TURN, TOOLS, calls, family, says
from ultravox.model.chat.reply_writing import shared_length
from ultravox.model.steering.call_constraint import CallConstraint
from ultravox.model.steering.call_grammar import CallCount
from ultravox.model.steering.protocol import steered

WALK = ("walk", {"to": "up"})


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(("kind", "thinking"), [("special", False), ("text", True)])
def test_only_replies_with_an_allowed_number_of_calls_are_admitted(shared, name, kind, thinking):
    llm = family(shared, name, kind, enable_thinking=thinking)
    replies = [says("go up"), calls(WALK), calls(WALK, WALK)][: 2 if name in ONE_CALL_A_TURN else 3]
    scores = torch.zeros(len(llm.chat.tokenizer))
    for allowed in (CallCount(0, 0), CallCount(0, 1), CallCount(1, 1), CallCount(1, None)):
        for count, reply in enumerate(replies):
            ids = llm.learnt([ASK, reply | {"reasoning_content": "let me see" if thinking else None}], TOOLS)
            constraint = CallConstraint(llm.reader, TOOLS, llm.stops, allowed)
            admitted = all(steered([constraint], ids[:at], scores)[token] == 0 for at, token in enumerate(ids))
            assert admitted == (allowed.least <= count <= (2 if allowed.most is None else allowed.most)), (
                allowed,
                count,
            )


@pytest.mark.parametrize("name", FILES)
def test_what_the_grammar_forces_saves_a_quarter_of_a_calls_passes(shared, name):
    llm = family(shared, name)
    ids, constraint = llm.learnt([ASK, calls(WALK)], TOOLS), CallConstraint(llm.reader, TOOLS, llm.stops)
    written = passes = 0
    while written < len(ids):
        written, passes = written + 1 + shared_length(constraint.draft(ids[:written]), ids[written:]), passes + 1
    assert passes <= 0.75 * len(ids)
