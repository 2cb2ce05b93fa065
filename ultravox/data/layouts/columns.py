"""Maps the rows of other trainers to ours. `LAYOUTS` is the one table of their columns."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ultravox.data.layouts import foreign_turns
from ultravox.data.sources.records import AUDIO_COLUMNS, TEXT_COLUMNS, Record, column_name, is_present, is_true
from ultravox.model.input_errors import InputError

Values = dict[str, Any]
Names = dict[str, tuple[str, ...]]

# Our columns, each with the names that it may have in any layout. The first that holds something is used.
COLUMNS: Names = {
    "audio": AUDIO_COLUMNS,
    "text": TEXT_COLUMNS,
    "start": ("start", "offset"),
    "system": ("system", "system_prompt"),
    **{name: (name,) for name in ("end", "channel", "audio_track", "duration", "hot_words")},
    **{name: (name,) for name in ("prompt", "response", "response_was_cut", "messages", "tools")},
}
# Empty values that mean something: nothing is said, nothing is to be replied, and no tools are offered.
_EMPTY: Values = {"text": "", "response": "", "tools": []}
_DATE = re.compile(r"\s*(\d+[-/]\d+[-/]\d|1\d{9})")


@dataclass(frozen=True)
class Layout:
    """A row is of this layout if it has all the columns of one of `signs`.

    `columns` adds names for ours, and for what `rewrite` then turns into ours.
    """

    name: str
    signs: tuple[tuple[str, ...], ...] = ()
    columns: Names = field(default_factory=dict)
    rewrite: Callable[[Values], Values] = dict


_SWIFT: Names = {"history": ("history",), "images": ("images", "videos")}
_TURN_COLUMNS = ("conversations", "conversation")
LAYOUTS = (
    Layout("ms-swift or LLaMA-Factory", tuple((name, "messages") for name in ("audios", "images", "videos")), _SWIFT),
    Layout("Ultravox", (("messages",), ("prompt",))),
    Layout(
        "ShareGPT",
        tuple((name,) for name in _TURN_COLUMNS),
        _SWIFT | {"messages": _TURN_COLUMNS},
        foreign_turns.from_sharegpt,
    ),
    Layout(
        "Alpaca",
        (("instruction", "output"),),
        _SWIFT | {"prompt": ("instruction",), "input": ("input",), "response": ("output",)},
        foreign_turns.from_alpaca,
    ),
    Layout("ms-swift", (("query", "response"), ("query", "audios")), _SWIFT | {"prompt": ("query",)}),
    Layout(
        "NeMo",
        (("audio_filepath",), ("context", "answer")),
        {"prompt": ("context", "question"), "response": ("answer",), "audio_locator": ("audio_locator",)},
        foreign_turns.from_nemo,
    ),
)
_OURS = LAYOUTS[1]
# A table's header has at least one of these.
TELLING_COLUMNS = {*AUDIO_COLUMNS, *TEXT_COLUMNS, *(name for one in LAYOUTS for sign in one.signs for name in sign)}


@dataclass(frozen=True)
class Columns:
    """A row's `values` under our names, and the column that each came from.

    With `is_foreign`, another trainer wrote the row, and its paths may be relative to the working directory.
    """

    layout: str
    values: Values
    origins: dict[str, str]
    is_foreign: bool


def _first(given: Values, ours: str, names: tuple[str, ...], blank_is_missing: bool) -> str | None:
    found = [name for name in names if is_present(given.get(name))]
    if not found and ours in _EMPTY and not blank_is_missing:
        found = [name for name in names if given.get(name) == _EMPTY[ours]]
    return found[0] if found else None


def names_a_segment(given: Values) -> bool:
    """`start_time` and `end_time` do so only as a pair of columns, and not if they say when a call was made."""
    times = [given[name] for name in ("start_time", "end_time") if name in given]
    is_pair = len(times) == 2 and any(map(is_present, times)) and not any(_DATE.match(str(time)) for time in times)
    return is_pair and not any(is_present(given.get(name)) for name in ("start", "offset", "end"))


def standard_columns(record: Record, audio_field: str | None = None, with_turns: bool = True) -> Columns:
    """Without `with_turns`, a template writes the conversation, and the columns mean only what it makes of them."""
    if record.problem:
        raise InputError(record.problem)
    given = {column_name(name): value for name, value in record.values.items()}
    if is_true(given.get("_skipme")):
        raise InputError("The row is marked with '_skipme'.")
    filled = {name for name, value in given.items() if is_present(value)}
    # A column of this name may as well say which call a row is from.
    filled -= {name for name in _TURN_COLUMNS if not str(given.get(name)).lstrip().startswith("[")}
    matching = (one for one in LAYOUTS if with_turns and any(filled.issuperset(sign) for sign in one.signs))
    layout = next(matching, _OURS)
    names = {ours: COLUMNS.get(ours, ()) + layout.columns.get(ours, ()) for ours in COLUMNS | layout.columns}
    names |= {"audio": (column_name(audio_field),)} if audio_field else {}
    names |= {"start": ("start_time",), "end": ("end_time",)} if names_a_segment(given) else {}
    found = {ours: _first(given, ours, theirs, record.is_from_sheet) for ours, theirs in names.items()}
    origins = {ours: theirs for ours, theirs in found.items() if theirs}
    if origins.get("response") == "answer" and "text" in origins and "prompt" not in origins:
        del origins["response"]  # with no question, the row asks for its transcript
    values = {ours: given[theirs] for ours, theirs in origins.items()}
    if "images" in values:
        raise InputError(f"The row has '{origins['images']}', which a speech model cannot see.")
    if with_turns:
        values = foreign_turns.in_our_form(layout.rewrite(values), layout is not _OURS or "audios" in filled)
    is_foreign = layout is not _OURS or bool(record.layout) or bool(filled & {"audios", "audio_filepath"})
    return Columns(record.layout or layout.name, values, origins, is_foreign)
