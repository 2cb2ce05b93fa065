"""Sharing a machine: OpenMP's wait policy, and a container's CPU quota."""

import math
import os
import subprocess
import sys

import pytest

from ultravox.cli.launcher import launch
from ultravox.runtime import cores

OURS = ("OMP_WAIT_POLICY", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "GOMP_SPINCOUNT", "ULTRAVOX_DEFAULT_THREADS")
V2, V1 = "cgroup2 cgroup2 rw", "cgroup cgroup rw,cpu,cpuacct"


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("groups", "root", "system", "files", "quota"),
    [
        ("0::/", "/", V2, {"cpu.max": "250000 100000"}, 2.5),
        ("0::/", "/", V2, {"cpu.max": "max 100000"}, math.inf),
        ("0::/pod/box", "/", V2, {"pod/cpu.max": "100000 50000", "pod/box/cpu.max": "max 100000"}, 2),
        ("0::/pod/box", "/", V2, {"pod/cpu.max": "800000 100000", "pod/box/cpu.max": "300000 100000"}, 3),
        ("0::/pod/box", "/", V2, {"other/cpu.max": "100000 100000"}, math.inf),
        ("4:cpuset:/x\n3:cpu,cpuacct:/docker/a\n0::/", "/docker/a", V1, v1(".", 400000), 4),
        ("3:cpu,cpuacct:/docker/a/job", "/docker/a", V1, v1(".", 400000) | v1("job", 50000), 0.5),
        ("3:cpu,cpuacct:/slurm/job/step", "/", V1, v1("slurm/job", 600000) | v1("slurm/job/step", -1), 6),
        ("3:cpu,cpuacct:/", "/", V1, v1(".", -1), math.inf),
        ("3:cpu:/\n2:cpuset:/", "/", "cgroup cgroup rw,cpuset", v1(".", 100000), math.inf),
    ],
)
def test_the_tightest_quota_above_the_process_binds_it(groups, root, system, files, quota, tmp_path):
    mount = tmp_path / "control groups"
    for name, content in files.items():
        (mount / name).parent.mkdir(parents=True, exist_ok=True)
        (mount / name).write_text(f"{content}\n")
    written = str(mount).replace(" ", "\\040")
    (tmp_path / "cgroup").write_text(f"{groups}\n")
    (tmp_path / "mountinfo").write_text(
        f"20 1 8:1 / / rw shared:1 - ext4 /dev/sda rw\n37 20 0:33 {root} {written} rw shared:2 - {system}\n"
    )
    assert cores.cpu_quota(tmp_path) == quota
    assert cores.cpu_quota(tmp_path / "absent") == math.inf


@pytest.fixture
def container(monkeypatch):
    """A quota of 4 on a machine of 64 cores, and none of our variables set."""
    monkeypatch.setattr(os, "environ", {name: value for name, value in os.environ.items() if name not in OURS})
    monkeypatch.setattr(cores, "_visible_cores", lambda: 64)
    monkeypatch.setattr(cores, "cpu_quota", lambda: 4.0)
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 32)


@pytest.mark.parametrize(
    ("given", "alone", "each"),
    [({}, "4", "2 PASSIVE"), ({"OMP_NUM_THREADS": "4", "OMP_WAIT_POLICY": "ACTIVE"}, "4", "4 ACTIVE")],
)
def test_ranks_divide_the_quota_unless_the_user_chose(given, alone, each, container, tmp_path):
    os.environ.update(given)
    cores.share_the_machine()
    assert (cores.usable_cores(), os.environ["OMP_NUM_THREADS"]) == (4, alone)
    assert ("GOMP_SPINCOUNT" in os.environ) == (not given)
    said = "e['OMP_NUM_THREADS'] + ' ' + e['OMP_WAIT_POLICY']"
    launch(["-c", f"from os import environ as e; open({str(tmp_path)!r} + '/' + e['RANK'], 'w').write({said})"], 2)
    assert [file.read_text() for file in tmp_path.iterdir()] == [each, each]


def test_a_torch_that_is_already_loaded_keeps_to_the_quota(container):
    import torch

    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(32)
        cores.share_the_machine()
        assert torch.get_num_threads() == 4
    finally:
        torch.set_num_threads(threads)


@pytest.mark.skipif(sys.platform != "linux", reason="the spin count is GNU OpenMP's")
def test_the_openmp_that_torch_loads_spins_only_briefly():
    variables = {name: value for name, value in os.environ.items() if name not in OURS} | {"OMP_DISPLAY_ENV": "verbose"}
    words = [sys.executable, "-c", "from ultravox import api; import torch"]
    assert "GOMP_SPINCOUNT = '800'" in subprocess.run(words, env=variables, capture_output=True, text=True).stderr
