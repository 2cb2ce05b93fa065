"""Finds and merges Home Assistant's sentence files: custom ones, a checkout of its intents, or their packaged JSON."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ultravox.cli.typed_values import suggestion
from ultravox.cli.yaml_files import SettingsLoader, read_yaml
from ultravox.model.chat.json_text import parse_json
from ultravox.model.input_errors import InputError

Content = dict[str, Any]
_MAX_JSON_BYTES = 16 << 20
_SECTIONS = {"intents", "lists", "expansion_rules", "skip_words", "wording", "responses", "settings"}


class _AsTyped(SettingsLoader):
    """YAML reads 6:45 as 405, 007 as 7 and off as false. Here a value is text, unless JSON writes it the same."""


_AsTyped.yaml_implicit_resolvers = {}
for _tag, _pattern in {
    "int": r"0|-?[1-9]\d*",
    "float": r"-?(0|[1-9]\d*)\.(0|\d*[1-9])",
    "bool": "true|True|false|False",
    "null": "null|~|",
    "merge": "<<",
}.items():
    _AsTyped.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"({_pattern})$", re.ASCII), None)


def as_mapping(value: Any, place: str) -> Content:
    if value is not None and not isinstance(value, dict):
        raise InputError(f"{place} must hold `key: value` lines, not {value!r:.60}.")
    if any(isinstance(key, bool) for key in value or {}):
        raise InputError(f"{place} has a key that YAML reads as true or false. Put it in quotes.")
    return {str(key): item for key, item in (value or {}).items()}


def as_items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def as_text(value: Any, place: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float) or not str(value).strip():
        raise InputError(
            f"{place} must be text, but YAML reads it as {value!r:.60}. "
            "Put quotes around true, false and null, and around a template that begins with { or [."
        )
    return str(value).strip()


def as_json(value: Any, place: str) -> Any:
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise InputError(f"{place} is {value!r:.60}, which JSON cannot hold. Put it in quotes.") from error


def merged(old: Any, new: Any, place: str) -> Any:
    """As Home Assistant merges files: mappings key by key, lists end to end, and otherwise the later value."""
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: merged(old.get(key), value, place) for key, value in new.items()}
    if isinstance(old, list) and isinstance(new, list):
        return old + new
    if new is not None and isinstance(old, dict | list):
        raise InputError(f"{place} gives {new!r:.60} where an earlier file has {old!r:.60}.")
    return old if new is None else new


def read_file(file: Path) -> Content:
    if file.suffix.lower() != ".json":
        return read_yaml(file, _AsTyped)
    try:
        if file.stat().st_size > _MAX_JSON_BYTES:
            raise ValueError(f"it is over {_MAX_JSON_BYTES >> 20} MiB")
        return as_mapping(parse_json(file.read_bytes()), str(file))
    except (OSError, ValueError) as error:
        raise InputError(f"{file} cannot be read as JSON: {error}.") from error


def _code(language: Any) -> str:
    return str(language).strip().lower().replace("_", "-")


def _yaml_files(folder: Path, pattern: str = "[!.]*.y*ml") -> list[Path]:
    return sorted(folder.glob(pattern))


def _published_languages(path: Path) -> dict[str, Path]:
    """What a checkout or the package has for each language: a folder of sentences, or one file. Others have none."""
    if (path / "sentences").is_dir() and (path / "intents.yaml").is_file():
        return {_code(one.name): one for one in sorted((path / "sentences").iterdir()) if one.is_dir()}
    folder = next((one for one in (path / "data", path) if (one / "en.json").is_file()), None)
    return {_code(one.stem): one for one in sorted(folder.glob("*.json"))} if folder else {}


class TemplateFiles:
    """`content` is what `paths` hold in one language. Files that cannot be used add to `problems`."""

    def __init__(self, paths: Sequence[str], language: str | None) -> None:
        self.content: Content = {}
        self.problems: list[str] = []
        places = [Path(given).expanduser() for given in paths]
        published = {path: languages for path in places if (languages := _published_languages(path))}
        own = {path: list(self._own_layers(path, language)) for path in places if path not in published}
        stated = {_code(one["language"]) for layers in own.values() for _, one in layers if one.get("language")}
        if len(stated := stated | ({_code(language)} if language else set())) > 1:
            raise InputError(
                f"The files mix the languages {' and '.join(sorted(stated))}. Give those of one, or choose among a "
                "folder's with --language."
            )
        for path in places:
            for file, layer in own[path] if path in own else self._published_layers(path, published[path], stated):
                try:
                    self.content = merged(self.content, layer, str(file))
                except InputError as error:
                    self.problems.append(str(error))
        self.content["language"] = self.content.get("language") or language or "en"

    def _read(self, files: list[Path]) -> Iterator[tuple[Path, Content]]:
        for file in files:
            try:
                yield file, read_file(file)
            except InputError as error:
                self.problems.append(str(error))

    def _own_layers(self, path: Path, language: str | None) -> Iterator[tuple[Path, Content]]:
        files = _yaml_files(path, "**/[!.]*.y*ml") if path.is_dir() else [path]
        if not files or not path.exists():
            raise InputError(f"{path} is neither a file of sentence templates nor a folder with some.")
        for file, layer in self._read(files):
            if language and path.is_dir() and _code(layer.get("language") or language) != _code(language):
                continue
            if "data" in layer:
                self.problems.append(
                    f"{file} has sentences and no intent. If it is from Home Assistant's repository, give the folder "
                    "that holds `sentences` and intents.yaml."
                )
            elif layer.keys() - {"language"} and not layer.keys() & _SECTIONS:
                self.problems.append(f"{file} has no `intents`, `lists`, `expansion_rules`, `skip_words` or `wording`.")
            yield file, layer

    def _published_layers(
        self, root: Path, languages: dict[str, Path], stated: set[str]
    ) -> Iterator[tuple[Path, Content]]:
        if not stated and len(languages) > 1:
            raise InputError(f"{root} has several languages. Choose one with --language: {', '.join(languages)}.")
        if (code := min(stated or languages)) not in languages:
            raise InputError(f"{root} has no sentences in the language '{code}'. {suggestion(code, languages)}")
        if (own := languages[code]).is_file():
            yield from self._read([own])
            return
        folders = (root / "lists", root / "lists" / own.name, root / "rules" / own.name, own)
        yield from self._read([file for folder in folders for file in _yaml_files(folder)])
        schemas = read_file(root / "intents.yaml")  # whose keys come in lower case
        for file, layer in self._read(_yaml_files(own, "*/[!.]*.y*ml")):
            schema = as_mapping(schemas.get(file.parent.name.lower()), f"{file.parent.name} of intents.yaml")
            groups = ((schema.get("slot_combinations") or {}).get(file.stem) or {}).get("name_domain_groups") or {}
            data = [_with_domains(block, groups) for block in as_items(layer.get("data"))]
            intent = {"description": schema.get("description"), "data": data}
            yield file, {"language": own.name, "intents": {file.parent.name: intent}}


def _with_domains(block: Any, groups: Content) -> Any:
    """In a checkout, `name_domains` may name a group of them."""
    named = block.get("name_domains") if isinstance(block, dict) else None
    return block | {"name_domains": groups[named]} if isinstance(named, str) and named in groups else block
