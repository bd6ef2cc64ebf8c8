"""How many cores this process may keep busy."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

MAX_THREADS = 64


def _control_groups(process: Path) -> Iterator[Path]:
    """The folders of the process's groups for the CPU, and of the visible groups around them."""
    paths = {}
    for line in os.fsdecode((process / "cgroup").read_bytes()).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in os.fsdecode((process / "mountinfo").read_bytes()).splitlines():
        _, _, _, root, mount, *_, kind, _, options = line.split(" ")
        if kind in paths and (kind == "cgroup2" or "cpu" in options.split(",")):
            # A container may see only a subtree, while its own path starts at the host's root.
            root, mount = (each.replace(r"\040", " ") for each in (root, mount))
            own = paths[kind].relative_to(root) if paths[kind].is_relative_to(root) else Path()
            yield from (mount / part for part in (own, *own.parents))


def quotas(process: Path = Path("/proc/self")) -> Iterator[float]:
    """The limits of those groups in cores, under version 2 or version 1."""
    with suppress(OSError, ValueError):
        for folder in _control_groups(process):
            for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
                with suppress(OSError, ValueError, ZeroDivisionError):
                    quota, period = " ".join((folder / f).read_text() for f in files).split()
                    if int(quota) > 0:
                        yield int(quota) / int(period)


@cache
def usable_cores() -> int:
    if setting := os.environ.get("QILN_NUM_THREADS"):
        if not setting.isdecimal() or int(setting) < 1:
            raise ValueError(f"QILN_NUM_THREADS must be a positive integer, not {setting!r}")
        return min(int(setting), MAX_THREADS)
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    return min(cores, MAX_THREADS, *map(math.ceil, quotas()))


os.register_at_fork(after_in_child=usable_cores.cache_clear)
