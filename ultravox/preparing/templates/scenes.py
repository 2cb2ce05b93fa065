"""Makes each kind of row: orders, and all else that a model must meet before it is safe to connect."""

import functools
import json
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

from ultravox.model.input_errors import InputError
from ultravox.preparing.templates.grammar import Dealer, Draw, Said
from ultravox.preparing.templates.intents import Household
from ultravox.preparing.templates.orders import Order, OrderDrawer

log = logging.getLogger(__name__)

_TRIES = 200
# The section of the wording that a kind cannot do without.
_NEEDED_WORDING = {"aside": "aside", "two": "two", "talk": "talk", "near_miss": "near_miss"}
_RESULTS = ("ok", "done", "OK", "success", "true", "Done.", "error", "{}", '{"success": true}', '{"status": "failed"}')


@dataclass(frozen=True)
class Turn:
    """What the user says, the calls that it means, and the result that each then gets."""

    text: str
    orders: tuple[Order, ...] = ()
    result: str = ""

    @classmethod
    def of(cls, order: Order) -> "Turn":
        return cls(order.text, (order,))


@dataclass(frozen=True)
class Scene:
    """A row. If `answers_result`, the assistant ends its turn after a result, and otherwise the user goes right on."""

    kind: str
    turns: tuple[Turn, ...]
    answers_result: bool = True


class SceneMaker:
    """A method for a kind of row gives None if its draw did not serve."""

    def __init__(self, home: Household, seed: int, optional_share: float) -> None:
        self._home, self._wording, self._optional_share = home, home.wording.sections, optional_share
        self.rng = Dealer(seed)
        self._orders, self._others = (OrderDrawer(one, self.rng, optional_share) for one in (home.chosen, home.others))
        self._is_order = functools.cache(home.is_order)
        self._known = {name.casefold() for name in self._orders.names}
        self._makers: dict[str, Callable[[], Turn | None]] = {
            "order": lambda: Turn.of(self._orders.by_intent()),
            "aside": self._aside,
            "new_name": self._new_name,
            "two": self._two,
            "talk": self._talk,
            "near_miss": self._near_miss,
            "other_intent": self._other_intent,
            "unknown_name": self._unknown_name,
        }

    def possible(self, kinds: list[str]) -> list[str]:
        """Those that these templates and this wording can give."""
        unworded = [kind for kind in kinds if kind in _NEEDED_WORDING and not self._wording[_NEEDED_WORDING[kind]]]
        if unworded:
            log.warning(
                "There is no wording in the language '%s' for rows of the kinds %s, so none are made. A model that "
                "meets no talk makes calls on it. Give your own under `wording`, as docs/commands.md shows.",
                self._home.wording.language,
                ", ".join(unworded),
            )
        return [kind for kind in kinds if kind == "order" or (kind not in unworded and self._scene(kind))]

    def _worded(self, section: str, **gaps: Callable[[], str]) -> str:
        part = self.rng.deal(section, self._wording[section])
        return " ".join(part.draw(Draw(self.rng, 0.5, gaps | {"noun": lambda: self._word("nouns")})).split())

    def _word(self, section: str) -> str:
        """In a language with no such wording, the halves of two of the templates' own words are joined."""
        if self._wording[section]:
            return self._worded(section)
        first, second = (self.rng.choice(self._orders.by_shape().text.split()).lower() for _ in range(2))
        return "".join(filter(str.isalpha, first[: len(first) // 2 + 1] + second[len(second) // 2 :]))

    def _with_filler(self, turn: Turn) -> Turn:
        """A word such as "please" comes with every kind, so that it tells nothing."""
        if not self._home.skip_words or self.rng.random() >= self._optional_share / 2:
            return turn
        filler = self.rng.choice(self._home.skip_words)
        return replace(turn, text=f"{filler} {turn.text}" if self.rng.random() < 0.7 else f"{turn.text} {filler}")

    def _without_call(self, text: str) -> Turn | None:
        return Turn(text) if text and not self._is_order(text) else None

    def _aside(self) -> Turn:
        order = self._orders.by_shape()
        return Turn(self._worded("aside", order=lambda: order.text), (order,))

    def _invented(self, said: Said) -> str:
        """A name in the style of the list's own, which may end as one of those does."""
        ending, way = said.text.split()[1:][-1:], self.rng.random()
        if ending and way < 0.35:
            parts = [self._word("modifiers"), *ending]
        else:
            parts = [self._word("modifiers"), self._word("nouns")][way > 0.7 :]
        name = " ".join(parts)
        return name.lower() if said.text.islower() else " ".join(word[:1].upper() + word[1:] for word in name.split())

    def _renamed(self, order: Order, candidates: list[Said]) -> Order | None:
        if not candidates:
            return None
        # A long list is the likeliest to grow, and a home gains devices more often than rooms.
        said = self.rng.choices(candidates, [3 if one.slot.name == "name" else 1 for one in candidates])[0]
        name = self._invented(said)
        if not name or any(f" {known} " in f" {name.casefold()} " for known in self._known):
            return None
        return replace(order.with_value(said, name, name), made_up=said.slot.name)

    def _new_name(self) -> Turn | None:
        """Only a value that is said as it is written can be copied."""
        order = self._orders.by_shape() if self.rng.random() < 0.7 else self._orders.by_intent("new_name")
        copied = [said for said in order.replaceable if said.text.casefold() == str(said.meant).casefold()]
        texts = [said for said in copied if isinstance(said.meant, str) and len(said.text.split()) <= 3]
        names = [said for said in texts if said.slot.holds_names or None in said.slot.meanings]
        if names and all(said.slot.name in ("area", "floor") for said in names) and self.rng.random() < 0.7:
            return None
        renamed = self._renamed(order, names if names or self._known else texts)
        return Turn.of(renamed) if renamed else None

    def _unknown_name(self) -> Turn | None:
        """The tools' values keep their capitals in a hint, by which a model can tell that this is not among them."""
        order = self._orders.by_shape()
        renamed = self._renamed(
            order, [one for one in order.replaceable if one.slot.holds_names and one.text.istitle()]
        )
        return self._without_call(renamed.text) if renamed else None

    def _two(self) -> Turn | None:
        first = self._orders.by_shape()
        names = [said for said in first.replaceable if said.slot.holds_names]
        if len(names) == 1 and not first.is_for_later and self._wording["both"] and self.rng.random() < 0.25:
            if not (other := self._orders.another_value(first, said := names[0])):
                return None
            both = self._worded("both", first=lambda: said.text, second=lambda: other[0])
            return Turn(first.text.replace(said.text, both), (first, other[1]))
        second = self._orders.by_shape() if self.rng.random() < 0.6 else self._orders.by_intent("two")
        first, second = self.rng.sample([first, second], 2)
        text = self._worded("two", first=lambda: first.text, second=lambda: second.text)
        is_repeated = (first.intent, first.arguments) == (second.intent, second.arguments)
        # An order for later could hold the other one too.
        return None if is_repeated or first.is_for_later or second.is_for_later else Turn(text, (first, second))

    def _talk(self) -> Turn | None:
        return self._without_call(self._worded("talk"))

    def _near_miss(self) -> Turn | None:
        verbs = self._home.wording.verbs
        for _ in range(4):  # most frames need an order that begins with its verb
            order = self._orders.by_shape() if self.rng.random() < 0.7 else self._orders.by_intent("near_miss")
            first, _, after = order.text.partition(" ")
            if forms := verbs.get(first.lower()):
                break
        rest = after if forms else order.text
        most, _, last = rest.rpartition(" ")
        done, doing = (f"{form} {after}" for form in forms[:2]) if forms else ("", "")
        values = [said.text for said in order.spoken if not said.slot.is_range] or [self._word("nouns")]
        texts = {"order": order.text, "done": done, "doing": doing, "rest": rest, "most": most, "last": last}
        texts["value"] = self.rng.choice(values)
        used: list[str] = []

        def fill(name: str) -> str:
            used.append(texts[name])
            return texts[name]

        text = self._worded("near_miss", **{name: functools.partial(fill, name) for name in texts})
        return self._without_call(text) if all(used) else None

    def _other_intent(self) -> Turn | None:
        """Of a few sentences, the one that is most like an order, as that is where a model goes wrong."""
        if not self._home.others:
            return None
        drawn = [self._others.by_intent()] if self.rng.random() < 0.5 else [self._others.by_shape() for _ in range(3)]
        return self._without_call(max(drawn, key=lambda order: self._likeness(order.text)).text)

    @functools.cached_property
    def _order_words(self) -> set[str]:
        return {word for _ in range(500) for word in self._orders.by_shape().text.casefold().split()}

    def _likeness(self, text: str) -> float:
        words = text.casefold().split()
        return sum(word in self._order_words for word in words) / (len(words) + 1) + self.rng.random() / 3

    def _follow_up(self, order: Order) -> Turn | None:
        """The same call, with another value for one argument."""
        said = self.rng.choice(order.replaceable) if order.replaceable else None
        section = "follow_up" if said and said.slot.holds_names else "correction"
        if not (said and self._wording[section] and (other := self._orders.another_value(order, said))):
            return None
        return Turn(self._worded(section, value=lambda: other[0]), (other[1],))

    def _dialogue(self) -> Scene | None:
        def any_turn(call_share: float) -> Turn | None:
            if self.rng.random() < call_share:
                return Turn.of(self._orders.by_shape() if self.rng.random() < 0.6 else self._orders.by_intent("turn"))
            kinds = [kind for kind in ("talk", "near_miss") if self._wording[kind]] or ["other_intent"]
            return self._makers[self.rng.choice(kinds)]()

        if not (first := any_turn(0.9)):
            return None
        follows = first.orders and self.rng.random() < 0.2
        if not (second := self._follow_up(first.orders[0]) if follows else any_turn(0.8)):
            return None
        echo = json.dumps(first.orders[0].arguments, ensure_ascii=False) if first.orders else ""
        first = replace(first, result=echo if self.rng.random() < 0.08 else self.rng.choice(_RESULTS))
        return Scene("dialogue", (first, self._with_filler(second)), answers_result=self.rng.random() < 0.8)

    def _scene(self, kind: str) -> Scene | None:
        for _ in range(_TRIES):
            if kind == "dialogue":
                if scene := self._dialogue():
                    return scene
            elif turn := self._makers[kind]():
                return Scene(kind, (self._with_filler(turn),))
        return None

    def scene(self, kind: str) -> Scene:
        if not (scene := self._scene(kind)):
            raise InputError(f"These templates seldom give a row of the kind {kind}. Leave it out of --kinds.")
        return scene
