"""Turns a schema's pattern, which may match any part of a text, into llguidance's kind, which matches the whole."""

import re
from collections.abc import Iterator
from typing import Any

from ultravox.model.input_errors import InputError, require

_ANY_TEXT = "(?s:.*)"
# An escape, a class, the opening of a group, or one character.
_PATTERN_PIECE = re.compile(r"\\.|\[\^?\]?(?:\\.|\[[^\]]*\]|[^\]])*\]|\((?:\?[a-z-]*:|\?P?<\w+>)?|.", re.DOTALL)


def _branches(pieces: Iterator[str]) -> list[list[Any]]:
    """A group's alternatives. A group within one is a pair of its opening and its own alternatives."""
    branches: list[list[Any]] = [[]]
    for piece in iter(lambda: next(pieces, ")"), ")"):
        if piece == "|":
            branches.append([])
        else:
            branches[-1].append((piece, _branches(pieces)) if piece[0] == "(" else piece)
    return branches


def _widened(branches: list[list[Any]], before: str | None, after: str | None) -> str:
    """`before` and `after` stand at each end that has no anchor. They are None away from the pattern's own ends."""
    written = []
    for atoms in branches:
        start, end = before, after
        if start is not None and atoms[:1] in (["^"], [r"\A"]):
            start, atoms = "", atoms[1:]
        if end is not None and atoms[-1:] in (["$"], [r"\z"]):
            end, atoms = "", atoms[:-1]
        if any(atom in ("^", "$") for atom in atoms):
            raise InputError("a pattern with ^ or $ in its middle is not supported")
        text = ""
        for place, atom in enumerate(atoms):
            if isinstance(atom, tuple):
                is_repeated = atoms[place + 1 : place + 2] in (["*"], ["+"], ["?"], ["{"])
                is_first, is_last = place == 0 and not is_repeated, place == len(atoms) - 1
                atom = f"{atom[0]}{_widened(atom[1], start if is_first else None, end if is_last else None)})"
                start, end = None if is_first else start, None if is_last else end
            text += atom
        written.append(f"{start or ''}{text}{end or ''}")
    return "|".join(written)


def whole_text_pattern(pattern: str) -> str:
    # \d and \w are ASCII in a schema, as in JavaScript.
    pattern = require("llguidance", "constrain").regex_to_lark(pattern, "dw")
    body = re.sub(r"^\(\?[a-z]+\)", "", pattern)
    flags = pattern[: len(pattern) - len(body)]
    return f"/{flags}{_widened(_branches(iter(_PATTERN_PIECE.findall(body))), _ANY_TEXT, _ANY_TEXT)}/"
