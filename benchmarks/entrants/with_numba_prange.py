"""Loops that are marked `prange` by hand, which is the best that Numba does with `stencil`."""

import inspect

import numba
from entrants.with_numba import compiled_for

jit = numba.njit(parallel=True)


def stencil(u, v, steps):
    rows, columns = u.shape
    for _ in range(steps):
        for i in numba.prange(1, rows - 1):
            for j in range(1, columns - 1):
                v[i, j] = 0.6 * u[i, j] + 0.1 * (
                    u[i + 1, j] + u[i - 1, j] + u[i, j + 1] + u[i, j - 1]
                )
        u, v = v, u
    return u.sum()


def prepare(name):
    return jit({"stencil": stencil}[name])


def program(entry, arguments):
    """The same source, with `prange` in the loops over one variable."""
    if entry.parallel is None:
        return None
    source, loop = inspect.getsource(entry.function), f"for {entry.parallel} in "
    assert f"{loop}range(" in source
    source = source[source.index("\ndef ") :].replace(f"{loop}range(", f"{loop}prange(")
    names = entry.function.__globals__ | {"prange": numba.prange}
    exec(source, names)
    return compiled_for(jit(names[entry.function.__name__]), arguments)
