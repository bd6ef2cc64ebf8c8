import numba

jit = numba.njit
