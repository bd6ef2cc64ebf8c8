import numba
from entrants import with_numba

jit = numba.njit(parallel=True)


def kernel(original, arguments):
    from ports.with_numba import SERIAL  # Not at the top, where start-up would pay for it.

    return None if original.__name__ in SERIAL else with_numba.kernel(original, arguments, jit)


def program(entry, arguments):
    from ports.arrays_with_numba import SERIAL

    return None if entry.function.__name__ in SERIAL else with_numba.program(entry, arguments, jit)
