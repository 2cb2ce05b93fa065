"""Sentence templates with their rules and lists filled in. A part can draw its words, and knows its slots."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ultravox.model.input_errors import InputError

MAX_PIECES = 1000


@dataclass
class Draw:
    """One sentence in the making. `arguments` are in the order in which they are spoken."""

    rng: random.Random
    optional_share: float
    arguments: list[tuple[str, Any]] = field(default_factory=list)
    pieces: int = 0


@dataclass(frozen=True, eq=False)
class Slot:
    """An argument, and the values that one list gives it. None means the spoken words, which are free text."""

    name: str
    meanings: list[Any]
    is_range: bool = False


@dataclass(frozen=True)
class Part:
    """`slots` are all that it may fill, and `always` names those that it fills in every sentence."""

    draw: Callable[[Draw], str]
    slots: tuple[Slot, ...] = ()
    always: frozenset[str] = frozenset()


def _slots_in(parts: list[Part]) -> tuple[Slot, ...]:
    return tuple(dict.fromkeys(slot for part in parts for slot in part.slots))


def words(text: str) -> Part:
    return Part(lambda _: text)


def series(parts: list[Part], any_order: bool = False) -> Part:
    def draw_all(draw: Draw) -> str:
        draw.pieces += len(parts)
        if draw.pieces > MAX_PIECES:
            raise InputError(f"A sentence has over {MAX_PIECES} parts. Check for rules that repeat one another.")
        return "".join(part.draw(draw) for part in (draw.rng.sample(parts, len(parts)) if any_order else parts))

    return Part(draw_all, _slots_in(parts), frozenset(name for part in parts for name in part.always))


def choice(parts: list[Part], optional: bool = False) -> Part:
    def draw_one(draw: Draw) -> str:
        return "" if optional and draw.rng.random() >= draw.optional_share else draw.rng.choice(parts).draw(draw)

    always = frozenset() if optional else frozenset.intersection(*(part.always for part in parts))
    return Part(draw_one, _slots_in(parts), always)


def argument(slot: Slot, sayings: list[Part]) -> Part:
    """`sayings` has a way to say each of the slot's meanings."""
    values, spoken = list(zip(sayings, slot.meanings, strict=True)), choice(sayings)

    def draw_value(draw: Draw) -> str:
        said, meant = draw.rng.choice(values)
        text = said.draw(draw)
        draw.arguments.append((slot.name, " ".join(text.split()) if meant is None else meant))
        return text

    return Part(draw_value, (slot, *spoken.slots), spoken.always | {slot.name})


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
            text = series([words(text), choice(self.fillers, optional=True)], any_order=True).draw(draw)
        return " ".join(text.split())


@dataclass
class Intent:
    name: str
    description: str | None
    templates: list[Template]
