"""The file of code that a saved folder carries, so that it loads without this package."""

import importlib
from pathlib import Path

CODE_MODULE = "ultravox_model"
OLDEST_TRANSFORMERS = "5.12"


def write_code(folder: Path, unused: frozenset[str]) -> None:
    """`unused` names classes that this model never makes, which are left out."""
    if Path(__file__).stem == CODE_MODULE:  # a model that was loaded from that file is saved again
        code = Path(__file__).read_text(encoding="utf-8")
    else:
        # By name, as transformers would demand this package of every user if a plain import named it.
        code = importlib.import_module("ultravox.model.bundling").bundle(OLDEST_TRANSFORMERS, unused)
    (folder / f"{CODE_MODULE}.py").write_text(code, encoding="utf-8")
