"""Resolves a set's name to an entry: from data_sets, from the catalog, or as a path. Downloads nothing."""

import dataclasses
import functools
import json
import re
import string
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from ultravox.cli.typed_values import convert
from ultravox.data.layouts.templates import check_templates
from ultravox.data.settings import SetEntry
from ultravox.model.input_errors import InputError

_ID_PATTERNS = {
    "language": r"(?P<language>[a-z]{2,3})(?:-[A-Z]{2})?",
    "locale": r"(?P<language>[a-z]{2,3})(?:_[a-z0-9]+){1,2}",
    "language_pair": r"(?P<language>[a-z]{2,3})-(?P<target>[a-z]{2,3})",
}


@functools.cache
def _catalog() -> dict[str, Any]:
    return yaml.safe_load(Path(__file__).with_name("catalog.yaml").read_bytes())


def language_name(code: str) -> str | None:
    from transformers.models.whisper.tokenization_whisper import LANGUAGES

    return _catalog()["language_names"].get(code) or LANGUAGES.get(code, "").title() or None


def _fill(corpus: dict[str, Any], task: str | None, found: dict[str, str], name: str) -> SetEntry | None:
    language, target = found.get("language") or corpus.get("language", "en"), found.get("target", "en")
    if not (language_name(language) and language_name(target)):
        return None
    spelt, given = _catalog()["subset_spellings"], found.get("id", "")
    codes = [language, target] if "target" in found else [given]
    values = {
        "ID": given,
        "SUBSET": "_".join(spelt.get(code, code) for code in codes),
        "LANGUAGE": language_name(language),
        "LANG_ID": {"cmn": "zh"}.get(language, language),
        "TARGET": language_name(target),
        "TARGET_ID": target,
        "TRANSCRIPT": corpus.get("transcript_template"),
    }
    fields = {key: value for key, value in corpus.items() if key not in ("for_each", "language", "tasks")}
    fields |= _catalog()["tasks"].get(task, {}) | {"name": name}
    return convert(json.loads(string.Template(json.dumps(fields)).substitute(values)), SetEntry)


def catalog_entry(name: str) -> SetEntry | None:
    wanted = _catalog()["aliases"].get(name, name)
    for corpus in _catalog()["corpora"]:
        pattern = re.escape(corpus["name"]).replace(r"\$ID", f"(?P<id>{_ID_PATTERNS.get(corpus.get('for_each'))})")
        for task in corpus.get("tasks", [None]):
            if match := re.fullmatch(f"{pattern}-{task}" if task else pattern, wanted):
                return _fill(corpus, task, match.groupdict(), name)
        if match := re.fullmatch(pattern, wanted):
            return _fill(corpus, "bare", match.groupdict(), name)
    return None


def _catalog_base(name: str) -> SetEntry | None:
    if fields := _catalog()["repositories"].get(name):
        bare = _catalog()["tasks"]["bare"] | {"assistant_template": fields["transcript_template"], "eval_config": None}
        return convert(bare | fields | {"name": name}, SetEntry)
    return catalog_entry(name)


def catalog_examples() -> list[str]:
    """One name for each kind of set in the catalog."""
    ids = {"language": "en", "locale": "en_us", "language_pair": "en-de", None: ""}
    return [
        corpus["name"].replace("$ID", ids[corpus.get("for_each")]) + (f"-{task}" if task else "")
        for corpus in _catalog()["corpora"]
        for task in corpus.get("tasks", [None])
    ] + list(_catalog()["aliases"])


def _inherit(entry: SetEntry, entries: Sequence[SetEntry], heirs: tuple[str, ...]) -> SetEntry:
    if entry.base is None:
        return entry
    # An entry may extend the catalog's set of its own name.
    base = next((own for own in entries if own.name == entry.base != entry.name), None) or _catalog_base(entry.base)
    if base is None or entry.base in heirs:
        problem = "is not in data_sets or the catalog" if base is None else "inherits from it in turn"
        raise InputError(f"The base '{entry.base}' of the set '{entry.name}' {problem}.")
    base = _inherit(base, entries if base in entries else (), (*heirs, entry.name))
    own = {name: value for name, value in vars(entry).items() if value is not None}
    own["user_template_args"] = {**(base.user_template_args or {}), **(entry.user_template_args or {})}
    return dataclasses.replace(base, **own)


def resolve_entry(name: str, entries: Sequence[SetEntry]) -> SetEntry:
    matches = [entry for entry in entries if entry.name == name]
    if len(matches) > 1:
        raise InputError(f"data_sets has two entries named '{name}'.")
    entry = matches[0] if matches else None if Path(name).exists() else catalog_entry(name)
    entry = _inherit(entry or SetEntry(name, path=name), entries, ())
    if entry.path is None:
        raise InputError(f"The set '{name}' needs a path, or a base that has one.")
    check_templates(entry)
    return entry
