import numba
import workloads


def prepare(name, **options):
    return numba.njit(getattr(workloads, name), **options)


def warm_up(**options):
    numba.njit(lambda x: x + 1, **options)(workloads.rand(3))
