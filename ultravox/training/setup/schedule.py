"""When a run logs, validates and saves."""

import math
from dataclasses import dataclass


def interval(setting: float, steps: int) -> int:
    """A setting such as save_steps, which may be a share of `steps`, in steps."""
    return math.ceil(setting * steps) if setting < 1 else int(setting)


@dataclass(frozen=True)
class Schedule:
    steps: int
    logging_steps: float
    val_steps: float
    save_steps: float

    def is_due(self, setting: float, step: int) -> bool:
        every = interval(setting, self.steps)
        return bool(every) and (step % every == 0 or step == self.steps)
