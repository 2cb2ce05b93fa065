"""Fetches a model that is stored as a Weights & Biases artifact."""

import contextlib
import functools
import tempfile
from pathlib import Path

from ultravox.model.input_errors import InputError, first_line, require

_SCHEME = "wandb://"


def local_source(source: str) -> str:
    """The folder that holds a wandb:// model. Any other source is returned as it is."""
    return _download(source.removeprefix(_SCHEME)) if source.startswith(_SCHEME) else source


# Once for each process, so that an alias such as `latest` cannot move between reading the config and the weights.
@functools.cache
def _download(name: str) -> str:
    if name.count("/") != 2 or ":" not in name:
        raise InputError(f"'{_SCHEME}{name}' must have the form {_SCHEME}entity/project/artifact:version.")
    wandb, cache = require("wandb", "A wandb:// model"), Path("~/.cache/ultravox/wandb").expanduser()
    try:
        artifact = wandb.Api().artifact(name)
        folder = cache / artifact.digest
        if not folder.exists():
            cache.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=cache) as scratch:
                downloaded = Path(artifact.download(str(Path(scratch, "model"))))
                with contextlib.suppress(OSError):  # another rank was first
                    downloaded.rename(folder)
    except (wandb.Error, ValueError, OSError) as error:
        raise InputError(
            f"Cannot fetch {_SCHEME}{name}: {first_line(error)} Check the name, and run `wandb login`."
        ) from error
    return str(folder)
