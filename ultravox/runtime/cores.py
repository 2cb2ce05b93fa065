"""How many cores this process may use, and the settings that keep its threads to them. Imports no heavy library."""

import contextlib
import math
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_THREADS = "OMP_NUM_THREADS"
# Holds the thread count if we chose it, so that a launcher can tell it from the user's.
_OUR_THREADS = "ULTRAVOX_DEFAULT_THREADS"


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), field)


def _control_groups(process: Path) -> Iterator[Path]:
    """The folders of the process's cgroup and of those above it, as each of their quotas binds it."""
    # Version 2 names no controller.
    lines = (line.split(":", 2) for line in os.fsdecode((process / "cgroup").read_bytes()).splitlines())
    groups = {controller: PurePosixPath(path) for _, names, path in lines for controller in names.split(",")}
    for line in os.fsdecode((process / "mountinfo").read_bytes()).splitlines():
        place, _, system = (part.split(" ") for part in line.partition(" - "))
        controller = "" if system[0] == "cgroup2" else "cpu"
        if system[0] in ("cgroup", "cgroup2") and controller in {"", *system[-1].split(",")} & groups.keys():
            # A container sees only its own part of the tree, whose top is `root`.
            root, mount, group = _unescaped(place[3]), Path(_unescaped(place[4])), groups[controller]
            own = group.relative_to(root) if group.is_relative_to(root) else PurePosixPath()
            yield from (mount / folder for folder in (own, *own.parents))


def _quota_of(group: Path) -> float:
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):  # "max" is no number, and no limit
            quota, period = (int(word) for name in names for word in (group / name).read_text().split())
            if quota > 0:
                return quota / period
    return math.inf


def cpu_quota(process: Path = Path("/proc/self")) -> float:
    """The cores' worth of time that a container allows. It still shows all of the machine's cores."""
    try:
        return min(map(_quota_of, _control_groups(process)), default=math.inf)
    except OSError:  # only Linux has cgroups
        return math.inf


def _visible_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_cores() -> int:
    return max(round(min(_visible_cores(), cpu_quota())), 1)


def user_set_threads() -> bool:
    return os.environ.get(_THREADS, "") not in ("", os.environ.get(_OUR_THREADS))


def threads_for_each_of(processes: int) -> dict[str, str]:
    """The variables that divide the cores between processes, unless the user chose a thread count."""
    count = str(max(usable_cores() // processes, 1))
    return {} if user_set_threads() else {_THREADS: count, _OUR_THREADS: count}


def share_the_machine() -> None:
    """OpenMP reads its variables once, as torch loads."""
    # A thread that spins while it waits takes the core from the very thread that it waits for, if the machine is busy.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
        # A brief spin spans the gap between two operators. Waking a virtual machine's idle core takes far longer.
        os.environ.setdefault("GOMP_SPINCOUNT", "800")
    if os.environ.get(_THREADS) or os.environ.get("MKL_NUM_THREADS") or (cores := usable_cores()) == _visible_cores():
        return
    import psutil

    threads = min(cores, psutil.cpu_count(logical=False) or cores)  # torch would not use hyperthreads either
    os.environ[_THREADS] = os.environ[_OUR_THREADS] = str(threads)
    if (torch := sys.modules.get("torch")) and torch.get_num_threads() > threads:
        torch.set_num_threads(threads)
