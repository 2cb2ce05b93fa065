"""Sentence templates with their rules and lists filled in. A part can draw its words, and knows its slots."""

import functools
import random
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ultravox.model.input_errors import InputError

MAX_PIECES = 1000
Item = TypeVar("Item")


class Dealer(random.Random):
    """Also deals from shuffled decks, so that every choice comes up before any does again."""

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self._decks: dict[Hashable, list[int]] = {}

    def deal(self, deck: Hashable, items: Sequence[Item]) -> Item:
        if not self._decks.get(deck):
            self._decks[deck] = self.sample(range(len(items)), len(items))
        return items[self._decks[deck].pop()]


@dataclass(frozen=True, eq=False)
class Slot:
    """An argument, and the values that one list gives it. None means the spoken words, which are free text."""

    name: str
    meanings: list[Any]
    is_range: bool = False
    holds_names: bool = False

    @functools.cached_property
    def key(self) -> str:
        """The same for one list in different templates."""
        return repr((self.name, self.meanings))


@dataclass(frozen=True)
class Said:
    """An argument as it was spoken. `part` draws it again."""

    slot: Slot
    text: str
    meant: Any
    part: "Part"


@dataclass
class Draw:
    """One sentence in the making. `spoken` is in the sentence's order. `given` fills the gaps of a wording."""

    rng: Dealer
    optional_share: float
    given: Mapping[str, Callable[[], str]] = field(default_factory=dict)
    spoken: list[Said] = field(default_factory=list)
    pieces: int = 0


@dataclass(frozen=True)
class Part:
    """`slots` are all that it may fill, and `always` names those that it fills in every sentence.

    One that `lacks` something, such as a device of the right kind, cannot be drawn.
    """

    draw: Callable[[Draw], str]
    slots: tuple[Slot, ...] = ()
    always: frozenset[str] = frozenset()
    lacks: str = ""


def _slots_in(parts: list[Part]) -> tuple[Slot, ...]:
    return tuple(dict.fromkeys(slot for part in parts for slot in part.slots))


def words(text: str) -> Part:
    return Part(lambda _: text)


def gap(name: str) -> Part:
    return Part(lambda draw: draw.given[name]())


def lacking(reason: str) -> Part:
    return Part(lambda _: "", lacks=reason)


def series(parts: list[Part], any_order: bool = False) -> Part:
    def draw_all(draw: Draw) -> str:
        draw.pieces += len(parts)
        if draw.pieces > MAX_PIECES:
            raise InputError(f"A sentence has over {MAX_PIECES} parts. Check for rules that repeat one another.")
        return "".join(part.draw(draw) for part in (draw.rng.sample(parts, len(parts)) if any_order else parts))

    whole = Part(draw_all, _slots_in(parts), frozenset(name for part in parts for name in part.always))
    return next((part for part in parts if part.lacks), whole)


def choice(parts: list[Part], optional: bool = False) -> Part:
    if not (usable := [part for part in parts if not part.lacks]):
        return words("") if optional else parts[0]

    def draw_one(draw: Draw) -> str:
        return "" if optional and draw.rng.random() >= draw.optional_share else draw.rng.choice(usable).draw(draw)

    always = frozenset() if optional else frozenset.intersection(*(part.always for part in usable))
    return Part(draw_one, _slots_in(usable), always)


def argument(slot: Slot, sayings: list[Part], summed_weights: list[float] | None = None) -> Part:
    """`sayings` has a way to say each of the slot's meanings. Without weights, they take turns."""
    values, spoken = list(zip(sayings, slot.meanings, strict=True)), choice(sayings)

    def draw_value(draw: Draw) -> str:
        rng = draw.rng
        said, meant = (
            rng.choices(values, cum_weights=summed_weights)[0] if summed_weights else rng.deal(slot.key, values)
        )
        plain = " ".join((text := said.draw(draw)).split())
        draw.spoken.append(Said(slot, plain, plain if meant is None else meant, part))
        return text

    part = Part(draw_value, (slot, *spoken.slots), spoken.always | {slot.name})
    return part


@dataclass
class Template:
    """`place` names it in messages. `fixed` are arguments that it gives without their being spoken."""

    place: str
    sentence: Part
    fixed: dict[str, Any]

    @property
    def shape(self) -> str:
        """The same for templates whose calls have the same arguments, from the same lists."""
        return repr((sorted({slot.key for slot in self.sentence.slots}), self.fixed))


@dataclass(eq=False)
class Intent:
    name: str
    description: str | None
    templates: list[Template]

    @functools.cached_property
    def shapes(self) -> list[list[Template]]:
        found: dict[str, list[Template]] = {}
        for template in self.templates:
            found.setdefault(template.shape, []).append(template)
        return list(found.values())
