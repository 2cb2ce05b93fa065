"""Draws orders, in which intents, shapes of call, sentences and values take turns, and varies their values."""

from dataclasses import dataclass, replace
from typing import Any

from ultravox.model.input_errors import InputError
from ultravox.preparing.templates.grammar import Dealer, Draw, Intent, Said, Template

_TRIES = 200
# Home Assistant's argument for an order that is to be carried out later.
_LATER_ORDER = "conversation_command"


@dataclass(frozen=True)
class Order:
    """A sentence and its call. `made_up` is an argument whose value is in no list."""

    text: str
    intent: Intent
    arguments: dict[str, Any]
    spoken: list[Said]
    made_up: str | None = None

    @property
    def is_for_later(self) -> bool:
        return _LATER_ORDER in self.arguments

    @property
    def replaceable(self) -> list[Said]:
        return [said for said in self.spoken if said.slot.name != _LATER_ORDER and self.text.count(said.text) == 1]

    def with_value(self, said: Said, text: str, meant: Any) -> "Order":
        spoken = [replace(one, text=text, meant=meant) if one is said else one for one in self.spoken]
        arguments = self.arguments | {said.slot.name: meant}
        return replace(self, text=self.text.replace(said.text, text), arguments=arguments, spoken=spoken)


class OrderDrawer:
    def __init__(self, intents: list[Intent], rng: Dealer, optional_share: float) -> None:
        self._intents, self._rng, self._optional_share = intents, rng, optional_share
        self._shapes = [(intent, shape) for intent in intents for shape in intent.shapes]
        slots = {slot.key: slot for intent in intents for one in intent.templates for slot in one.sentence.slots}
        self.names = sorted({str(meant) for slot in slots.values() if slot.holds_names for meant in slot.meanings})

    def _says_another_name(self, text: str, spoken: list[Said]) -> bool:
        """As "the {area} lamp" may, where a device is called Bedroom Lamp. Home Assistant would take the device."""
        said, text = [one.text.casefold() for one in spoken if one.slot.holds_names], text.casefold()
        others = [name for name in map(str.casefold, self.names) if name in text and name not in said]
        return any(own in name for name in others for own in said)

    def _sentence(self, intent: Intent, template: Template) -> Order:
        """A template may offer one slot in two places, as in "[{area}] lights [in {area}]". A sentence uses one."""
        found = None
        for _ in range(_TRIES):
            draw = Draw(self._rng, self._optional_share)
            text = " ".join(template.sentence.draw(draw).split())
            arguments = {said.slot.name: said.meant for said in draw.spoken}
            if text and len(arguments) == len(draw.spoken):
                fixed = {name: value for name, value in template.fixed.items() if name not in arguments}
                found = Order(text, intent, arguments | fixed, draw.spoken)
                if not self._says_another_name(text, draw.spoken):
                    break
        if found is None:
            raise InputError(
                f"{template.place} keeps coming out empty, or filling a slot twice. To use one list for two "
                "arguments, name them, as in {city:origin} and {city:destination}."
            )
        return found

    def _of_shape(self, intent: Intent, shape: list[Template]) -> Order:
        order = self._sentence(intent, self._rng.deal(id(shape), shape))
        later = next((said for said in order.spoken if said.slot.name == _LATER_ORDER), None)
        if later and order.text.count(later.text) == 1 and self._rng.random() < 0.7:
            other, templates = self._rng.choice(self._shapes)
            inner = self._sentence(other, self._rng.choice(templates))
            # How a number is written would be part of the label, and is Whisper's choice.
            if not (inner.is_for_later or any(said.slot.is_range for said in inner.spoken)):
                return order.with_value(later, inner.text, inner.text.lower())
        return order

    def by_intent(self, deck: str = "") -> Order:
        # A new order each round, or `speak`, whose voices take turns too, would give each intent one voice.
        intent = self._rng.deal((id(self), deck), self._intents)
        return self._of_shape(intent, self._rng.deal(intent, intent.shapes))

    def by_shape(self) -> Order:
        """For rows that hold more than an order. Intents with more to learn come more often, and long orders less."""
        order = self._of_shape(*self._rng.deal(id(self), self._shapes))
        is_long = order.is_for_later or len(order.spoken) > 2 or sum(said.slot.is_range for said in order.spoken) > 1
        return self._of_shape(*self._rng.deal(id(self), self._shapes)) if is_long else order

    def another_value(self, order: Order, said: Said) -> tuple[str, Order] | None:
        """The words for another value of the list, and the order with those."""
        for _ in range(3):
            said.part.draw(draw := Draw(self._rng, self._optional_share))
            other = order.with_value(said, (new := draw.spoken[-1]).text, new.meant)
            if new.meant != said.meant and not self._says_another_name(other.text, other.spoken):
                return new.text, other
        return None
