"""Errors that the user can fix, which commands print as one message."""

import importlib
from typing import Any


class InputError(ValueError):
    """A mistake in the user's settings, files or arguments. The message names the cause and the fix."""


class MissingPackage(InputError):
    """No fault of the row or request that first needed it."""


def require(module: str, purpose: str, package: str | None = None) -> Any:
    """Import an optional package. transformers would demand it of every user if a plain import named it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingPackage(f"{purpose} needs a package that is missing: pip install {package or module}") from error


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]
