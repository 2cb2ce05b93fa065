"""Reads the original Ultravox trainer's names for augmentations, and for their options."""

import logging
from collections.abc import Iterator
from typing import Any

from ultravox.cli.typed_values import convert, normal_key
from ultravox.model.input_errors import InputError

log = logging.getLogger(__name__)

_SAME: dict[str, dict[str, Any]] = {
    "mulaw_compression": {"name": "mulaw"},
    "alaw_compression": {"name": "alaw"},
    "gain_10db": {"name": "gain", "gain_db": 10},
    "gain_minus_10db": {"name": "gain", "gain_db": -10},
    "random_gain": {"name": "gain", "gain_db": [-24, 15]},
    "random_pink_noise": {"name": "pink_noise", "snr_db": [0, 20]},
}
_NO_AMR = "PyAV has no AMR encoder, so Opus stands in"
_NEAREST: dict[str, tuple[dict[str, Any], str]] = {
    "amr_wb": ({"name": "codec", "kbps": 23.85}, _NO_AMR),
    "amr_12kbps": ({"name": "telephone_codec", "kbps": 12.2}, _NO_AMR),
    "amr_4_75kbps": ({"name": "telephone_codec", "kbps": 6}, _NO_AMR),
    "random_amr_compression": ({"name": "codec", "kbps": [6, 24]}, _NO_AMR),
    "telephone_lowpass": ({"name": "telephone_bandpass", "low_hz": 20}, "Its edge is steeper"),
}
_OPTIONS = {"lowcut": "low_hz", "highcut": "high_hz", "cutoff": "high_hz"}
_NOTHING = ("null", "none")


def _flat(entries: Any, key: str) -> Iterator[Any]:
    for entry in entries if isinstance(entries, list) else [entries]:
        if not (isinstance(entry, dict) and "children" in entry):
            yield entry
        elif convert(entry.get("p", 1), float, f"{key}.p") == 1:
            yield from _flat(entry["children"], key)
        else:
            raise InputError(f"{key}: a group of augmentations cannot have a `p`. Give one to each of its children.")


def _name(entry: Any) -> str:
    return normal_key(entry.get("name", "") if isinstance(entry, dict) else entry)


def _translated(entry: Any, key: str) -> Any:
    """One of ours stays as it was written, since a resumed run compares it."""
    name = _name(entry)
    given = {_OPTIONS.get(option, option): value for option, value in entry.items()} if isinstance(entry, dict) else {}
    ours, difference = _NEAREST.get(name, (_SAME.get(name), None))
    if ours is None:
        return given or entry
    for option in ("gain_db", "snr_db"):
        if isinstance(ends := ours.get(option), list):
            given.setdefault(option, [given.pop(f"min_{option}", ends[0]), given.pop(f"max_{option}", ends[1])])
    translated = ours | given | {"name": ours["name"]}
    if difference:
        log.warning("%s: %s is read as %s, which is not the same. %s.", key, name, translated, difference)
    return translated


def in_our_names(entries: Any, key: str) -> list[Any]:
    given = list(_flat(entries, key))
    kept = [_translated(entry, key) for entry in given if _name(entry) not in _NOTHING]
    if key == "eval_augmentations" and 0 < len(kept) < len(given):
        log.warning(
            "eval_augmentations apply together, to give one score, so its null entry gives no score on clean audio. "
            "For that, run `evaluate` with --eval_augmentations null."
        )
    return kept
