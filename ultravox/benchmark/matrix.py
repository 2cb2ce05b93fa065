"""Reads a file of scenarios, and runs each in a process of its own."""

import importlib.metadata
import itertools
import json
import logging
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from ultravox.cli.yaml_files import merge, read_yaml
from ultravox.model.input_errors import InputError

log = logging.getLogger(__name__)

Row = dict[str, Any]


def read_scenarios(path: str) -> dict[str, dict[str, Any]]:
    """Each scenario's keys, by name: `defaults`, then an entry of `scenarios`, then one point of its `matrix`."""
    content = read_yaml(path)
    if unknown := content.keys() - {"defaults", "matrix", "scenarios"}:
        raise InputError(f"Unknown key '{min(unknown)}' in {path}. The keys are: defaults, matrix, scenarios.")
    entries, scenarios = content.get("scenarios") or [{}], {}
    if not all(isinstance(part, dict) for part in (*entries, content.get("defaults", {}), content.get("matrix", {}))):
        raise InputError(f"In {path}, defaults and matrix must be mappings, and scenarios a list of them.")
    for entry in entries:
        keys = merge(content.get("defaults", {}), {"matrix": content.get("matrix", {})}, entry)
        name, axes = keys.pop("name", ""), keys.pop("matrix")
        if not isinstance(axes, dict) or not all(isinstance(values, list) and values for values in axes.values()):
            raise InputError(f"In {path}, each key of a matrix takes a list of values.")
        for values in itertools.product(*axes.values()):
            point = dict(zip(axes, values, strict=True))
            label = " ".join([str(name), *(f"{key}={value}" for key, value in point.items())]).strip() or "default"
            if label in scenarios:
                raise InputError(f"{path} has two scenarios named '{label}'. Give each a name of its own.")
            scenarios[label] = merge(keys, point)
    return scenarios


def run_scenario(name: str, keys: dict[str, Any]) -> Row:
    """A scenario that fails is a row that says so."""
    log.info("Running %s", name)
    row: Row = {"scenario": name, "path": keys.get("path", "fast")}
    with tempfile.TemporaryDirectory() as scratch:
        given, result = Path(scratch, "scenario.json"), Path(scratch, "result.json")
        given.write_text(json.dumps(keys))
        words = [sys.executable, "-m", "ultravox.benchmark.one_scenario", str(given), str(result)]
        process = subprocess.run(words, capture_output=True, text=True, errors="replace")
        if process.returncode == 0:
            row |= {"status": "ok", **json.loads(result.read_bytes())}
        else:
            lines = process.stderr.strip().splitlines()
            # The kernel ends a process that takes too much memory with SIGKILL.
            killed = process.returncode in (-9, 137)
            exhausted = any(sign in process.stderr.lower() for sign in ("out of memory", "allocate memory"))
            status = "out of memory" if exhausted else "killed, likely out of memory" if killed else "failed"
            row |= {"status": status, "error": lines[-1] if lines else f"exit status {process.returncode}"}
            log.warning("%s: %s\n%s", name, status, "\n".join(lines[-20:]))
    versions = ", ".join(f"{package} {importlib.metadata.version(package)}" for package in ("torch", "transformers"))
    return row | {"versions": f"Python {sys.version.split()[0]}, {versions}", "keys": json.dumps(keys)}
