"""Scores tool calls, and names the arguments that were wrong, missing or invented."""

import collections
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from ultravox.evaluation.metrics.estimates import Answer, Measurement
from ultravox.evaluation.metrics.match_metrics import canonical, json_values
from ultravox.model.input_errors import require

_KINDS = ("wrong", "missing", "invented")
_LIMITS = (0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99)


@dataclasses.dataclass(frozen=True)
class Call:
    """Each argument's value is canonical JSON text."""

    name: str
    arguments: dict[str, str]


@dataclasses.dataclass(frozen=True)
class Fault:
    """Of an argument, or with no `argument` of a whole call."""

    kind: str
    tool: str
    argument: str | None = None
    wanted: str = ""
    given: str = ""

    @property
    def subject(self) -> str:
        return self.tool if self.argument is None else f"{self.tool}.{self.argument}"

    def __str__(self) -> str:
        if self.argument is None:
            return f"{self.kind} call of {self.tool}"
        values = f"{self.given} for {self.wanted}" if self.kind == "wrong" else self.given or self.wanted
        return f"{self.kind} {self.subject}: {values}"


def _calls(value: Any) -> Iterator[Call]:
    if isinstance(value, list):
        yield from (call for item in value for call in _calls(item))
    elif isinstance(value, dict) and isinstance(value.get("name"), str):
        arguments = value.get("arguments", value.get("parameters")) or {}
        if isinstance(arguments, str):  # as OpenAI writes them
            arguments = next(json_values(arguments), arguments)
        named = arguments if isinstance(arguments, dict) else {"": arguments}
        yield Call(value["name"], {key: canonical(item) for key, item in named.items()})
    elif isinstance(value, dict):
        yield from _calls(value.get("function") or value.get("tool_calls"))


def calls_of(message: dict[str, Any]) -> list[Call]:
    return list(_calls(message))


def _calls_in(text: str) -> list[Call]:
    return list(_calls(list(json_values(text))))


def _argument_faults(wanted: Call, given: Call) -> list[Fault]:
    faults = []
    for key in wanted.arguments | given.arguments:
        ours, theirs = wanted.arguments.get(key, ""), given.arguments.get(key, "")
        if ours != theirs:
            kind = "wrong" if ours and theirs else "missing" if ours else "invented"
            faults.append(Fault(kind, wanted.name, key, ours, theirs))
    return faults


def _cost(faults: list[Fault]) -> float:
    """Invented arguments only break ties, so a pairing that recalls everything is found if there is one."""
    return sum(1e-6 if fault.kind == "invented" else 1 for fault in faults)


def faults_between(wanted: list[Call], given: list[Call]) -> list[Fault]:
    """Calls of one tool are paired so that the fewest faults remain."""
    assign, faults = require("scipy.optimize", "Scoring", "scipy").linear_sum_assignment, []
    for name in dict.fromkeys(call.name for call in (*wanted, *given)):
        ours, theirs = ([call for call in calls if call.name == name] for calls in (wanted, given))
        costs = np.array([_cost(_argument_faults(a, b)) for a in ours for b in theirs]).reshape(len(ours), len(theirs))
        faults += [fault for a, b in zip(*assign(costs), strict=True) for fault in _argument_faults(ours[a], theirs[b])]
        faults += [Fault("missing" if len(ours) > len(theirs) else "invented", name)] * abs(len(ours) - len(theirs))
    return faults


def judged_calls(answers: list[Answer]) -> list[tuple[float, bool]]:
    """For each reply in which the model wrote calls, made or withheld: its confidence, and whether they are right."""
    written = ((one, calls_of(one.message) or list(_calls(one.message.get("withheld_calls")))) for one in answers)
    return [
        (answer.message["confidence"], not faults_between(_calls_in(answer.reference), calls))
        for answer, calls in written
        if calls and "confidence" in answer.message
    ]


def _by_limit(answers: list[Answer]) -> list[dict[str, float]]:
    """What each min_confidence would give."""
    calls, points = judged_calls(answers), []
    for limit in _LIMITS if calls else ():
        made = [is_right for confidence, is_right in calls if confidence >= limit]
        counts = {"right": sum(made), "wrong": made.count(False), "withheld": len(calls) - len(made)}
        points.append({"min_confidence": limit, **counts})
    return points


def call_match(name: str, answers: list[Answer], _args: dict[str, Any]) -> Measurement:
    wanted = [_calls_in(answer.reference) for answer in answers]
    # A model may also have been taught to write its calls as JSON in its words.
    given = [calls_of(answer.message) or _calls_in(answer.prediction) for answer in answers]
    faults = [faults_between(*pair) for pair in zip(wanted, given, strict=True)]
    hits = {
        "tool_call_match": [not row for row in faults],
        "argument_recall": [all(one.kind == "invented" and one.argument is not None for one in row) for row in faults],
        "tool_name_match": [all(one.argument is not None for one in row) for row in faults],
        "wrong_calls": [bool(calls and row) for calls, row in zip(given, faults, strict=True)],
        "withheld_calls": [bool(answer.message.get("withheld_calls")) for answer in answers],
    }
    counts: dict[str, dict[str, int]] = collections.defaultdict(lambda: dict.fromkeys(_KINDS, 0))
    for fault in (fault for row in faults for fault in row):
        counts[fault.subject][fault.kind] += 1
    details = {
        "unwanted_calls": sum(bool(theirs) and not ours for ours, theirs in zip(wanted, given, strict=True)),
        "faults": dict(sorted(counts.items(), key=lambda item: -sum(item[1].values()))),
        "by_min_confidence": _by_limit(answers),
        "normalizer": "JSON calls, in any order",
    }
    notices = [[answer.message["notice"]] if "notice" in answer.message else [] for answer in answers]
    return dataclasses.replace(
        Measurement.of_hits(hits[name], details),
        faults=[0 if hit else len(row) for hit, row in zip(hits[name], faults, strict=True)],
        notes=[[*map(str, row), *notice] for row, notice in zip(faults, notices, strict=True)],
        beside={other: Measurement.of_hits(own, {}) for other, own in hits.items() if other != name},
    )
