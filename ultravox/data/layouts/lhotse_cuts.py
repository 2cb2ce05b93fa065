"""Lhotse's cuts, as rows. Only what a cut says is read: its commands are never run, nor its URLs fetched."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ultravox.data.sources.records import Record, Source
from ultravox.model.input_errors import InputError

LAYOUT = "Lhotse cuts"
_PLAIN_CUTS = ("MonoCut", "MultiCut", "Cut")
_OVERHANG_SECONDS = 0.05
_RENDER = "Write its audio out with CutSet.save_audios."
_TRIM = "Use CutSet.trim_to_supervisions(keep_overlapping=False)."


def is_cut(values: dict[str, Any]) -> bool:
    return values.get("type") in (*_PLAIN_CUTS, "MixedCut", "PaddingCut") and "id" in values


def _audio(cut: dict[str, Any]) -> dict[str, Any]:
    if cut["type"] not in _PLAIN_CUTS:
        raise InputError(f"The cut is a {cut['type']}, which no one file holds. {_RENDER}")
    if not (recording := cut.get("recording")):
        raise InputError("The cut has features, but no recording.")
    if changes := [one["name"] for one in recording.get("transforms") or [] if one["name"] != "Resample"]:
        raise InputError(f"The cut's audio is to be changed by {changes[0]}. {_RENDER}")
    wanted = cut["channel"] if isinstance(cut["channel"], list) else [cut["channel"]]
    source = next((one for one in recording["sources"] if set(wanted) <= set(one["channels"])), None)
    if source is None or len(wanted) not in (1, len(source["channels"])):
        raise InputError(f"The cut's channels are not one channel of a file, or all of them. {_RENDER}")
    if source["type"] != "file":
        raise InputError(f"The cut's audio is a {source['type']}, and only files are read. {_RENDER}")
    channel = source["channels"].index(wanted[0]) if len(wanted) < len(source["channels"]) else None
    return {"audio": source["source"], "start": cut["start"], "end": cut["start"] + cut["duration"], "channel": channel}


def _row(cut: dict[str, Any]) -> dict[str, Any]:
    audio, said = _audio(cut), sorted(cut.get("supervisions") or [], key=lambda one: one["start"])
    if any(max(-one["start"], one["start"] + one["duration"] - cut["duration"]) > _OVERHANG_SECONDS for one in said):
        # By default Lhotse keeps the supervisions that overlap the one it trims to, and those reach outside again.
        raise InputError(f"A supervision reaches outside its cut. {_TRIM}")
    row = {"id": cut["id"]} | (said[0].get("custom") or {} if len(said) == 1 else {}) | (cut.get("custom") or {})
    for name in ("speaker", "language", "gender"):
        row |= {name: said[0][name]} if said and all(name in one and one[name] == said[0][name] for one in said) else {}
    if said and all(one.get("text") is not None for one in said):
        row["text"] = " ".join(filter(None, (str(one["text"]).strip() for one in said)))
    return row | audio | {"duration": cut["duration"]}


class LhotseCuts(Source):
    def __init__(self, cuts: Source) -> None:
        self._cuts, self.size, self.fingerprint = cuts, cuts.size, cuts.fingerprint

    def audio_paths(self, rows: int) -> Iterator[tuple[str, str]]:
        return self._cuts.audio_paths(rows)

    def record(self, index: int) -> Record:
        record = replace(self._cuts.record(index), layout=LAYOUT)
        try:
            return record if record.problem else replace(record, values=_row(record.values))
        except InputError as error:
            return replace(record, values={}, problem=str(error))
        except (KeyError, TypeError, AttributeError, OverflowError) as error:
            return replace(record, values={}, problem=f"The row is not a cut as Lhotse writes it ({error!r}).")
