"""Parses JSON that comes from users."""

import json
from typing import Any

# What walks a value later, such as a chat template or pickle, runs out of stack long before the parser does.
MAX_DEPTH = 100


def parse_json(text: str | bytes, **options: Any) -> Any:
    """Raises ValueError, for a value that is nested too deeply too."""
    too_deep = ValueError(f"it is nested more than {MAX_DEPTH} deep")
    try:
        value = json.loads(text, **options)
    except RecursionError:
        raise too_deep from None
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nests = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        if not (level := [item for nest in nests for item in nest if isinstance(item, dict | list)]):
            return value
    raise too_deep
