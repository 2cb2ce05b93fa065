"""Reads a JSON Schema as a list of plain choices, and tells whether a value fits it."""

import functools
import itertools
import operator
import urllib.parse
from collections.abc import Hashable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from ultravox.model.input_errors import InputError, require

_JSON_KINDS = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    type(None): "null",
    list: "array",
    dict: "object",
}
_NUMBER_TESTS = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
    "multipleOf": lambda value, step: Fraction(str(value)) % Fraction(str(step)) == 0,
}
_SIZE_KEYWORDS = {"string": ("minLength", "maxLength"), "array": ("minItems", "maxItems")}
# The keywords that we cannot follow, each with the value, if any, with which it asks for nothing.
_UNSUPPORTED: dict[str, Any] = {
    **dict.fromkeys(["not", "if", "contains", "maxProperties", "$dynamicRef", "$recursiveRef"]),
    **{keyword: {} for keyword in ("patternProperties", "dependencies", "dependentRequired", "dependentSchemas")},
    **dict.fromkeys(["unevaluatedItems", "unevaluatedProperties"], True),
    "minProperties": 0,
    "propertyNames": {"type": "string"},
}
_RIVALS = "\ufdd2rivals"  # our own keyword, for the other choices of a oneOf
# A short schema can stand for very many choices, and a short pattern for a very long search.
_MOST_SCHEMA_CHOICES = 1024
_MOST_SCHEMA_STEPS = 300_000
_MOST_PATTERN_SECS = 0.2
# What reading a schema that is not one may raise.
SCHEMA_FAULTS = (ValueError, TypeError, AttributeError, LookupError, ArithmeticError, RecursionError)


def _json_identity(value: Any) -> Hashable:
    """Equal for values that JSON Schema calls equal: 1 is 1.0, and is not true."""
    if isinstance(value, dict):
        return frozenset((key, _json_identity(item)) for key, item in value.items())
    return tuple(map(_json_identity, value)) if isinstance(value, list) else (value is True, value is False, value)


def _pattern_matches(pattern: str, text: str) -> bool:
    regex = require("regex", "A schema's pattern")
    try:
        return bool(regex.search(pattern, text, timeout=_MOST_PATTERN_SECS))
    except (regex.error, TimeoutError) as error:
        raise InputError(f"the pattern {pattern} cannot be tried: {error}") from error


def _item_schemas(part: dict[str, Any]) -> tuple[list[Any], Any]:
    """The schemas of a list's first items, and that of the rest."""
    if isinstance(part.get("items"), list):  # a tuple, before draft 2020-12
        return part["items"], part.get("additionalItems", True)
    return part.get("prefixItems", []), part.get("items", True)


@dataclass
class SchemaChoice:
    """One way to meet a schema: a value of one type that keeps to each of `parts`, whose $ref and the like are done."""

    kind: str
    parts: list[dict[str, Any]]

    def given(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if part.get(keyword) is not None]

    def names(self, keyword: str) -> list[str]:
        # Draft 3 has `required: true` on the property itself.
        return list(
            dict.fromkeys(name for names in self.given(keyword) if not isinstance(names, bool) for name in names)
        )

    @property
    def keys(self) -> list[str]:
        """An object's listed keys, with the required ones first."""
        return list(dict.fromkeys(self.names("required") + self.names("properties")))

    @property
    def rivals(self) -> list[Any]:
        """The schemas that the value must not meet."""
        return list(itertools.chain(*self.given(_RIVALS)))

    @functools.cached_property
    def values(self) -> dict[Hashable, Any] | None:
        """The only candidates, if they can be listed."""
        lists = self.given("enum") + [[part["const"]] for part in self.parts if "const" in part]
        if self.kind in ("boolean", "null"):
            lists.append([None] if self.kind == "null" else [True, False])
        sets = [{_json_identity(value): value for value in values} for values in lists]
        return {key: value for key, value in sets[0].items() if all(key in one for one in sets)} if sets else None

    @property
    def limits(self) -> list[tuple[str, Any]]:
        """A number's keywords. In draft 4, `exclusiveMinimum: true` makes `minimum` exclusive."""
        found = [(key, part[key], part) for part in self.parts for key in _NUMBER_TESTS if part.get(key) is not None]
        return [
            (key, part[key.removeprefix("exclusive").lower()] if limit is True else limit)
            for key, limit, part in found
            if limit is not False
        ]

    @property
    def sizes(self) -> tuple[int, int | None]:
        least, most = (map(int, self.given(keyword)) for keyword in _SIZE_KEYWORDS[self.kind])
        return max(least, default=0), min(most, default=None)

    @property
    def tuple_length(self) -> int:
        return max((len(_item_schemas(part)[0]) for part in self.parts), default=0)

    def item(self, index: int) -> list[Any]:
        return [first[index] if index < len(first) else rest for first, rest in map(_item_schemas, self.parts)]

    def member(self, key: str | None) -> list[Any]:
        """None stands for any key that is not listed."""
        return [(part.get("properties") or {}).get(key, part.get("additionalProperties", True)) for part in self.parts]

    def takes_unlisted(self, nested: bool) -> bool:
        """An invented argument is the commonest fault, so one is written only on request, or in a free-form object."""
        stated = self.given("additionalProperties")
        return False not in stated and bool(stated or (nested and not self.names("properties")))

    def as_written(self, nested: bool) -> "SchemaChoice":
        """What a grammar lets through for this choice: it knows nothing of rivals, and may refuse unlisted keys."""
        keys = {"properties": dict.fromkeys(self.keys, True), "additionalProperties": self.takes_unlisted(nested)}
        return SchemaChoice(self.kind, [*(part | {_RIVALS: []} for part in self.parts), keys])


class SchemaReader:
    """Each method takes a list of schemas from within `root`, all of which a value must meet.

    If it is `strict`, a keyword that it cannot follow is refused. Otherwise that keyword is passed over.
    """

    def __init__(self, root: dict[str, Any], strict: bool) -> None:
        self.root, self.strict, self._steps = root, strict, 0
        self._known: dict[tuple[int, ...], tuple[list[Any], list[SchemaChoice]]] = {}

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MOST_SCHEMA_STEPS:
            raise InputError("it is too complex")

    def _referred(self, reference: str) -> Any:
        start, *steps = urllib.parse.unquote(reference).split("/")
        schema: Any = {"#": self.root}
        try:
            for step in (start, *steps):
                schema = schema[int(step) if isinstance(schema, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            raise InputError(f"{reference} is not in it") from None
        return schema

    def _ways_for_all(self, groups: list[list[list[Any]]]) -> list[list[Any]]:
        ways: list[list[Any]] = [[]]
        for group in groups:
            if len(ways) * len(group) > _MOST_SCHEMA_CHOICES:
                raise InputError(f"a value has more than {_MOST_SCHEMA_CHOICES} choices")
            self._spend(sum(map(len, ways)) * len(group) + len(ways) * sum(map(len, group)))
            ways = [way + more for way in ways for more in group]
        return ways

    def _ways(self, schema: Any) -> list[list[Any]]:
        """The parts of each way to meet the schema."""
        if isinstance(schema, bool):
            return [[]] if schema else []
        for keyword, idle in _UNSUPPORTED.items():
            if schema.get(keyword, idle) != idle and self.strict:
                raise InputError(f"{keyword} is not supported")
        also = [*schema.get("allOf", []), *([self._referred(schema["$ref"])] if "$ref" in schema else [])]
        groups = [[[schema]], *map(self._ways, also)]
        if "anyOf" in schema:
            groups.append([way for one in schema["anyOf"] for way in self._ways(one)])
        if ones := schema.get("oneOf"):
            tag = [schema["discriminator"]["propertyName"]] if "discriminator" in schema else []
            others = [{_RIVALS: ones[:place] + ones[place + 1 :], "required": tag} for place in range(len(ones))]
            groups.append([[*way, own] for one, own in zip(ones, others, strict=True) for way in self._ways(one)])
        return self._ways_for_all(groups) + ([[{"type": "null"}]] if schema.get("nullable") else [])

    def choices(self, schemas: list[Any]) -> list[SchemaChoice]:
        self._spend(1)
        if (key := tuple(map(id, schemas))) in self._known:
            return self._known[key][1]
        found = []
        for parts in self._ways_for_all(list(map(self._ways, schemas))):
            kinds = list(_JSON_KINDS.values())
            for types in (part["type"] for part in parts if "type" in part):
                types = [types] if isinstance(types, str) else types
                if unknown := [one for one in types if one not in _JSON_KINDS.values()]:
                    raise InputError(f"{unknown[0]!r} is not a JSON type")
                kinds = [kind for kind in kinds if kind in types or (kind == "integer" and "number" in types)]
            found += [SchemaChoice(kind, parts) for kind in kinds if kind != "integer" or "number" not in kinds]
        self._known[key] = (schemas, found)  # the schemas are kept, so that nothing else gets their ids
        return found

    def meets(self, value: Any, choice: SchemaChoice) -> bool:
        kind = "integer" if isinstance(value, float) and value.is_integer() else _JSON_KINDS[type(value)]
        if choice.kind not in (kind, "number" if kind == "integer" else kind):
            return False
        self._spend(1)
        if choice.values is not None and _json_identity(value) not in choice.values:
            return False
        if any(self.fits(value, [rival]) for rival in choice.rivals):
            return False
        if kind in _SIZE_KEYWORDS:
            least, most = choice.sizes
            if len(value) < least or (most is not None and len(value) > most):
                return False
        if kind == "string":
            return all(_pattern_matches(pattern, value) for pattern in choice.given("pattern"))
        if kind == "array":
            if any(choice.given("uniqueItems")) and len(set(map(_json_identity, value))) < len(value):
                return False
            return all(self.fits(item, choice.item(index)) for index, item in enumerate(value))
        if kind == "object":
            is_whole = all(key in value for key in choice.names("required"))
            return is_whole and all(self.fits(item, choice.member(key)) for key, item in value.items())
        return kind in ("boolean", "null") or all(_NUMBER_TESTS[key](value, limit) for key, limit in choice.limits)

    def fits(self, value: Any, schemas: list[Any]) -> bool:
        return any(self.meets(value, choice) for choice in self.choices(schemas))

    def listed(self, choice: SchemaChoice) -> dict[Hashable, Any]:
        return {key: value for key, value in (choice.values or {}).items() if self.meets(value, choice)}

    def without_repeats(self, value: Any, schemas: list[Any]) -> Any:
        """The value with each set's items once each, if that makes it fit. No grammar can keep free values apart."""
        if not isinstance(value, list | dict) or self.fits(value, schemas):
            return value
        for choice in (choice for choice in self.choices(schemas) if choice.kind == _JSON_KINDS[type(value)]):
            if isinstance(value, dict):
                mended: Any = {key: self.without_repeats(item, choice.member(key)) for key, item in value.items()}
            else:
                mended = [self.without_repeats(item, choice.item(index)) for index, item in enumerate(value)]
                if any(choice.given("uniqueItems")):
                    mended = list({_json_identity(item): item for item in mended}.values())
            if self.meets(mended, choice):
                return mended
        return value

    def may_overlap(self, one: SchemaChoice, other: SchemaChoice, look_inside: bool = True) -> bool:
        """False only if no value can meet both."""
        for first, second in ((one, other), (other, one)):
            if first.values is not None:
                return any(self.meets(value, second) for value in self.listed(first).values())
        if one.kind == other.kind == "object" and look_inside:
            for key in one.names("required") + other.names("required"):
                pairs = itertools.product(self.choices(one.member(key)), self.choices(other.member(key)))
                if not any(self.may_overlap(*pair, look_inside=False) for pair in pairs):
                    return False
        return one.kind == other.kind or {one.kind, other.kind} == {"integer", "number"}
