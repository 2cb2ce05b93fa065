"""The rows of `expand` that are more than an order, and Home Assistant's published templates."""

import collections
import json

import jsonschema
import pytest
import yaml

from tests.chat_templates import calls_in
from tests.recordings import read_rows
from ultravox import api
from ultravox.model.input_errors import InputError
from ultravox.preparing.settings import KINDS

CHECKOUT = {
    "intents.yaml": {
        "TurnOn": {
            "description": "Turns on.",
            "slot_combinations": {"named": {"name_domain_groups": {"all": ["light"]}}},
        }
    },
    "lists/numbers.yaml": {"lists": {"minutes": {"range": {"from": 1, "to": 100}}, "song": {"wildcard": True}}},
    "rules/en/common.yaml": {"language": "en", "expansion_rules": {"place": "({area}|{floor})"}},
    "sentences/en/_common.yaml": {"language": "en", "skip_words": ["please"]},
    "sentences/en/TurnOn/named.yaml": {
        "data": [
            {"sentences": ["turn on the {name}"], "name_domains": "all"},
            {"sentences": ["open the {name}", "lift the {name}"], "name_domains": ["valve"]},
        ]
    },
    "sentences/en/TurnOn/placed.yaml": {
        "data": [{"sentences": ["turn on the <place> lamp"], "inferred_domain": "light"}]
    },
    "sentences/en/Timer/minutes.yaml": {"data": [{"sentences": ["set a timer for {minutes} minutes"]}]},
    "sentences/en/State/named.yaml": {"data": [{"sentences": ["is the {name} on", "turn on the {name}"]}]},
    "sentences/en/Play/song.yaml": {"data": [{"sentences": ["play {song}"]}]},
    "sentences/de/TurnOn/named.yaml": {"data": [{"sentences": ["schalte {name} ein"]}]},
}
NAMES = [{"in": name, "out": name, "context": {"domain": "light"}} for name in ("Den Lamp", "Glow Strip")]
HOME = {
    "lists": {"area": ["Den", "Loft"], "name": {"values": [*NAMES, {"in": "Vault", "context": {"domain": "lock"}}]}}
}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(content) if name.endswith(".json") else yaml.safe_dump(content))
    return str(folder)


def expand(folder, *sources, **keys):
    output = folder / f"rows-{len(list(folder.glob('*.jsonl')))}.jsonl"
    return read_rows(api.expand(input=list(map(str, sources)), output=str(output), **keys))


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return [write(tmp_path_factory.mktemp("input"), files) for files in (CHECKOUT, {"home.yaml": HOME})]


@pytest.fixture(scope="module")
def by_kind(sources, tmp_path_factory):
    found = collections.defaultdict(list)
    for row in expand(
        tmp_path_factory.mktemp("rows"), *sources, language="en", intents=["TurnOn", "Timer"], count=1000
    ):
        found[row["kind"]].append(row)
    return found


def calls_of(row):
    return calls_in(row["messages"][-1]) if row["intent"] else []


def test_every_kind_is_made_and_each_call_fits_its_rows_tools(by_kind):
    assert {kind: len(rows) for kind, rows in by_kind.items()} == {kind: 10 * weight for kind, weight in KINDS.items()}
    for row in (row for rows in by_kind.values() for row in rows):
        schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in row["tools"]}
        assert list(schemas) == ["TurnOn", "Timer"] and row["text"] == row["messages"][-2]["content"]
        for name, arguments in calls_of(row):
            jsonschema.Draft202012Validator(schemas[name]).validate(arguments)


def test_intents_shapes_and_values_take_turns_and_a_devices_name_is_never_read_as_a_room(by_kind):
    made = collections.Counter(json.dumps(calls_of(row)[0][1]) for row in by_kind["order"] if row["intent"] == "TurnOn")
    assert made.keys() == {'{"name": "Den Lamp"}', '{"name": "Glow Strip"}', '{"area": "Loft", "domain": "light"}'}
    assert made.total() == 135 and sorted(made.values()) == pytest.approx([34, 34, 67], abs=2)
    assert by_kind["order"][0]["tools"][0]["function"]["description"] == "Turns on."


def test_numbers_are_mostly_small_or_round_and_in_digits(by_kind):
    timers = [(row["text"], calls_of(row)[0][1]["minutes"]) for row in by_kind["order"] if row["intent"] == "Timer"]
    assert sum(number <= 10 or number % 5 == 0 for _, number in timers) > 0.45 * len(timers)
    assert 0.6 < sum(str(number) in text for text, number in timers) / len(timers) < 0.95


def test_rows_that_need_no_call_are_never_orders(by_kind):
    silent = {kind: by_kind[kind] for kind in ("talk", "near_miss", "other_intent", "unknown_name")}
    assert all(row["messages"][-1] == {"role": "assistant", "content": ""} for rows in silent.values() for row in rows)
    texts = {kind: {row["text"].replace("please", "").strip() for row in rows} for kind, rows in silent.items()}
    assert {text.split()[0] for text in texts["other_intent"]} == {"is", "play", "turn"}
    assert {text for text in texts["other_intent"] if text.startswith("turn")} == {"turn on the Vault"}
    assert any(text.startswith(("do not turn on the", "don't turn on the")) for text in texts["near_miss"])
    assert any(" turned on the " in text for text in texts["near_miss"]) and len(texts["talk"]) > 140


def test_made_up_names_are_listed_only_where_they_are_called(by_kind):
    usual = by_kind["order"][0]["tools"]
    assert all(row["tools"] == usual for row in by_kind["unknown_name"])
    names = [next(iter(calls_of(row)[0][1].values())) for row in by_kind["new_name"]]
    assert all(
        name in row["text"] and row["tools"] != usual for name, row in zip(names, by_kind["new_name"], strict=True)
    )
    assert len(set(names)) > 90


def test_two_orders_get_two_calls_and_a_result_gets_none(by_kind):
    assert all(len(calls_of(row)) == 2 and calls_of(row)[0] != calls_of(row)[1] for row in by_kind["two"])
    assert any(row["text"].count("turn on") == 1 and row["intent"] == "TurnOn TurnOn" for row in by_kind["two"])
    roles = {" ".join(turn["role"] for turn in row["messages"][1:-2]) for row in by_kind["dialogue"]}
    assert roles == {"assistant tool assistant", "assistant tool", "assistant"}
    assert not any(row["messages"][3].get("tool_calls") for row in by_kind["dialogue"] if len(row["messages"]) > 4)
    assert any(row["intent"] and not {"turn", "timer"} & set(row["text"].split()) for row in by_kind["dialogue"])


def test_what_the_household_cannot_fill_is_counted_and_rare_values_are_named(sources, tmp_path, log):
    expand(tmp_path, *sources, language="en", count=12)
    assert "Left out 3 of 8 sentence templates" in log.text and "2 as no value of the list 'name' has the" in log.text
    assert "Play get(s) no tool" in log.text and "name 'Glow Strip' (" in log.text
    with pytest.raises(InputError, match=r"No sentence of Play can be filled.*'song' has no `examples`"):
        expand(tmp_path, *sources, language="en", intents=["Play"])


def test_a_language_without_wording_says_so_and_takes_the_users(sources, tmp_path, log):
    rows = expand(tmp_path, *sources, language="de", count=60)
    assert {row["kind"] for row in rows} == {"order", "new_name", "dialogue", "unknown_name"}
    assert "no wording in the language 'de' for rows of the kinds aside, two, talk, near_miss" in log.text
    own = {"wording": {"talk": ["guten Tag"], "near_miss": ["niemals {order}"], "two": ["{first} und {second}"]}}
    rows = expand(tmp_path, *sources, write(tmp_path / "own", {"w.yaml": own | {"language": "de"}}), count=60)
    assert {row["text"].split()[0] for row in rows if row["kind"] in ("talk", "near_miss")} == {"guten", "niemals"}
    assert any(" und schalte " in row["text"] for row in rows)


def test_the_packaged_json_is_read_by_language(sources, tmp_path):
    def packaged(language, sentence):
        block = {"sentences": [sentence], "requires_context": {"domain": ["lock"]}, "metadata": {"a": 1}}
        return {"language": language, "intents": {"Lock": {"data": [block]}}}

    files = {"data/en.json": packaged("en", "lock {name}"), "data/pt-BR.json": packaged("pt-BR", "tranque {name}")}
    package = write(tmp_path / "package", files)
    for source, keys in ((package, {"language": "pt_br"}), (f"{package}/data/pt-BR.json", {})):
        assert expand(tmp_path, source, sources[1], count=1, kinds={"order": 1}, **keys)[0]["text"] == "tranque Vault"
    with pytest.raises(InputError, match="Choose one with --language: en, pt-br"):
        expand(tmp_path, package, sources[1])


def test_every_problem_is_reported_at_once_and_no_file_is_dropped_in_silence(sources, tmp_path):
    broken = {"intents": {"A": {"data": [{"sentences": ["go (on", "go <far>", "go {rom}"]}]}}, "wording": {"tlak": []}}
    own = write(tmp_path / "own", {"a.yaml": broken, "b.yaml": {"intens": {}}})
    with pytest.raises(InputError) as refusal:
        expand(tmp_path, own, f"{sources[0]}/sentences/en/Play", intents=["A", "B"])
    causes = ("7 problems", "brackets", "<far>", "'rom'", "Did you mean 'talk'", "b.yaml has no", "no intent 'B'")
    assert [
        cause for cause in (*causes, "song.yaml has sentences and no intent") if cause not in str(refusal.value)
    ] == []


def test_home_assistants_own_templates_give_every_chosen_intent(shared, tmp_path, log):
    intents = ["HassTurnOn", "HassLightSet", "HassStartTimer"]
    rows = expand(tmp_path, shared / "home/templates", shared / "home/home.yaml", intents=intents, count=100)
    assert {row["intent"] for row in rows if row["kind"] == "order"} == set(intents)
    assert {row["kind"] for row in rows} == set(KINDS) and "fault" not in log.text
