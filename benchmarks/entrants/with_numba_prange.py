"""`stencil` as loops written by hand, which is the best that Numba does with it."""

import numba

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
