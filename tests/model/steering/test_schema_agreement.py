"""The grammar of calls agrees with the `jsonschema` package, in each way that templates write calls."""

import enum
import functools
import json
import random
from typing import Annotated, Literal

import llguidance.hf
import numpy as np
import pydantic
import pytest
from jsonschema import Draft202012Validator

from tests.chat_templates import ASK, calls, calls_in, family, says
from ultravox.model.input_errors import InputError
from ultravox.model.steering.call_grammar import ANY_CALLS, json_grammar, reply_grammar

# JSON, Gemma's notation, two kinds of tags (as tokens and as text), and our own template.
NOTATIONS = [("qwen3", "added"), ("gemma4", "special"), ("glm", "special"), ("qwen3.5", "text"), ("lfm2", "special")]
TEXTS = ["", "up", "down", "up left", "go down", "7", "a/12", "true", "None", 'say "é"', "two\nlines", "a, b: c", " x"]
NUMBERS = [0, 1, 2, 3, 6, -3, 7, 100, 0.5, -1.5, 2.2, 2.25, 5e-05]
SCALARS = [*TEXTS, *NUMBERS, True, False, None]
KEYS = ["a", "b", "ab", "living room", "é", "2", 'x", y']
PATTERNS = ["^up|down$", "^(up|down)$", "(^up|n$)", "o", r"^[a-z]/\d+$", "(^| )(left|down)($| )", "^.{2,4}$", "[$^|7]"]
INTEGER, STRING = {"type": "integer"}, {"type": "string"}


@pytest.fixture(params=NOTATIONS, ids=[name for name, _ in NOTATIONS])
def llm(shared, request):
    return family(shared, *request.param)


@functools.cache
def vocabulary_of(llm):
    return llguidance.hf.from_tokenizer(llm.chat.tokenizer, eos_token=llm.stops)


class Held:
    """One tool's grammar, for one template."""

    def __init__(self, llm, parameters):
        self.llm, vocabulary = llm, vocabulary_of(llm)
        added = llm.chat.tokenizer.added_tokens_decoder
        special = {token.content: index for index, token in added.items() if vocabulary.is_special_token(index)}
        tools = [{"type": "function", "function": {"name": "set", "parameters": parameters}}]
        grammar = reply_grammar(llm.reader.writer, llm.reader.syntax, tools, special, ANY_CALLS)
        self.matcher = llguidance.LLMatcher(vocabulary, grammar, log_level=0)
        if self.matcher.is_error():
            raise InputError(self.matcher.get_error().splitlines()[0])
        # Some templates cannot list every schema, and the reader needs only the tools.
        self.prompt = type(plain := llm.prompt([ASK, says("")]))(plain.turns, tools, plain.text)

    def read(self, ids):
        return [arguments for _, arguments in calls_in(self.llm.reader.read(ids, self.prompt, self.llm.stops).message)]

    def passed(self, arguments):
        """The arguments as they are read back, or None if the grammar stops them."""
        call = {"type": "function", "function": {"name": "set", "arguments": arguments}}
        writer = self.llm.reader.writer
        ids = self.llm.chat.encode(writer.alone(says("", tool_calls=[call])).strip())
        matcher = self.matcher.deep_copy()
        if matcher.try_consume_tokens(ids) < len(ids) or not matcher.is_accepting():
            return None
        (read,) = self.read([*ids, writer.end_of_call_id])
        return read

    def at_random(self, rng):
        """The calls of a model that writes whatever it may, or None if it does not come to an end."""
        syntax, encode = self.llm.reader.syntax, self.llm.chat.encode
        ends = [syntax.end, syntax.terminator, syntax.quote, syntax.value_start, '"', "]", "}"]
        moves = [encode(text) for text in [*ends * 3, syntax.next_key, *TEXTS, *KEYS, "9" * 20] if text]
        matcher, ids = self.matcher.deep_copy(), encode(syntax.opening + "set")
        assert matcher.consume_tokens(ids)
        for _ in range(80):
            if matcher.is_accepting() and rng.random() < 0.5:
                return self.read([*ids, self.llm.stops[0]])
            allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8))
            assert not matcher.is_error(), (matcher.get_error()[:200], self.llm.text(ids))
            fitting = (move for move in rng.sample(moves, 6) if matcher.validate_tokens(move) == len(move))
            move = next(fitting, None) or [int(rng.choice(allowed))]
            if move[0] in self.llm.stops:
                return self.read(ids + move)
            assert matcher.consume_tokens(move)
            ids += move
        return None


def some(rng, **keywords):
    return {key: rng.choice(values) for key, values in keywords.items() if rng.random() < 0.35}


def random_object(rng, depth):
    properties = {key: random_schema(rng, depth) for key in rng.sample(KEYS, rng.randint(0, 3))}
    required = [key for key in properties if rng.random() < 0.4]
    others = rng.choice([False, False, True, random_schema(rng, 0)])
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": others}


def random_limits(rng):
    texts = some(rng, minLength=[1, 2], maxLength=[4, 7], pattern=PATTERNS)
    return texts | some(rng, minimum=[-3, 0, 0.5], exclusiveMaximum=[2.25, 3, 7], multipleOf=[3, 0.5])


def random_schema(rng, depth):
    def inner():
        return random_schema(rng, depth - 1)

    plain = [
        lambda: {"type": rng.choice(["string", "integer", "number", "boolean"])} | random_limits(rng),
        lambda: {"type": rng.sample(["string", "integer", "null"], 2)} | random_limits(rng),
        lambda: {"enum": rng.sample([*SCALARS, [1, "up"], {"b": 1, "a": None}], 5)} | some(rng, maximum=[2]),
        lambda: {"$ref": "#/$defs/level"} | random_limits(rng),
    ]
    nesting = [
        lambda: random_object(rng, depth - 1),
        lambda: {"type": "array", "items": inner()} | some(rng, minItems=[1, 2], maxItems=[0, 2], uniqueItems=[True]),
        lambda: (
            {"type": "array", "prefixItems": [inner(), inner()]} | some(rng, minItems=[1, 2], items=[False, STRING])
        ),
        lambda: {rng.choice(["anyOf", "allOf", "oneOf"]): [inner() for _ in range(rng.randint(1, 2))]},
        lambda: {"$ref": "#/$defs/tree"},
    ]
    return rng.choice(plain + nesting * 2 if depth > 0 else plain)()


def random_parameters(rng):
    whole = random_object(rng, 2)
    if rng.random() < 0.3:
        whole = {rng.choice(["anyOf", "allOf"]): [whole, random_object(rng, 1)]}
    branches = {"a": INTEGER, "b": {"type": "array", "items": {"$ref": "#/$defs/tree"}}}
    tree = {"type": "object", "properties": branches, "required": ["a"], "additionalProperties": False}
    return whole | {"$defs": {"level": {"type": ["integer", "string"], "maximum": 6}, "tree": tree}}


def near(rng, schema, root, depth=0):
    """A value that has the schema's shape, and may or may not keep to it."""
    if not isinstance(schema, dict) or depth > 4:
        return rng.choice(SCALARS)
    if "$ref" in schema:
        return near(rng, root["$defs"][schema["$ref"].rpartition("/")[2]], root, depth)
    if inner := schema.get("anyOf") or schema.get("allOf") or schema.get("oneOf"):
        return near(rng, rng.choice(inner), root, depth)
    if schema.get("type") == "object":
        keys = [key for key in KEYS if rng.random() < (0.75 if key in schema["properties"] else 0.04)]
        own = {
            key: schema["properties"].get(key, schema["additionalProperties"]) for key in rng.sample(keys, len(keys))
        }
        return {key: near(rng, one, root, depth + 1) for key, one in own.items()}
    if schema.get("type") == "array":
        items = [*schema.get("prefixItems", []), *[schema.get("items")] * 3][: rng.randint(0, 3)]
        return [near(rng, one, root, depth + 1) for one in items]
    tries = rng.sample(SCALARS + schema.get("enum", []), 12)
    return next(filter(Draft202012Validator(schema).is_valid, tries), tries[0]) if rng.random() < 0.9 else tries[0]


def test_on_random_schemas_valid_calls_pass_and_all_that_passes_is_valid(llm, seeds=range(40)):
    counts = dict.fromkeys(["valid", "invalid", "written"], 0)
    for seed in seeds:
        rng = random.Random(f"{llm.reader.syntax.opening}{llm.reader.syntax.first_key} {seed}")
        parameters = random_parameters(rng)
        is_valid, examples = (
            Draft202012Validator(parameters).is_valid,
            [near(rng, parameters, parameters) for _ in range(8)],
        )
        try:
            held = Held(llm, parameters)
        except InputError as error:
            is_named = any(cause in str(error) for cause in ("oneOf is not", "uniqueItems is not", "Unsatisfiable"))
            assert is_named or ("no arguments fit" in str(error) and not any(map(is_valid, examples))), (seed, error)
            continue
        for arguments in examples:
            read = held.passed(arguments)
            assert read is None or is_valid(read), (seed, parameters, arguments, read)
            if is_valid(arguments):
                # Between tags, the text 7 and the number 7 are written alike.
                assert read == arguments or (llm.reader.syntax.terminator and read), (seed, parameters, arguments, read)
            counts["valid" if is_valid(arguments) else "invalid"] += 1
        for made in (held.at_random(rng) for _ in range(3)):
            assert made is None or (made and all(map(is_valid, made))), (seed, parameters, made)
            counts["written"] += made is not None
    assert min(counts.values()) > len(seeds), counts


class Colour(enum.Enum):
    RED, GREEN, BLUE = "red", "green", "blue"


class Node(pydantic.BaseModel):
    name: str
    children: list["Node"] = []


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    name: str = ""


class Order(pydantic.BaseModel):
    tags: set[str] = set()
    colours: Annotated[set[Colour], pydantic.Field(min_length=2)] = set()
    spot: tuple[int, str] = (0, "")
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")] = Cat()
    rooms: dict[str, int] = {}


def one(schema, **more):
    return {"type": "object", "properties": {"it": schema}, **more}


def its(*values):
    return [{"it": value} for value in values]


EITHER = [
    {"properties": {"room": STRING, "code": STRING}, "required": ["room"]},
    {"properties": {"floor": INTEGER, "code": INTEGER}, "required": ["floor"]},
]
CASES = {
    "anchors": (one(STRING | {"pattern": "^up|down$"}), its("up left", "go down"), its("go up", "down left")),
    "flags": (one(STRING | {"pattern": r"(?i)^a\$$"}), its("A$"), its("A", "ba$")),
    "empty": (one(STRING | {"maxLength": 2}), its("", "ab"), its("abc")),
    "free keys": (
        {"properties": {"a": STRING}, "additionalProperties": INTEGER},
        [{"living room": 1, "a": "7", "2nd": 2, "बत्ती": 3}],
        [{"living room": "on"}],
    ),
    "beside $ref": (one({"$ref": "#/$defs/a~1b", "maximum": 5}, **{"$defs": {"a/b": INTEGER}}), its(5), its(6, "x")),
    "allOf": (one({"allOf": [{"enum": ["up", "7", 1]}], "type": "string"}), its("up", "7"), its(1, "down")),
    "small numbers": (
        one({"type": "number", "exclusiveMinimum": 0, "maximum": 1}),
        its(5e-07, 1),
        its(-5e-07, 0, 1e16),
    ),
    "text or more": (
        one({"type": ["string", "integer", "array"], "maxLength": 2, "maximum": 5}),
        its("ab", "7", 5, -100, [1, 2]),
        its("abc", 100),
    ),
    "anyOf around all": (
        {"anyOf": EITHER},
        [{"room": "hall", "code": "7"}, {"floor": 2, "code": 7}],
        [{}, {"floor": "top"}, {"room": "hall", "floor": 2}],
    ),
    "a type chosen later": (
        {
            "anyOf": [
                {"properties": {"to": {"type": kind}, "as": {"const": kind}}} for kind in ("string", "number", "array")
            ]
        },
        [{"to": "7", "as": "string"}, {"to": 7, "as": "number"}, {"to": [7], "as": "array"}],
        [{"to": "x", "as": "number"}, {"to": 7, "as": "array"}],
    ),
    "near a limit": (
        one({"type": "number", "exclusiveMinimum": 0, "maximum": 0.99}),
        its(0.9, 0.99, 0.001),
        its(0, 0.0, 0.991),
    ),
    "oneOf around all": ({"oneOf": EITHER}, [{"room": "hall"}, {"floor": 2}], [{"room": "hall", "floor": 2}]),
    "old tuple": (one({"type": "array", "items": [INTEGER], "additionalItems": False}), its([1]), its([1, 2], ["a"])),
    "recursive": (
        Node.model_json_schema(),
        [{"name": "7", "children": [{"children": [{"name": "c"}], "name": "b"}]}],
        [{"name": "a", "children": [{"children": []}]}],
    ),
    "pydantic": (
        Order.model_json_schema(),
        [
            {"tags": ["a", "b"], "colours": ["blue", "red"], "spot": [1, "x"]},
            {"pet": {"name": "Rex", "kind": "dog"}, "rooms": {"living room": 2}},
        ],
        [
            *({"colours": colours} for colours in (["red", "red"], ["red"])),
            *({"spot": spot} for spot in ([1], ["x", 1], [1, "x", 2])),
            *({"pet": pet} for pet in ({"kind": "dog", "lives": 1}, {})),
        ],
    ),
}


@pytest.mark.parametrize(("parameters", "good", "bad"), CASES.values(), ids=CASES)
def test_a_right_call_passes_unchanged_and_a_wrong_one_is_stopped(llm, parameters, good, bad):
    held = Held(llm, parameters)
    assert [held.passed(arguments) for arguments in good + bad] == good + [None] * len(bad)


def test_a_set_of_free_values_is_read_with_each_item_once_and_a_list_as_it_is(llm):
    held = Held(
        llm, {"properties": {"set": Order.model_json_schema()["properties"]["tags"], "list": {"type": "array"}}}
    )
    assert held.passed({"set": ["b", "a", "b"], "list": [1, 1]}) == {"set": ["b", "a"], "list": [1, 1]}


@pytest.mark.parametrize(
    ("schema", "number"), [({"exclusiveMaximum": 1}, "0." + "9" * 20), ({}, "1e999"), ({"minimum": 0}, "-1e-07")]
)
def test_a_number_cannot_leave_its_limits_as_it_is_read(shared, schema, number):
    held = Held(llm := family(shared, "lfm2"), one({"type": "number"} | schema))
    passes = [
        held.matcher.validate_tokens(ids) == len(ids)
        for ids in map(llm.chat.encode, ["@set it: 0.99", f"@set it: {number}"])
    ]
    assert passes == [True, False]


def test_a_text_cannot_reach_its_length_by_running_past_its_closing_tag(shared):
    held = Held(family(shared, "qwen3.5", "text"), {"properties": {"a": STRING | {"minLength": 5}, "b": STRING}})
    assert held.passed({"a": "x", "b": "y"}) is None


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "items": STRING, "uniqueItems": True, "minItems": 2}, "uniqueItems is not supported"),
        ({"oneOf": [INTEGER, {"type": "number"}]}, "oneOf is not supported"),
        ({"oneOf": [{"const": "up"}, STRING]}, "oneOf is not supported"),
        ({"maxProperties": 0}, "maxProperties is not supported"),
        ({"not": {}}, "not is not supported"),
        ({"unevaluatedProperties": False}, "unevaluatedProperties is not supported"),
        ({"$ref": "#name"}, "#name is not in it"),
        ({"$ref": "#/properties/it"}, "not a valid JSON schema"),
        ({"allOf": [{"anyOf": [{"minimum": 1}, {"minimum": 2}]}] * 40}, "more than 1024 choices"),
        (STRING | {"pattern": "(^a)?b"}, "in its middle"),
        ({"properties": {"a:b": INTEGER}}, "cannot write the name 'a:b'"),
    ],
)
def test_what_no_grammar_can_hold_is_refused_by_name(shared, schema, cause):
    with pytest.raises(InputError, match=f"the tool set: .*{cause}"):
        Held(family(shared, "gemma4"), one(schema))


def test_without_constrain_a_call_is_read_whatever_its_schema(shared):
    llm = family(shared, "glm")
    for schema, value in [(STRING | {"not": {"const": "8"}}, "7"), ({"$ref": "#/absent"}, 7), (INTEGER, "up")]:
        tools = [{"type": "function", "function": {"name": "set", "parameters": one(schema)}}]
        assert calls_in(llm.read_back([ASK, calls(("set", {"it": value}))], tools).message) == [("set", {"it": value})]


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (
            None,
            ["{}", '{"a": [1, null]}', json.dumps({"a": {"b": 1}}, indent=2)],
            ["[]", "Sure: {}", "{" + " " * 99 + "}"],
        ),
        (
            Node.model_json_schema(),
            ['{"name":"a","children":[{"name":"b"}]}'],
            ["{}", '{"name": 1}', '{"name": "a"} ok'],
        ),
    ],
)
def test_a_reply_that_is_wholly_json(shared, schema, good, bad):
    llm = family(shared, "qwen3")

    def passes(text):
        matcher, ids = (
            llguidance.LLMatcher(vocabulary_of(llm), json_grammar(schema), log_level=0),
            llm.chat.encode(text),
        )
        return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()

    assert list(filter(passes, good + bad)) == good


def test_a_replys_schema_cannot_switch_off_its_own_keywords():
    with pytest.raises(InputError, match=r"response_format.*uniqueItems"):
        json_grammar({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}})
