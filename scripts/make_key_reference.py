"""Writes docs/keys.md from the settings dataclasses. Run it after changing a key or its docstring."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from simple_parsing.docstring import get_attribute_docstring

from ultravox.evaluation.settings import EvaluateSettings
from ultravox.plan import PlanSettings
from ultravox.preparing.settings import TASKS
from ultravox.publishing.settings import ExportSettings
from ultravox.serving.reply_settings import InferSettings
from ultravox.serving.settings import DemoSettings, ServeSettings
from ultravox.training.setup.settings import TrainSettings

PAGE = Path(__file__).parents[1] / "docs" / "keys.md"
_INTRODUCTION = """# Keys

Each key is a flag, and a key of a `--config_path` file. `scripts/make_key_reference.py` writes this page from the
code. Other pages have the fields of [`data_sets`](data.md) and the keys of [`bench`](performance.md#bench).
"""


def _rows(settings: Any, prefix: str, groups_seen: dict[type, str]) -> list[str]:
    rows = []
    for field in dataclasses.fields(settings):
        name, value = prefix + field.name, getattr(settings, field.name)
        if not dataclasses.is_dataclass(value):
            meaning = get_attribute_docstring(type(settings), field.name).docstring_below.strip().replace("|", "\\|")
            default = (
                "" if value in (None, "", [], {}) else f"`{value if isinstance(value, str) else json.dumps(value)}`"
            )
            rows.append(f"| `{name}` | {default} | {meaning.replace('<', '&lt;')} |")
        elif (first := groups_seen.setdefault(type(value), name)) == name:
            rows += _rows(value, f"{name}.", groups_seen)
        else:
            rows.append(f"| `{name}` | | The same keys as `{first}`. |")
    return rows


def render() -> str:
    commands = {"train": TrainSettings, "evaluate": EvaluateSettings, "infer": InferSettings}
    tables = {name: _rows(settings(), "", {}) for name, settings in (commands | {"export": ExportSettings}).items()}
    tables["plan (beside train's)"] = [row for row in _rows(PlanSettings(), "", {}) if row not in tables["train"]]
    for name, settings in {"serve": ServeSettings(), "demo": DemoSettings()}.items():
        tables[f"{name} (beside infer's)"] = [row for row in _rows(settings, "", {}) if row not in tables["infer"]]
    tables |= {f"prepare {task}": _rows(settings(), "", {}) for task, settings in TASKS.items()}
    check = [row for row in tables.pop("prepare check") if row not in tables["train"]]
    tables["prepare check (beside train's)"] = check
    header = "| Key | Default | Meaning |\n|---|---|---|\n"
    return _INTRODUCTION + "".join(f"\n## {name}\n\n{header}" + "\n".join(rows) + "\n" for name, rows in tables.items())


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
