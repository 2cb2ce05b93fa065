"""Reads and layers YAML files of settings."""

import itertools
import logging
from pathlib import Path
from typing import Any

import yaml

from ultravox.cli.typed_values import normal_key
from ultravox.model.input_errors import InputError

log = logging.getLogger(__name__)

_MAX_FILE_BYTES = 1 << 20
_MAX_DEPTH = 50
_MAX_DIGITS = 100
# In characters and values, with each alias written out.
_MAX_EXPANDED_SIZE = 4 << 20


class SettingsLoader(yaml.SafeLoader):
    """Refuses repeated keys, and what would grow without bound. No setting is a date, so a date stays text."""

    def __init__(self, stream: str | bytes, source: str = "") -> None:
        super().__init__(stream)
        self.source, self._open_nodes = source, 0
        self._measures: dict[yaml.Node, tuple[int, int]] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        is_alias, too_deep = self.check_event(yaml.AliasEvent), f"it is nested more than {_MAX_DEPTH} deep"
        self._open_nodes += 1
        if self._open_nodes > _MAX_DEPTH:
            raise yaml.YAMLError(too_deep)
        node: Any = super().compose_node(parent, index)
        self._open_nodes -= 1
        if is_alias and node not in self._measures:
            raise yaml.YAMLError("an alias stands inside what it names")
        if isinstance(node, yaml.ScalarNode):
            self._measures[node] = 1, 4 + len(node.value)
        elif not is_alias:
            children = node.value if isinstance(node, yaml.SequenceNode) else itertools.chain(*node.value)
            depths, sizes = zip((0, 1), *(self._measures[child] for child in children), strict=True)
            self._measures[node] = depth, size = 1 + max(depths), sum(sizes)
            if depth > _MAX_DEPTH or size > _MAX_EXPANDED_SIZE:
                raise yaml.YAMLError(too_deep if depth > _MAX_DEPTH else "its aliases multiply to over 4 MiB")
        return node

    def construct_whole_number(self, node: Any) -> int:
        if len(node.value) > _MAX_DIGITS:  # Python refuses even to print the largest
            raise yaml.YAMLError(f"the number on line {node.start_mark.line + 1} has over {_MAX_DIGITS} digits")
        return self.construct_yaml_int(node)

    def meet_again(self, key: str, line: int) -> None:
        raise yaml.YAMLError(f"the key '{key}' is set twice (line {line})")

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if str(key.value) in seen:
                self.meet_again(str(key.value), key.start_mark.line + 1)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


SettingsLoader.add_constructor("tag:yaml.org,2002:int", SettingsLoader.construct_whole_number)
SettingsLoader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


class RecipeLoader(SettingsLoader):
    """Of a repeated key the last value counts, as in the original Ultravox trainer, whose example recipe has one."""

    def meet_again(self, key: str, line: int) -> None:
        log.warning("%s sets '%.200s' again on line %d. Only the last value counts.", self.source, key, line)


def parse_yaml(text: str | bytes, name: str, loader: type[SettingsLoader] = SettingsLoader) -> Any:
    try:
        return loader(text, name).get_single_data()
    except (yaml.YAMLError, ValueError, LookupError) as error:  # PyYAML lets int() and its own tables raise
        raise InputError(f"{name} is not valid YAML: {' '.join(str(error).split()):.400}") from error


def read_yaml(path: str | Path, loader: type[SettingsLoader] = SettingsLoader) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            text = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read the config file {path}: {error.strerror}.") from error
    if len(text) > _MAX_FILE_BYTES:
        raise InputError(f"{path} is over {_MAX_FILE_BYTES >> 20} MiB, the limit for a YAML file.")
    content = parse_yaml(text, str(path), loader)
    if content is not None and not isinstance(content, dict):
        raise InputError(f"{path} must hold `key: value` lines.")
    return {normal_key(key): value for key, value in (content or {}).items()}


def merge(*layers: dict[str, Any]) -> dict[str, Any]:
    """Mappings merge key by key; lists and other values replace."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            both = isinstance(value, dict) and isinstance(merged.get(key), dict)
            merged[key] = merge(merged[key], value) if both else value
    return merged
