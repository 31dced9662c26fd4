"""The limits that Linux control groups put on this process, as containers and Slurm set them."""

import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_PROCESS = Path("/proc/self")


def memory_limits() -> Iterator[int]:
    """In bytes, one for each group that has a limit."""
    for group in _groups("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            if (limit := _read(group / name)).isdigit():
                yield int(limit)


def core_limits() -> Iterator[int]:
    """Each group's quota of CPU time, in whole cores."""
    for group in _groups("cpu"):
        names = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        match " ".join(_read(group / name) for name in names).split():
            case [quota, period] if quota.isdigit():
                yield math.ceil(int(quota) / int(period))


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and its ancestors, in either version of cgroups."""
    own = {}
    for line in _read(_PROCESS / "cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = PurePosixPath(group)
    for fields in map(str.split, _read(_PROCESS / "mountinfo").splitlines()):
        root, mount, kind = fields[3], Path(fields[4]), fields[fields.index("-") + 1]
        if kind in own and (kind == "cgroup2" or controller in fields[-1].split(",")):
            # A container is shown only its own part of the tree.
            inside = own[kind].relative_to(root) if own[kind].is_relative_to(root) else Path()
            yield from (mount / group for group in (inside, *inside.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
