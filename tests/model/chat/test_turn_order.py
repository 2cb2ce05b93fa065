"""No chat template loses a turn, or pairs a result with another call than its own."""

import itertools

import pytest

from tests.chat_templates import ASK, FILES, NO_TOOLS_TEMPLATE, ONE_CALL_A_TURN, TOOLS, Family, calls, family, says
from ultravox.model.input_errors import InputError


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("tools", [None, TOOLS], ids=["plain", "tools"])
def test_system_and_developer_turns_are_in_the_prompt_wherever_they_stand(shared, name, tools):
    llm, talk = family(shared, name), [{"role": "user", "content": "left"}, says("right"), ASK]
    for first, later, place in itertools.product([None, "system", "developer"], ["system", "developer"], [0, 2]):
        turns = [*talk[:place], {"role": later, "content": "Be brief."}, *talk[place:]]
        turns = [{"role": first, "content": "Be kind."}, *turns] if first else turns
        text = llm.prompt([*turns, says("")], tools).text
        assert [turn["content"] for turn in turns if turn["content"] not in text] == []
        assert llm.read_back([*turns, says("go up")], tools).text == "go up"


def test_a_turn_that_a_template_would_drop_is_refused():
    llm = Family(NO_TOOLS_TEMPLATE.replace("in messages", "in messages if m.role != 'narrator'"))
    with pytest.raises(InputError, match="drop a turn of the role 'narrator'"):
        llm.prompt([{"role": "narrator", "content": "It rains."}, ASK, says("")])


@pytest.mark.parametrize("name", [name for name in FILES if name not in ONE_CALL_A_TURN])
def test_results_follow_their_calls_in_whatever_order_they_come(shared, name):
    llm, turn = family(shared, name), calls(*(("walk", {"steps": steps}) for steps in (1, 2, 3)))
    turn["tool_calls"] = [call | {"id": f"abcdefgh{place}"} for place, call in enumerate(turn["tool_calls"])]
    results = [{"role": "tool", "tool_call_id": f"abcdefgh{place}", "content": f"got{place}"} for place in range(3)]
    (text,) = {llm.prompt([ASK, turn, *order, says("")], TOOLS).text for order in itertools.permutations(results)}
    assert text.index("got0") < text.index("got1") < text.index("got2")


def test_calls_get_new_ids_though_only_the_last_round_is_kept():
    llm, history, ids = Family(NO_TOOLS_TEMPLATE), [], []
    for _ in range(4):
        message = llm.read_back([*history, ASK, calls(("halt", {}))], TOOLS).message
        ids.append(message["tool_calls"][0]["id"])
        history = [ASK, message, {"role": "tool", "tool_call_id": ids[-1], "content": "done"}]
    assert len(set(ids)) == 4
