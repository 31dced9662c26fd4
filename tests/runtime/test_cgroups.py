"""A run keeps within the memory and CPU time that its control groups allow."""

import pytest

from opcov.runtime import cgroups
from opcov.runtime.resources import Resources

GIB = 1 << 30
# The process's groups, the mounts, and the files under them.
LAYOUTS = {
    "a Slurm job on version 2": (
        "0::/slurm/job/step",
        ["/ {}/all rw - cgroup2 cgroup2 rw"],
        {
            "all/slurm/job/step/memory.max": "max",
            "all/slurm/job/step/cpu.max": "max 100000",
            "all/slurm/job/memory.max": GIB,
            "all/slurm/job/cpu.max": "250000 100000",
            "all/slurm/other/memory.max": 1,
        },
    ),
    "a Slurm job on version 1": (
        "4:memory:/slurm/job\n2:cpu,cpuacct:/slurm/job\n0::/",
        ["/ {}/m rw shared:1 - cgroup cgroup rw,memory", "/ {}/c rw - cgroup none rw,cpu,cpuacct"],
        {
            "m/memory.limit_in_bytes": 2**63 - 4096,
            "m/slurm/job/memory.limit_in_bytes": GIB,
            "c/cpu.cfs_quota_us": -1,
            "c/cpu.cfs_period_us": 100000,
            "c/slurm/cpu.cfs_quota_us": 300000,
            "c/slurm/cpu.cfs_period_us": 100000,
        },
    ),
    "a container that sees only its own group": (
        "0::/docker/abc",
        ["/docker/abc {}/all ro - cgroup2 cgroup2 rw"],
        {"all/memory.max": GIB, "all/cpu.max": "300000 100000"},
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_tightest_limit_above_the_process_holds(layout, tmp_path, monkeypatch):
    groups, mounts, files = LAYOUTS[layout]
    table = "\n".join(f"36 27 0:32 {mount.format(tmp_path)}" for mount in mounts)
    for name, content in {"cgroup": groups, "mountinfo": table, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(cgroups, "_PROCESS", tmp_path)
    assert Resources().memory_bytes(1) == int(0.8 * GIB)
    assert Resources().worker_count() == 1
    assert list(cgroups.core_limits()) == [3]


def test_a_system_without_cgroups_has_no_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "_PROCESS", tmp_path)
    assert [*cgroups.memory_limits(), *cgroups.core_limits()] == []
