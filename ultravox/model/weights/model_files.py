"""Finds the files of a model in a folder or on the Hub, and names the exact version that they are."""

import hashlib
import json
from pathlib import Path
from typing import Any

import transformers
from safetensors import SafetensorError, safe_open
from transformers.utils import cached_file

from ultravox.model.input_errors import InputError, first_line

LOCAL_REVISION = "local-"
_NOTES = ("transformers_version", "_name_or_path")
_SAMPLES_PER_FILE = 1024
_SAMPLE_BYTES = 4096


def hub_revision(revision: str | None) -> str | None:
    return None if revision is None or revision.startswith(LOCAL_REVISION) else revision


def portable_id(source: str) -> str:
    """A folder as an absolute path, so that the saved model finds it from anywhere."""
    folder = Path(source).expanduser()
    return str(folder.resolve()) if folder.is_dir() else source


def read_config_file(source: str, role: str, **hub_options: Any) -> Path:
    if Path(source).is_dir():
        if not (Path(source) / "config.json").is_file():
            raise InputError(f"The {role} folder '{source}' holds no config.json. Give the folder of a saved model.")
        return Path(source) / "config.json"
    if Path(source).is_absolute() or source.startswith(".") or source.count("/") > 1:
        raise InputError(f"The {role} folder '{source}' does not exist. Check the path.")
    try:
        return Path(str(cached_file(source, "config.json", **hub_options)))
    except (OSError, ValueError) as error:
        raise InputError(
            f"The {role} '{source}' is neither a folder nor a Hub model that can be reached. Check the spelling; "
            f"for a gated or private model, run `hf auth login`. ({first_line(error)})"
        ) from error


def read_backbone_config(source: str, role: str, revision: str | None = None, **hub_options: Any) -> Any:
    file = read_config_file(source, role, revision=hub_revision(revision), **hub_options)
    try:
        return transformers.AutoConfig.from_pretrained(file.parent, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(f"transformers cannot read the {role} '{source}': {first_line(error)}") from error


def current_revision(source: str, role: str) -> str:
    """A Hub model's commit hash, or a fingerprint of a folder's weights and config that survives copying."""
    folder = read_config_file(source, role).parent
    if not Path(source).is_dir():
        return folder.name
    digest = hashlib.sha256()
    for file in sorted([*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")]):
        size = file.stat().st_size
        with file.open("rb") as stream:
            # Samples, because every rank would otherwise read all of a 140 GB model at each start.
            for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES_PER_FILE)):
                stream.seek(offset)
                digest.update(stream.read(_SAMPLE_BYTES))
    try:
        described = json.loads((folder / "config.json").read_bytes())
    except ValueError as error:
        raise InputError(f"The config.json of the {role} folder '{source}' is not valid JSON: {error}.") from error
    described = json.dumps({key: value for key, value in described.items() if key not in _NOTES}, sort_keys=True)
    return f"{LOCAL_REVISION}{digest.hexdigest()[:32]}-{hashlib.sha256(described.encode()).hexdigest()[:16]}"


def is_same_revision(earlier: Any, now: Any) -> bool:
    """Format 1's fingerprints end after the weights."""
    return earlier == now or (str(earlier).startswith(LOCAL_REVISION) and str(now).startswith(f"{earlier}-"))


def check_revision(source: str, role: str, revision: str | None) -> None:
    if not (revision and revision.startswith(LOCAL_REVISION)):
        return
    if not is_same_revision(revision, now := current_revision(source, role)):
        changed = "config.json" if revision.startswith(now.rpartition("-")[0]) else "weights"
        raise InputError(
            f"The {changed} in the {role} folder '{source}' changed after this model was trained. Restore the folder, "
            f"or remove {role}_revision from the model's config.json to accept it as it is."
        )


def weight_files(source: str, **hub_options: Any) -> list[str]:
    def fetch(name: str) -> str | None:
        return cached_file(source, name, _raise_exceptions_for_missing_entries=False, **hub_options)

    if single := fetch("model.safetensors"):
        return [single]
    if index := fetch("model.safetensors.index.json"):
        names = sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values()))
        return [str(cached_file(source, name, **hub_options)) for name in names]
    raise InputError(f"'{source}' holds no model.safetensors. If it is an unfinished run, give one of its checkpoints.")


def open_weights(source: str, **hub_options: Any) -> dict[str, Any]:
    """Every stored tensor as a lazy slice: `weights[name][...]` reads it, and an index reads only that part."""
    weights = {}
    for file in weight_files(source, **hub_options):
        try:
            handle = safe_open(file, framework="pt")
        except SafetensorError as error:
            raise InputError(f"The weights file {file} is damaged ({error}). Copy or download it again.") from error
        weights.update({name: handle.get_slice(name) for name in handle.keys()})  # noqa: SIM118
    return weights
