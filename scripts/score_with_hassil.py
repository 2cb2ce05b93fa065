"""Scores Whisper followed by Home Assistant's matcher, hassil, on the transcripts that `evaluate` kept as hints."""

import argparse
import collections
import json
from pathlib import Path
from typing import Any

import hassil

from ultravox.preparing.templates.files import TemplateFiles


def read_rows(path: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def matched(text: str, intents: hassil.Intents, tools: list[str], new_name: str | None) -> list[dict[str, Any]]:
    """As Home Assistant matches: among all its intents, and a device's name before an area's."""
    lists = {name: intents.slot_lists.get(name, hassil.TextSlotList(name, [])) for name in ("name", "area", "floor")}
    if new_name:
        added = hassil.TextSlotList.from_tuples([(new_name, new_name, {"domain": "light"})], allow_template=False)
        lists["name"] = hassil.TextSlotList("name", [*lists["name"].values, *added.values])  # type: ignore[attr-defined]
    found = hassil.recognize_best(text, intents, lists, best_slot_name="name", language=intents.language)
    if not found or found.intent.name not in tools:
        return []
    values = {name: slot.value for name, slot in found.entities.items()}
    arguments = {name: value.strip(" .,!?") if isinstance(value, str) else value for name, value in values.items()}
    inferred = {"domain": found.intent_data.inferred_domain} if found.intent_data.inferred_domain else {}
    return [{"name": found.intent.name, "arguments": inferred | arguments}]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", help="The rows, with `kind`. A row's `new_name` is added to the list of lights.")
    parser.add_argument("predictions", help="The predictions.jsonl of a model with hints, on those rows alone.")
    parser.add_argument("--input", nargs="+", required=True, help="As for `prepare expand`.")
    parser.add_argument("--intents", nargs="+", required=True, help="A match of any other intent is no call.")
    args = parser.parse_args()
    intents = hassil.Intents.from_dict(TemplateFiles(args.input, None).content)
    counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for row, line in zip(read_rows(args.manifest), read_rows(args.predictions), strict=True):
        calls = matched(line["hint"], intents, args.intents, row.get("new_name")) if line["hint"] else []
        wanted = json.loads(line["reference"] or "[]")
        is_right = json.loads(json.dumps(calls).lower()) == json.loads(json.dumps(wanted).lower())
        counts[row["kind"]]["right" if is_right else "wrong call" if calls else "no call"] += 1
    for kind, own in counts.items():
        print(kind, dict(own))


if __name__ == "__main__":
    main()
