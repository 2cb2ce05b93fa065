"""Sentence templates with their rules and lists filled in. A part can draw its words, and name its slots."""

import random
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ultravox.model.input_errors import InputError

Schema = dict[str, Any]
MAX_PIECES = 1000
_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}


@dataclass
class Draw:
    """One sentence in the making. `arguments` are in the order in which they are spoken."""

    rng: random.Random
    optional_share: float
    arguments: list[tuple[str, Any]] = field(default_factory=list)
    pieces: int = 0


@dataclass(frozen=True)
class Slots:
    """The schemas of the values that each slot may take, and the slots that every sentence fills."""

    schemas: dict[str, list[Schema]] = field(default_factory=dict)
    always: frozenset[str] = frozenset()

    @staticmethod
    def of(parts: "list[Slots]", all_spoken: bool) -> "Slots":
        schemas: dict[str, list[Schema]] = {}
        for part in parts:
            for name, options in part.schemas.items():
                known = schemas.setdefault(name, [])
                known.extend(option for option in options if option not in known)
        combine = frozenset.union if all_spoken else frozenset.intersection
        return Slots(schemas, combine(*(part.always for part in parts)) if parts else frozenset())


def enum_schemas(values: list[Any]) -> list[Schema]:
    """One for each JSON type among the values."""
    by_type: dict[str, dict[str, Any]] = {}
    for value in values:
        by_type.setdefault(_JSON_TYPES[type(value)], {})[repr(value)] = value
    return [{"type": kind, "enum": list(distinct.values())} for kind, distinct in by_type.items()]


class Part:
    def draw(self, draw: Draw) -> str:
        raise NotImplementedError

    @cached_property
    def slots(self) -> Slots:
        return Slots()


@dataclass
class Words(Part):
    text: str

    def draw(self, draw: Draw) -> str:
        return self.text


@dataclass
class Series(Part):
    parts: list[Part]
    any_order: bool = False

    def draw(self, draw: Draw) -> str:
        draw.pieces += len(self.parts)
        if draw.pieces > MAX_PIECES:
            raise InputError(f"A sentence has over {MAX_PIECES} parts. Check for rules that repeat one another.")
        parts = draw.rng.sample(self.parts, len(self.parts)) if self.any_order else self.parts
        return "".join(part.draw(draw) for part in parts)

    @cached_property
    def slots(self) -> Slots:
        return Slots.of([part.slots for part in self.parts], all_spoken=True)


@dataclass
class Choice(Part):
    parts: list[Part]
    optional: bool = False

    def draw(self, draw: Draw) -> str:
        if self.optional and draw.rng.random() >= draw.optional_share:
            return ""
        return draw.rng.choice(self.parts).draw(draw)

    @cached_property
    def slots(self) -> Slots:
        return Slots.of([part.slots for part in self.parts] + [Slots()] * self.optional, all_spoken=False)


@dataclass
class Slot(Part):
    """`values` pairs what is said with what it means. None means the words themselves, which are free text."""

    name: str
    values: list[tuple[Part, Any]]

    def draw(self, draw: Draw) -> str:
        said, meant = draw.rng.choice(self.values)
        text = said.draw(draw)
        draw.arguments.append((self.name, " ".join(text.split()) if meant is None else meant))
        return text

    def schemas(self) -> list[Schema]:
        meanings = [meant for _, meant in self.values if meant is not None]
        return enum_schemas(meanings) + [{"type": "string"}] * (len(meanings) < len(self.values))

    @cached_property
    def slots(self) -> Slots:
        own = Slots({self.name: self.schemas()}, frozenset([self.name]))
        return Slots.of([own, Choice([said for said, _ in self.values]).slots], all_spoken=True)


@dataclass
class NumberSlot(Slot):
    def schemas(self) -> list[Schema]:
        numbers = [meant for _, meant in self.values]
        kind = "integer" if all(isinstance(number, int) for number in numbers) else "number"
        return [{"type": kind, "minimum": min(numbers), "maximum": max(numbers)}]


@dataclass
class Spelled(Part):
    """A number in words, as the warm start must hear it. `engine` is a unicode-rbnf engine."""

    number: float
    engine: Any

    def draw(self, draw: Draw) -> str:
        return self.engine.format_number(self.number).text.replace("-", " ").replace("\xad", "")


@dataclass
class Template:
    """`place` names it in messages. `fixed` are arguments that it gives without their being spoken."""

    place: str
    sentence: Part
    fixed: dict[str, Any]
    fillers: list[Part]

    def draw(self, draw: Draw) -> str:
        """A filler, such as "please", may come before the sentence or after it."""
        text = self.sentence.draw(draw)
        if self.fillers and text.strip():
            text = Series([Words(text), Choice(self.fillers, optional=True)], any_order=True).draw(draw)
        return " ".join(text.split())

    @property
    def slots(self) -> Slots:
        fixed = Slots({name: enum_schemas([value]) for name, value in self.fixed.items()}, frozenset(self.fixed))
        return Slots.of([self.sentence.slots, fixed], all_spoken=True)


@dataclass
class Intent:
    name: str
    description: str | None
    templates: list[Template]
