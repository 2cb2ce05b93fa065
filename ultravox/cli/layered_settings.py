"""Builds a settings dataclass from YAML files and flags: later files over earlier ones, and flags over files."""

import argparse
import dataclasses
import json
import operator
from collections.abc import Sequence
from typing import Any, NoReturn, TypeVar

import simple_parsing

from ultravox.cli.typed_values import convert, normal_key, suggestion
from ultravox.cli.yaml_files import merge, parse_yaml, read_yaml
from ultravox.model.input_errors import InputError

Settings = TypeVar("Settings")


class _Parser(simple_parsing.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See --help.")


def _flag_value(text: str) -> Any:
    """A flag's text stays text, unless it is written as a YAML mapping or list."""
    return parse_yaml(text, f"{text:.200}") if text.lstrip().startswith(("{", "[")) or text == "null" else text


def structured(default_factory: Any = list) -> Any:
    """A field whose flag takes plain words or YAML, such as `a.jsonl '{name: b.jsonl, weight: 2}'`."""
    shape: dict[str, Any] = {"nargs": "*"} if default_factory is list else {}
    return simple_parsing.field(default_factory=default_factory, type=_flag_value, metavar="YAML", **shape)


def _flag_types(settings: Any, prefix: str = "") -> dict[str, Any]:
    """The declared type of each dotted key."""
    names = {}
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        names[prefix + field.name] = field.type
        if dataclasses.is_dataclass(value):
            names |= _flag_types(value, f"{prefix}{field.name}.")
    return names


def _unsets(word: str, kind: Any) -> bool:
    return word == "null" or (kind == bool | None and word.lower() == "auto")


def _nested(dotted: str, value: Any) -> dict[str, Any]:
    key, _, rest = dotted.partition(".")
    return {key: _nested(rest, value) if rest else value}


def read_flags(settings_class: Any, argv: Sequence[str], program: str, description: str | None) -> dict[str, Any]:
    """The keys that flags set, not yet converted, with the files of `config_path` if there are any."""
    parser = _Parser(
        prog=program,
        description=description,
        allow_abbrev=False,
        argument_generation_mode=simple_parsing.ArgumentGenerationMode.NESTED,
        nested_mode=simple_parsing.NestedMode.WITHOUT_ROOT,
    )
    parser.add_argument(
        "--config_path", nargs="+", action="extend", default=[], metavar="FILE", help="YAML files, later over earlier."
    )
    parser.add_arguments(settings_class, dest="settings")
    known = _flag_types(settings_class())
    given: list[str] = []
    words: list[str] = []
    cleared: list[str] = []
    for word, following in zip(argv, [*argv[1:], "--"], strict=False):
        if words and words[-1].startswith("--") and words[-1][2:] in known and _unsets(word, known[words[-1][2:]]):
            cleared.append(words.pop()[2:])  # simple-parsing would read it as a number
            given.pop()
            continue
        if word.startswith("--") and " " not in word.partition("=")[0]:
            flag, equals, value = word.partition("=")
            name = normal_key(flag[2:])
            if name not in (*known, "config_path", "help"):
                convert(_nested(name, word), settings_class)  # names the nearest key
                raise InputError(f"Unknown flag '--{name}'. {suggestion(name, known)}")
            if _unsets(value, known.get(name)):
                cleared.append(name)
                continue
            given.append(name)
            if known.get(name) == bool | None and not equals and following.startswith("--"):
                equals, value = "=", "true"  # simple-parsing would leave it unset
            word = f"--{name}{equals}{value}"
        words.append(word)
    groups = [name for name in dict.fromkeys(given) if dataclasses.is_dataclass(known.get(name))]
    for group in groups:
        parser.add_argument(f"--{group}", type=_flag_value, dest=f"whole_{group}", help=argparse.SUPPRESS)
    parsed = parser.parse_args(words)
    layers = [{"config_path": parsed.config_path}] if parsed.config_path else []
    layers += [_nested(group, getattr(parsed, f"whole_{group}")) for group in groups]
    for name in given:
        if name in known and name not in groups:
            setting = operator.attrgetter(name)(parsed.settings)
            if isinstance(setting, list):
                setting = [item for entry in setting for item in (entry if isinstance(entry, list) else [entry])]
            layers.append(_nested(name, setting))
    return merge(*layers, *(_nested(name, None) for name in cleared))


def over_files(keys: dict[str, Any]) -> dict[str, Any]:
    """`keys` laid over the YAML files that their `config_path` names."""
    keys = json.loads(json.dumps(keys, default=str))  # as YAML would hold them: paths as text, tuples as lists
    files = convert(keys.pop("config_path", None), list[str], "config_path")
    return merge(*map(read_yaml, files), keys)


def parse_settings(settings_class: type[Settings], argv: Sequence[str], program: str, about: str | None) -> Settings:
    return convert(over_files(read_flags(settings_class, argv, program, about)), settings_class)
