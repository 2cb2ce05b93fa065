import collections
import json

import hassil
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import runs
from tests.recordings import read_rows
from ultravox import prepare
from ultravox.model.input_errors import InputError

HOME = runs.ROOT / "examples/home"
SENTENCES = """
language: en
intents:
  HassTurnOn:
    description: Turn something on.
    data:
      - sentences: ["(turn on;<thing>)"]
        requires_context: {domain: light, area: {slot: true}}
        slots: {domain: light}
      - sentences: ["open <thing>[ to {position}]"]
        excludes_context: {domain: light}
        slots: {domain: cover}
        lists: {position: {range: {from: 10, to: 30, step: 10, multiplier: 0.1}}}
  Play:
    data:
      - sentences: ["play {album} at volume {1..3:volume}[ {@manner}]"]
      - sentences: ["play {album} at {level:volume} volume"]
"""
LISTS = """
expansion_rules: {thing: "[the ]{name}"}
skip_words: [please]
lists:
  name:
    values:
      - {in: "(desk|reading) lamp", out: Desk Lamp, context: {domain: light}}
      - {in: blinds, out: Blinds, context: {domain: cover}}
  album: {wildcard: true, examples: [blue train, kind of blue]}
  level: {values: [{in: zero, out: 0}, {in: full, out: 10}]}
  manner: {values: [gently]}
"""


def expand(folder, *sources, count=200, flags=()):
    output = folder / f"rows-{len(list(folder.glob('*.jsonl')))}.jsonl"
    flags = ["--kinds", "{order: 1}", *flags]
    prepare.main(["expand", "--input", *map(str, sources), "--output", str(output), "--count", str(count), *flags])
    return read_rows(output)


def written(folder, sentence, **sections):
    content = {"language": "en", "intents": {"act": {"data": [{"sentences": [sentence]}]}}} | sections
    (folder / "intents.yaml").write_text(yaml.safe_dump(content))
    return folder / "intents.yaml"


def call(row):
    function = row["messages"][-1]["tool_calls"][0]["function"]
    return function["name"], json.loads(function["arguments"])


def readings(text, intents, **options):
    results = hassil.recognize_all(text, intents, **options)
    return [(found.intent.name, {name: slot.value for name, slot in found.entities.items()}) for found in results]


@pytest.fixture
def house(tmp_path):
    (folder := tmp_path / "custom_sentences/en").mkdir(parents=True)
    (folder / "sentences.yaml").write_text(SENTENCES)
    (folder / "_common.yml").write_text(LISTS)
    return folder


def test_hassil_reads_each_sentence_back_to_its_call(house, tmp_path):
    rows, intents = expand(tmp_path, house.parent), hassil.Intents.from_files(house.iterdir())
    assert collections.Counter(row["intent"] for row in rows) == {"HassTurnOn": 100, "Play": 100}
    for row in rows:
        found = readings(row["text"], intents, intent_context={"area": "here"}, language="en")
        spoken = [(name, {key: value for key, value in slots.items() if key != "area"}) for name, slots in found]
        assert call(row) in spoken
        assert row["messages"][0] == {"role": "user", "content": row["text"]}
    texts = {row["text"] for row in rows}
    assert {"turn on desk lamp", "the reading lamp turn on", "open blinds please", "please open blinds"} <= texts


def test_an_intent_is_a_tool_with_enums_and_numbers(house, tmp_path):
    turn_on, play = (tool["function"] for tool in expand(tmp_path, *sorted(house.iterdir()), count=2)[0]["tools"])
    assert turn_on["description"] == "Turn something on."
    assert turn_on["parameters"]["required"] == ["name", "domain"]
    assert turn_on["parameters"]["properties"] == {
        "name": {"type": "string", "enum": ["Desk Lamp", "Blinds"]},
        "domain": {"type": "string", "enum": ["light", "cover"]},
        "position": {"type": "integer", "minimum": 1, "maximum": 3},
    }
    assert play["parameters"]["properties"] == {
        "album": {"type": "string"},
        "volume": {"type": "integer", "minimum": 0, "maximum": 10},
    }


def test_draws_are_seeded_and_optional_slots_come_half_the_time(tmp_path):
    lists = {"many": {"range": {"from": 1, "to": 5000}}, "few": {"values": ["x"]}}
    file = written(tmp_path, "go [{many}|{few}] (a|b|c)" + " [very]" * 40, lists=lists)
    rows = expand(tmp_path, file, count=600)
    assert rows == expand(tmp_path, file, count=600) != expand(tmp_path, file, count=600, flags=["--seed", "1"])
    shares = collections.Counter(next(iter(call(row)[1]), None) for row in rows)
    assert shares == pytest.approx({None: 300, "many": 150, "few": 150}, abs=40)
    assert all(call(row)[1] for row in expand(tmp_path, file, flags=["--optional_share", "1"]))


@pytest.mark.parametrize(
    ("language", "entry", "wanted"),
    [
        (
            "en",
            {"range": {"from": 21, "to": 21, "fractions": "halves"}},
            {"21": 21, "twenty one": 21, "21.5": 21.5, "twenty one point five": 21.5},
        ),
        ("de", {"range": {"from": 21, "to": 21, "digits": False}}, {"einundzwanzig": 21}),
        ("qq", {"range": {"from": 2, "to": 2}}, {"2": 2}),
        ("en", {"range": {"from": -2, "to": -2, "words": False}}, {"-2": -2}),
        (
            "en",
            {"values": [7, "Mr. Coffee", "(a|b)", {"in": "no", "out": False}]},
            {"7": 7, "Mr. Coffee": "Mr. Coffee", "a": "a", "b": "b", "no": False},
        ),
    ],
)
def test_values_are_said_and_meant_as_written(language, entry, wanted, tmp_path):
    rows = expand(tmp_path, written(tmp_path, "{x}", lists={"x": entry}, language=language), count=1500)
    assert {row["text"]: repr(call(row)[1]["x"]) for row in rows} == {text: repr(x) for text, x in wanted.items()}


WORDS = st.sampled_from(["go", "up", "now", "{colour}", "{size}", "{colour:trim}", "<rule>"])
TEMPLATES = st.recursive(
    WORDS,
    lambda inner: st.builds(
        str.format, st.sampled_from(["{} {}", "({}|{})", "({};{})", "[{}] {}", "go [{}|{}]"]), inner, inner
    ),
    max_leaves=6,
)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(TEMPLATES)
def test_any_template_gives_calls_that_hassil_and_the_schema_agree_with(tmp_path_factory, template):
    folder = tmp_path_factory.mktemp("drawn")
    lists = {"colour": {"values": ["red", {"in": "navy", "out": "blue"}]}, "size": {"range": {"from": 1, "to": 30}}}
    file = written(folder, template, lists=lists, expansion_rules={"rule": "(left|far right)"})
    try:
        rows = expand(folder, file, count=8)
    except InputError as error:
        assert "a slot twice" in str(error) and max(map(template.count, ["{colour}", "{size}", ":trim}"])) > 1
        return
    for row in rows:
        assert call(row) in readings(row["text"], hassil.Intents.from_files([file]), language="en")
        schema = row["tools"][0]["function"]["parameters"]
        assert set(schema["required"]) <= set(call(row)[1]) <= set(schema["properties"])


@pytest.mark.parametrize(
    ("sentence", "sections", "message"),
    [
        ("go to {area}", {}, "the list 'area' has no values"),
        ("go [to {room}]", {"lists": {"room": {"values": []}}}, "The list 'room' has no values"),
        ("play {song}", {"lists": {"song": {"wildcard": True}}}, "the wildcard 'song' has no `examples`"),
        ("turn {state}", {"lists": {"state": {"values": [True, False]}}}, "Put quotes around true, false"),
        ({"area": None}, {}, "a template that begins with {"),
        ("<gret> you", {"expansion_rules": {"greet": "hi"}}, "Did you mean 'greet'"),
        ("<a>", {"expansion_rules": {"a": "x [<b>]", "b": "<a>"}}, "<a> refers to itself"),
        (
            "<r0>",
            {"expansion_rules": {f"r{n}": f"<r{n + 1}> <r{n + 1}>" for n in range(40)} | {"r40": "x"}},
            "over 1000 parts",
        ),
        ("turn (on|off", {}, "Check the brackets"),
        ("turn [on", {}, "Check the brackets"),
        ("turn on]", {}, "brackets|no partner"),
        ("{n}", {"lists": {"n": {"range": {"from": 5, "to": 1}}}}, "needs a range of whole numbers"),
        ("{n}", {"lists": {"n": {"range": {"from": 0.5, "to": 3}}}}, "needs a range of whole numbers"),
        ("{n}", {"lists": {"n": {"range": {"from": 0, "to": 10**30}}}}, "over 100000 numbers"),
        ("{1..2:n} to {1..2:n}", {}, "filling a slot twice"),
        ("go", {"intents": {}}, "no `intents`"),
        ("go", {"intents": {"act": {"sentences": ["go"]}}}, "'act' needs `data`"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_output(sentence, sections, message, tmp_path):
    with pytest.raises(InputError, match=message):
        expand(tmp_path, written(tmp_path, sentence, **sections))
    assert [path.name for path in tmp_path.iterdir()] == ["intents.yaml"]


def test_mixed_languages_and_a_used_output_are_refused(house, tmp_path):
    with pytest.raises(InputError, match="mix the languages de and en"):
        expand(tmp_path, house, written(tmp_path, "los", language="de"))
    expand(tmp_path, house)
    with pytest.raises(InputError, match="never overwritten"):
        prepare.main(["expand", "--input", str(house), "--output", str(tmp_path / "rows-0.jsonl")])


def test_a_sentence_with_two_meanings_is_left_out_and_listed(tmp_path):
    intents = {name: {"data": [{"sentences": ["stop", name]}]} for name in ("pause", "cancel")}
    rows = expand(tmp_path, written(tmp_path, "", intents=intents))
    assert {(row["text"], row["intent"]) for row in rows} == {("pause", "pause"), ("cancel", "cancel")}
    assert [row["text"] for row in read_rows(tmp_path / "rows-0.skipped.jsonl")] == ["stop"]
    with pytest.raises(InputError, match="'stop' means both"):
        expand(tmp_path, written(tmp_path, "", intents={name: {"data": [{"sentences": ["stop"]}]} for name in "ab"}))


@pytest.mark.parametrize(
    ("typed", "meant"),
    [(typed, typed) for typed in ("6:45", "007", "off", "No", "1.10", "0x1F", "1_000", "+44", "1e3", "2024-05-06", "=")]
    + [("7", 7), ("-2.5", -2.5), ("1.0", 1.0)],
)
def test_an_unquoted_value_is_said_and_meant_as_typed(typed, meant, tmp_path):
    (tmp_path / "typed.yaml").write_text(
        "intents: {act: {data: [{sentences: ['{a} {b} {c}'], slots: {on: TYPED, off: false}}]}}\n"
        "lists:\n  a: [TYPED]\n  b: [{in: it, out: TYPED}]\n  c: {range: {from: 2, to: 2, words: no}}".replace(
            "TYPED", typed
        )
    )
    (row,) = expand(tmp_path, tmp_path / "typed.yaml", count=1)
    assert row["text"] == f"{typed} it 2"
    assert repr(call(row)[1]) == repr({"a": meant, "b": meant, "c": 2, "on": meant, "off": False})


def test_the_example_is_unambiguous_and_matches_none_of_its_reworded_requests(tmp_path):
    intents = hassil.Intents.from_files([HOME / "intents.yaml"])
    assert all(call(row) in readings(row["text"], intents, language="en") for row in expand(tmp_path, HOME, count=60))
    assert not list(tmp_path.glob("*.skipped.jsonl"))
    reworded = read_rows(HOME / "reworded.jsonl")
    assert len(reworded) == 50 and not any(readings(row["text"], intents, language="en") for row in reworded)


def test_the_coffee_menu_gives_the_tool_that_its_recordings_are_labelled_with(shared, tmp_path):
    (row,) = expand(tmp_path, shared / "speech/barista/intents.yaml", count=1)
    wanted = read_rows(shared / "speech/barista/sentences.jsonl")[0]["tools"][0]["function"]["parameters"]
    assert row["tools"][0]["function"]["parameters"] == wanted
