"""The process that runs one scenario: `python -m ultravox.benchmark.one_scenario SCENARIO.json RESULT.json`."""

import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from ultravox.cli.launcher import exit_with_launcher, launch, started_by_launcher
from ultravox.cli.processes import processes_to_start
from ultravox.cli.terminal import run_command
from ultravox.cli.value_checks import one_of


def main(argv: Sequence[str]) -> int:
    keys = json.loads(Path(argv[0]).read_bytes())
    backend = "fsdp" if keys.get("use_fsdp") else keys.get("backend", "auto")
    if (count := processes_to_start(backend, keys.get("num_processes"), keys.get("device", "auto"))) > 1:
        launch(["-m", "ultravox.benchmark.one_scenario", *argv], count)
        return 0
    if started_by_launcher():
        exit_with_launcher()
    fast = one_of("path", keys.pop("path", "fast"), ("fast", "baseline")) == "fast"
    # Imported apart, so that a synthetic scenario needs none of the data libraries.
    if keys.pop("synthetic", False):
        from ultravox.benchmark.synthetic import run_synthetic

        result = run_synthetic(keys, fast)
    else:
        from ultravox.benchmark.recorded import run_recorded

        result = run_recorded(keys, fast)

    from ultravox.runtime.hardware import choose_device, device_name

    if os.environ.get("RANK", "0") == "0":
        hardware = device_name(choose_device(keys.get("device", "auto")))
        Path(argv[1]).write_text(json.dumps(result | {"hardware": hardware}))
    return 0


if __name__ == "__main__":
    sys.exit(run_command(main))
