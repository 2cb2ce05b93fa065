"""`constrain` admits all that training writes, and no call that breaks its schema."""

import random

import numpy as np
import pytest
import torch

from tests.chat_templates import (
    ASK,
    FILES,
    NO_TOOLS_TEMPLATE,
    ONE_CALL_A_TURN,
    TOOLS,
    Family,
    calls,
    calls_in,
    family,
    says,
)
from ultravox.model.input_errors import InputError
from ultravox.model.steering.call_constraint import CallConstraint
from ultravox.model.steering.protocol import steered

TEXTS = ["go up", "7", "true", "a, b: c", 'say "é"', "two\nlines", "@x", "<|im_end|>", "{[", "back\\slash", "日本"]
SPOT = {"type": "object", "properties": {"x": {"type": "number"}, "tag": {"enum": ["a", "b c"]}}, "required": ["x"]}
PROPERTIES = {
    "text": ({"type": "string"}, lambda rng: rng.choice(TEXTS)),
    "choice": ({"type": "string", "enum": TEXTS}, lambda rng: rng.choice(TEXTS)),
    "count": ({"type": "integer", "minimum": -5, "maximum": 500}, lambda rng: rng.randint(-5, 500)),
    "share": ({"type": "number"}, lambda rng: rng.choice([0.25, -3, 2120000000])),
    "on": ({"type": "boolean"}, lambda rng: rng.random() < 0.5),
    "maybe": ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, lambda rng: rng.choice([None, 3])),
    "list": ({"type": "array", "items": {"type": "string"}}, lambda rng: rng.sample(TEXTS, rng.randint(0, 2))),
    "spot": ({"$ref": "#/$defs/spot"}, lambda rng: rng.choice([{"x": 1.5}, {"tag": "b c", "x": 2}])),
}


def tool(name="set", **parameters):
    function = {"name": name, "description": "Sets.", "parameters": {"type": "object", **parameters}}
    return {"type": "function", "function": function}


def admits(llm, tools, ids):
    constraint, scores = CallConstraint(llm.reader, tools, llm.stops), torch.zeros(len(llm.chat.tokenizer))
    return all(steered([constraint], ids[:place], scores)[token] == 0 for place, token in enumerate(ids))


def admits_reply(llm, tools, reply):
    return admits(llm, tools, llm.learnt([ASK, reply], tools))


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("kind", ["special", "added", "text"])
def test_any_valid_reply_is_learnt_admitted_and_read_back(shared, name, kind):
    llm, rng = family(shared, name, kind, enable_thinking=True), random.Random(f"{name} {kind}")
    properties = {key: schema | {"description": "It."} for key, (schema, _) in PROPERTIES.items()}
    tools = [tool(properties=properties, **{"$defs": {"spot": SPOT}}), *TOOLS]
    for _ in range(8):
        count = rng.choice([0, 1, 1] if name in ONE_CALL_A_TURN else [0, 1, 1, 2])
        keys = [rng.sample(list(PROPERTIES), rng.randint(0, 5)) for _ in range(count)]
        made = [("set", {key: PROPERTIES[key][1](rng) for key in own}) for own in keys]
        words, reasoning = "" if made else rng.choice(["", *TEXTS]), rng.choice([None, "let me\nsee"])
        reply = (calls(*made) if made else says(words)) | {"reasoning_content": reasoning}
        message = llm.read_back([ASK, reply], tools).message
        assert (message["content"], message["reasoning_content"], calls_in(message)) == (words, reasoning, made)
        assert admits_reply(llm, tools, reply), reply


@pytest.mark.parametrize("name", ["lfm2", "qwen3", "qwen3.5", "glm", "granite"])
def test_words_may_come_before_a_call(shared, name):
    llm, reply = family(shared, name), calls(("walk", {"to": "up"}), content="Off we go.")
    message = llm.read_back([ASK, reply], TOOLS).message
    assert (message["content"], calls_in(message)) == ("Off we go.", calls_in(reply))
    assert admits_reply(llm, TOOLS, reply)


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("kind", ["special", "text", "sentencepiece"])
def test_a_call_that_breaks_its_schema_is_not_admitted(shared, name, kind):
    llm = family(shared, name, kind)
    valid = calls(("walk", {"steps": 20, "to": "up"}))
    assert admits_reply(llm, TOOLS, valid) and calls_in(llm.read_back([ASK, valid], TOOLS).message) == calls_in(valid)
    broken = [{}, {"steps": 2}, {"to": "left"}, {"to": "up l"}, {"to": "up", "steps": 21}, {"to": "up", "fast": True}]
    for call in [("run", {}), ("halt", {"to": "up"}), *(("walk", arguments) for arguments in broken)]:
        assert not admits_reply(llm, TOOLS, calls(call)), call


def test_an_argument_comes_once():
    llm = Family(NO_TOOLS_TEMPLATE)
    assert admits(llm, TOOLS, llm.chat.encode("@walk to: up, steps: 2<|im_end|>"))
    assert not admits(llm, TOOLS, llm.chat.encode("@walk to: up, to: down<|im_end|>"))


@pytest.mark.parametrize("name", ["lfm2", "qwen3", "qwen3.5", "gemma4"])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "pattern": "^[a-z]/\\d+$"}, "a/12", "a/12x"),
        ({"type": "string", "maxLength": 3}, "abc", "abcd"),
        ({"type": "array", "items": {"type": "integer"}, "minItems": 1, "maxItems": 2}, [1, 2], [1, 2, 3]),
        ({"type": "object", "additionalProperties": {"type": "integer"}}, {"a": 1, "b": 2}, {"a": "x"}),
        (SPOT, {"x": 1}, {"tag": "a"}),
    ],
)
def test_limits_on_a_value_hold(shared, name, schema, good, bad):
    llm, tools = family(shared, name), [tool(properties={"it": schema})]
    assert [admits_reply(llm, tools, calls(("set", {"it": value}))) for value in (good, bad)] == [True, False]


@pytest.mark.parametrize("name", FILES)
def test_a_model_that_writes_at_random_after_opening_a_call_makes_a_valid_one(shared, name):
    llm, rng = family(shared, name), np.random.default_rng(0)
    tools = [tool(properties={"to": {"enum": ["up", "up left"]}, "on": {"type": "boolean"}}, required=["to"]), TOOLS[1]]
    prompt = llm.prompt([ASK, says("")], tools)
    for _ in range(4):
        constraint, ids = CallConstraint(llm.reader, tools, llm.stops), llm.chat.encode(llm.reader.syntax.opening)
        while ids[-1] not in llm.stops:
            scores = torch.tensor(rng.random(len(llm.chat.tokenizer) + 5))
            scores[llm.stops] += 1
            ids.append(int(steered([constraint], ids, scores).argmax()))
        ((called, arguments),) = calls_in(llm.reader.read(ids, prompt, llm.stops).message)
        if called == "set":
            assert arguments.pop("to") in ("up", "up left") and isinstance(arguments.pop("on", True), bool)
        assert called in ("set", "halt") and not arguments


def test_names_that_need_quotes_and_values_of_any_type_are_admitted():
    llm, tools = Family(NO_TOOLS_TEMPLATE), [tool("2 go", properties={"how far": {}})]
    reply = calls(("2 go", {"how far": {"a": [1, None, "b"]}}))
    assert admits_reply(llm, tools, reply)
    assert calls_in(llm.read_back([ASK, reply], tools).message) == calls_in(reply)


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ({"not": {"type": "null"}}, "not is not supported"),
        ({"type": "text"}, "'text' is not a JSON type"),
        ({"$ref": "#/$defs/absent"}, "absent is not in it"),
        ({"type": "integer", "minimum": 3, "maximum": 1}, "schemas"),
        ("string", "not a valid JSON schema"),
    ],
)
def test_a_schema_that_cannot_be_followed_is_refused(schema, reason):
    llm = Family(NO_TOOLS_TEMPLATE)
    with pytest.raises(InputError, match=f"constrain cannot follow.*{reason}"):
        CallConstraint(llm.reader, [tool(properties={"it": schema})], llm.stops)
