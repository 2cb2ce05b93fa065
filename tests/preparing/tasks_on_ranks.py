"""One rank that runs several `prepare` tasks, and writes down how each ended and which rows it worked on."""

import json
import os
import sys
from pathlib import Path

from ultravox import api
from ultravox.cli.terminal import run_command
from ultravox.preparing.jobs import Job


def main(argv):
    ends, batch = [], Job._batch
    Job._batch = lambda job, rows, *steps: ends[-1]["rows"].extend(rows) or batch(job, rows, *steps)
    for task, keys in json.loads(argv[1]):
        ends.append({"rows": []})
        try:
            ends[-1]["exists"] = api.prepare(task, **keys).exists()
        except api.InputError as error:
            ends[-1]["error"] = str(error)
    Path(argv[0], f"{os.environ['RANK']}.json").write_text(json.dumps(ends))


if __name__ == "__main__":
    sys.exit(run_command(main))
