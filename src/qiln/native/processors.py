"""How many cores this process may keep busy."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

MAX_THREADS = 64
_GROUPS, _OWN_GROUP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def _quotas() -> Iterator[float]:
    """The limits of the container and of the control groups around this process, in cores."""
    folders = [_GROUPS]
    with suppress(OSError, StopIteration):
        own = next(line[4:] for line in _OWN_GROUP.read_text().splitlines() if line[:4] == "0::/")
        folders += [_GROUPS / part for part in (Path(own), *Path(own).parents)]
    for folder in folders:
        with suppress(OSError, ValueError, ZeroDivisionError):
            quota, period = (folder / "cpu.max").read_text().split()
            yield int(quota) / int(period)
    with suppress(OSError, ValueError, ZeroDivisionError):
        quota, period = ((_GROUPS / f"cpu/cpu.cfs_{n}_us").read_text() for n in ("quota", "period"))
        yield int(quota) / int(period)


@cache
def usable_cores() -> int:
    if setting := os.environ.get("QILN_NUM_THREADS"):
        if not setting.isdecimal() or int(setting) < 1:
            raise ValueError(f"QILN_NUM_THREADS must be a positive integer, not {setting!r}")
        return min(int(setting), MAX_THREADS)
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    return min(cores, MAX_THREADS, *(math.ceil(quota) for quota in _quotas() if quota > 0))
