"""An entrant has `prepare`, which compiles a workload. `measure.py` shows what else it may."""

import workloads


def prepare(name):
    return getattr(workloads, name)
