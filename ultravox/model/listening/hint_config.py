"""How a model's hints are made and written: `hint_config` in its config.json."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ultravox.model.input_errors import InputError, require
from ultravox.model.weights.model_files import read_config_file

HINT_FIELD = "{hint}"
# The subfolders in which an export holds a Whisper or a rescorer that was a local folder. It names them as ./NAME.
CARRIED_FOLDERS = {"model": "hint_whisper", "rescorer": "hint_rescorer"}


def with_carried_folders(stored: dict[str, Any], source: str, **hub_options: Any) -> dict[str, Any]:
    """The config.json of the model `source`, with each of those subfolders as an absolute path."""
    hints = stored.get("hint_config") or {}
    if not (carried := {key: name for key, name in CARRIED_FOLDERS.items() if hints.get(key) == f"./{name}"}):
        return stored
    folder = (Path(source) if Path(source).is_file() else read_config_file(source, "model", **hub_options)).parent
    if not Path(source).exists():
        subfolder = hub_options.pop("subfolder", "")
        patterns = [Path(subfolder, name, "*").as_posix() for name in carried.values()]
        hub = require("huggingface_hub", "A model on the Hub")
        hub.snapshot_download(source, allow_patterns=patterns, **hub_options)
    return stored | {"hint_config": hints | {key: str((folder / name).resolve()) for key, name in carried.items()}}


@dataclass(frozen=True)
class HintConfig:
    """`model` names Whisper a second time, since an export may hold a changed encoder in place of its id.

    The other fields are the training keys of the same names.
    """

    model: str
    revision: str | None = None
    language: str | None = None
    lowercase: bool = False
    template: str = f"\nTranscript: {HINT_FIELD}"
    silence_secs: float = 8.0
    context: str | None = None
    mute_if_empty: bool = False
    trust: float = 0.0
    beams: int = 1
    rescorer: str | None = None
    rescorer_revision: str | None = None
    tool_spelling: bool = False
    for_typed_turns: bool = False

    @classmethod
    def read(cls, stored: dict[str, Any]) -> "HintConfig":
        if unknown := stored.keys() - {field.name for field in dataclasses.fields(cls)}:
            raise InputError(f"The model's hint_config has the unknown key '{min(unknown)}'.")
        return cls(**stored)

    @property
    def decoding(self) -> tuple[Any, ...]:
        """All that Whisper's transcript of a clip depends on."""
        search = (self.beams, self.rescorer and self.rescorer_revision) if self.beams > 1 else ()
        return (self.revision, self.language, self.silence_secs, *([self.context] if self.context else []), *search)


@dataclass(frozen=True)
class Cue:
    """What a caller knows of a clip: terms that it may hold, the languages that it may be in, and earlier text.

    `values` are those that the request's tools list.
    """

    hot_words: tuple[str, ...] = ()
    languages: tuple[str, ...] = ()
    context: str = ""
    values: tuple[str, ...] = ()
