import json
import re

import pytest
import wandb

from tests import runs
from ultravox.training.step import StepRunner


@pytest.mark.parametrize(("steps", "count"), [(5, 2), (2, 9)])
def test_a_profile_says_where_a_steps_time_went_and_changes_nothing(steps, count, rows, tmp_path):
    run = runs.train(tmp_path / "run", rows, **runs.KL, max_steps=steps, profile_steps=count)
    runs.assert_same_bits(run, runs.train(tmp_path / "plain", rows, **runs.KL, max_steps=steps))
    table = (run / "profile/steps.md").read_text()
    *parts, rest, whole = map(float, re.findall(r"\| ([\d.]+) \|", table))
    assert "Mean of 2 step" in table and len(parts) == 6 and all(parts) and 0 <= rest < whole / 2
    names = [event.get("name") for event in json.loads((run / "profile/trace.json").read_text())["traceEvents"]]
    assert names.count("optimizer") == 2 and {"data", "encoder", "teacher", "student", "loss"} < set(names)


def test_wandb_hears_that_a_run_failed(rows, tmp_path, monkeypatch):
    codes, finish = [], wandb.Run.finish
    monkeypatch.setattr(wandb.Run, "finish", lambda run, exit_code: codes.append(exit_code) or finish(run, exit_code))
    monkeypatch.setattr(StepRunner, "step", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        runs.train(tmp_path, rows, report_logs_to="wandb")
    assert codes == [1]
