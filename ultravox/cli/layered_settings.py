"""Builds a settings dataclass from YAML files and flags: later files over earlier ones, and flags over files."""

import argparse
import dataclasses
import json
import typing
from collections.abc import Sequence
from typing import Any, NoReturn, TypeVar

import simple_parsing

from ultravox.cli.typed_values import convert, normal_key, suggestion
from ultravox.cli.yaml_files import RecipeLoader, merge, parse_yaml, read_yaml
from ultravox.model.input_errors import InputError

Settings = TypeVar("Settings")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See --help.")


def _flag_value(text: str) -> Any:
    """A flag's text stays text, unless it is written as a YAML mapping or list."""
    return parse_yaml(text, f"{text:.200}") if text.lstrip().startswith(("{", "[")) else text


def structured(default_factory: Any = list) -> Any:
    """A field whose flag takes plain words or YAML, such as `a.jsonl '{name: b.jsonl, weight: 2}'`."""
    shape: dict[str, Any] = {"nargs": "*"} if default_factory is list else {}
    return simple_parsing.field(default_factory=default_factory, type=_flag_value, metavar="YAML", **shape)


def _flags(settings_class: Any, prefix: str = "") -> dict[str, dict[str, Any]]:
    """How argparse reads each dotted key. Values stay text, to be converted just as a file's are."""
    flags: dict[str, dict[str, Any]] = {}
    for field in dataclasses.fields(settings_class):
        name = prefix + field.name
        if dataclasses.is_dataclass(field.type):
            flags |= {name: {"type": _flag_value}} | _flags(field.type, f"{name}.")
        elif field.type in (bool, bool | None):
            flags[name] = {"nargs": "?", "const": True}
        else:
            shape = {"nargs": "*"} if typing.get_origin(field.type) is list else {}
            flags[name] = field.metadata.get("custom_args", shape)
    return flags


def _nested(dotted: str, value: Any) -> dict[str, Any]:
    key, _, rest = dotted.partition(".")
    return {key: _nested(rest, value) if rest else value}


def _show_help(settings_class: Any, program: str, description: str | None) -> None:
    parser = simple_parsing.ArgumentParser(
        prog=program,
        description=description,
        argument_generation_mode=simple_parsing.ArgumentGenerationMode.NESTED,
        nested_mode=simple_parsing.NestedMode.WITHOUT_ROOT,
    )
    parser.add_argument("--config_path", nargs="+", metavar="FILE", help="YAML files, later over earlier.")
    parser.add_arguments(settings_class, dest="settings")
    parser.parse_args(["--help"])


def read_flags(settings_class: Any, argv: Sequence[str], program: str, description: str | None) -> dict[str, Any]:
    """The keys that flags set, not yet converted, with the files of `config_path` if there are any."""
    if {"-h", "--help"} & set(argv):
        _show_help(settings_class, program, description)
    flags = _flags(settings_class) | {"config_path": {"nargs": "+", "action": "extend"}}
    parser, words = _Parser(argument_default=argparse.SUPPRESS), []
    for name, options in flags.items():
        parser.add_argument(f"--{name}", **options)
    for word in argv:
        flag, equals, value = word.partition("=")
        if flag.startswith("--") and " " not in flag:
            if (name := normal_key(flag[2:])) not in flags:
                convert(_nested(name, word), settings_class)  # names the nearest key
                raise InputError(f"Unknown flag '--{name}'. {suggestion(name, flags)}")
            word = f"--{name}{equals}{value}"
        words.append(word)
    layers = []
    # Sorted, so that `--group.key` is laid over `--group`.
    for name, given in sorted(vars(parser.parse_args(words)).items()):
        if isinstance(given, list):
            given = [item for entry in given for item in (entry if isinstance(entry, list) else [entry])]
        layers.append(_nested(name, None if given in ("null", ["null"]) else given))
    return merge(*layers)


def over_files(keys: dict[str, Any]) -> dict[str, Any]:
    """`keys` laid over the YAML files that their `config_path` names."""
    keys = json.loads(json.dumps(keys, default=str))  # as YAML would hold them: paths as text, tuples as lists
    files = convert(keys.pop("config_path", None), list[str], "config_path")
    return merge(*(read_yaml(file, RecipeLoader) for file in files), keys)


def parse_settings(settings_class: type[Settings], argv: Sequence[str], program: str, about: str | None) -> Settings:
    return convert(over_files(read_flags(settings_class, argv, program, about)), settings_class)
