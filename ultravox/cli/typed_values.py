"""Converts values from YAML or flags to the types that a settings dataclass declares."""

import dataclasses
import difflib
import math
import types
import typing
from collections.abc import Iterable, Sequence
from typing import Any

from ultravox.model.input_errors import InputError

_TRUE, _FALSE = ("true", "t", "yes", "y", "on", "1"), ("false", "f", "no", "n", "off", "0")
# In a field's metadata: empty text is a value of its own, where it would otherwise unset the field.
KEEPS_EMPTY = "keeps_empty"
_INTEGER_BOUND = 2**64
_TYPE_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


def suggestion(name: str, known: Iterable[str]) -> str:
    names = sorted(known)
    nearest = difflib.get_close_matches(name, names, n=1, cutoff=0.3)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(names)}."


def normal_key(key: Any) -> str:
    return str(key).strip().lower().replace("-", "_")


def convert(value: Any, declared: Any, key: str = "") -> Any:
    origin, members = typing.get_origin(declared), typing.get_args(declared)
    if declared is Any:
        return _untyped(value)
    if origin in (typing.Union, types.UnionType):
        if type(None) in members and (value is None or value in ("null", "None", "")):
            return None
        if declared == bool | None and str(value).strip().lower() == "auto":
            return None
        return convert(value, members[0], key)
    if origin in (list, Sequence):
        items = [] if value is None else value if isinstance(value, list) else [value]
        return [convert(item, members[0], key) for item in items]
    if origin is dict:
        return {str(name): convert(item, members[1], f"{key}.{name}") for name, item in _mapping(value, key).items()}
    if dataclasses.is_dataclass(declared):
        return _build(declared, value, key)
    return _scalar(value, declared, key)


def _untyped(value: Any) -> Any:
    """YAML reads `1e-5` as text."""
    if isinstance(value, str) and "e" in value.lower():
        try:
            return float(value)
        except ValueError:
            return value
    return value


def _mapping(value: Any, key: str) -> dict[Any, Any]:
    if value is not None and not isinstance(value, dict):
        raise InputError(f"{key} must be a mapping such as {{name: value}}, not {value!r:.200}.")
    return value or {}


def _build(settings_class: Any, value: Any, key: str) -> Any:
    fields = {field.name: field for field in dataclasses.fields(settings_class)}
    if "name" in fields and isinstance(value, str):
        value = {"name": value}
    given = {normal_key(name): item for name, item in _mapping(value, key).items()}
    prefix, declared_types = f"{key}." if key else "", typing.get_type_hints(settings_class)
    if unknown := given.keys() - fields.keys():
        raise InputError(f"Unknown key '{prefix}{min(unknown)}'. {suggestion(min(unknown), fields)}")
    for name, field in fields.items():
        if name not in given and field.default is field.default_factory is dataclasses.MISSING:
            raise InputError(f"An entry of {key} lacks '{name}'.")
    declared_types |= {
        name: str for name, item in given.items() if item == "" and fields[name].metadata.get(KEEPS_EMPTY)
    }
    return settings_class(**{name: convert(item, declared_types[name], prefix + name) for name, item in given.items()})


def _scalar(value: Any, declared: Any, key: str) -> Any:
    if isinstance(value, int) and abs(value) >= _INTEGER_BOUND:
        raise InputError(f"{key} is too large: a whole number must be below 2**64.")
    text = str(value).strip().lower()
    if declared is bool and text in _TRUE + _FALSE:
        return text in _TRUE
    if declared is str and value is not None and not isinstance(value, bool | list | dict):
        return str(value)
    if declared in (int, float) and not isinstance(value, bool):
        try:
            number = float(text)
        except ValueError:
            number = math.nan
        if math.isfinite(number) and (declared is float or number.is_integer()):
            return value if isinstance(value, declared) else _scalar(declared(number), declared, key)
    raise InputError(f"{key} must be {_TYPE_NAMES[declared]}, not {value!r:.200}.")
