"""Uploads an export to the Hub, and checks what arrived."""

import contextlib
import filecmp
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import torch
import transformers

from ultravox.model.audio.processor import UltravoxProcessor
from ultravox.model.audio.waveforms import SAMPLE_RATE
from ultravox.model.chat.messages import DEFAULT_PROMPT
from ultravox.model.input_errors import InputError, first_line
from ultravox.model.listening.hint_config import CARRIED_FOLDERS
from ultravox.model.network.composite import UltravoxModel
from ultravox.model.weights.published_layout import ADAPTER_CONFIG, ADAPTER_WEIGHTS, DEFAULTS_FILE

log = logging.getLogger(__name__)

# An earlier export's weights, which a loader might take in place of the new ones.
_REPLACED_FILES = ["model*.safetensors", "model.safetensors.index.json"]
_REPLACED_FILES += [f"{name}/*" for name in CARRIED_FOLDERS.values()]
_REPLACED_STOCK_FILES = [*_REPLACED_FILES, "consolidated.safetensors", ADAPTER_CONFIG, ADAPTER_WEIGHTS]


@contextlib.contextmanager
def _explained_failures(repo: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the client, its HTTP library and its transfer backends share no base class
        causes: list[Any] = [error, error.__cause__]
        statuses = {getattr(getattr(cause, "response", None), "status_code", None) for cause in causes}
        if statuses & {401, 403}:
            raise InputError(
                f"The Hub refused the token for {repo}. Run `hf auth login` with a token that may write there."
            ) from error
        raise InputError(
            f"The upload to {repo} did not finish ({first_line(error)}). Run the same command again: large files "
            "that arrived are not sent twice."
        ) from error


def claim_repository(repo: str, public: bool) -> str:
    """Create it if need be, and return its full id. Done first, so that a bad token costs no export."""
    api = huggingface_hub.HfApi()
    with _explained_failures(repo):
        repo = api.create_repo(repo, private=not public, exist_ok=True).repo_id
        private = api.model_info(repo).private
    if not private and not public:
        raise InputError(f"{repo} exists and is public. Add --public to upload there, or choose another name.")
    if private and public:
        raise InputError(f"{repo} exists and is private. Make it public on the Hub, or leave out --public.")
    return repo


@torch.no_grad()
def _probe(model: Any, processor: Any) -> torch.Tensor:
    text = processor.chat.render([{"role": "user", "content": DEFAULT_PROMPT}])
    clip = np.random.default_rng(0).uniform(-0.3, 0.3, SAMPLE_RATE).astype(np.float32)
    return model(**processor(text, [clip])).logits[0, -1]


def _check_upload(folder: Path, copy: Path, repo: str, loads: bool) -> None:
    # Files first, so that no code is run but what was just written.
    for name in (file.relative_to(folder) for file in folder.rglob("*") if file.is_file()):
        if not (copy / name).is_file() or not filecmp.cmp(folder / name, copy / name, shallow=False):
            raise InputError(f"{name} in {repo} differs from what was sent. Do not use it; upload again.")
    if loads:
        wanted = _probe(UltravoxModel.from_pretrained(folder), UltravoxProcessor.from_pretrained(folder))
        pipe = transformers.pipeline(model=str(copy), trust_remote_code=True, device="cpu")
        if not torch.allclose(_probe(pipe.model, pipe.processor), wanted, atol=1e-3):
            raise InputError(
                f"{repo} answers differently from the export. Another file there may override one of ours."
            )


def upload(folder: Path, repo: str, loads: bool) -> None:
    """With `loads`, the folder is a pipeline, and the copy's output is compared too."""
    api = huggingface_hub.HfApi()
    replaced = _REPLACED_FILES if loads else _REPLACED_STOCK_FILES if (folder / DEFAULTS_FILE).exists() else None
    # Beside the export, where there was room for it, and never from a cache that might hold our own copy.
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".upload-check-") as scratch:
        with _explained_failures(repo):
            commit = api.upload_folder(
                repo_id=repo, folder_path=folder, commit_message="Upload the model", delete_patterns=replaced
            )
            copy = api.snapshot_download(
                repo, revision=commit.oid, local_dir=Path(scratch, "copy"), force_download=True
            )
        _check_upload(folder, Path(copy), repo, loads)
    log.info("Uploaded %s. A fresh download has the same files%s.", repo, " and the same output" if loads else "")
