import numba

jit = numba.njit(parallel=True)
