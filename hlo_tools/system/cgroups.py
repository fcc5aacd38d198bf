"""The CPU quota of a Linux process, by which a container limits it without hiding any core."""

from __future__ import annotations

import contextlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def cpu_quota(process: Path) -> float:
    """In cores: the least of the process's cgroup and of all above it. `process` is its folder in /proc."""
    try:
        return min(map(_quota_in, _cpu_folders(process)), default=math.inf)
    except (OSError, ValueError):
        return math.inf


def _cpu_folders(process: Path) -> Iterator[Path]:
    """In v1 each controller has a hierarchy of its own. The one of v2 has no name."""
    rows = (line.split(":", 2) for line in _lines(process / "cgroup"))
    groups = {name: PurePosixPath(path) for _, names, path in rows for name in names.split(",")}
    for line in _lines(process / "mountinfo"):
        mount, _, rest = line.partition(" - ")
        if rest.startswith("cgroup2 "):
            group = groups.get("")
        elif rest.startswith("cgroup ") and "cpu" in rest.split()[-1].split(","):
            group = groups.get("cpu")
        else:
            continue
        root, folder = map(_unescaped, mount.split()[3:5])
        if group and group.is_relative_to(root) and ".." not in group.parts:
            below = group.relative_to(root)
            yield from (Path(folder, x) for x in (below, *below.parents))


def _lines(path: Path) -> list[str]:
    return os.fsdecode(path.read_bytes()).splitlines()


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path)


def _quota_in(folder: Path) -> float:
    """Microseconds of CPU time over those of a period. With no limit, v2 says "max" and v1 says -1."""
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
            if quota > 0 and period > 0:
                return quota / period
    return math.inf
