"""Checks that settings classes share."""

from collections.abc import Collection
from typing import Any

from ultravox.model.input_errors import InputError


def one_of(key: str, value: str, choices: Collection[str]) -> str:
    """The choice that `value` spells, in any letter case."""
    for choice in choices:
        if choice.lower() == value.strip().lower():
            return choice
    raise InputError(f"{key} is '{value}'. Choose from: {', '.join(choices)}.")


def below(bound: int, settings: Any, *keys: str) -> None:
    for key in keys:
        if (value := getattr(settings, key)) is not None and value >= bound:
            raise InputError(f"{key} must be below {bound}, not {value}.")


def at_least(minimum: float, settings: Any, *keys: str, prefix: str = "") -> None:
    for key in keys:
        if (value := getattr(settings, key)) is not None and value < minimum:
            raise InputError(f"{prefix}{key} must be at least {minimum:g}, not {value:g}.")
