from collections.abc import Callable
from typing import NamedTuple

from roofline import Work


class Program(NamedTuple):
    """`arguments(n)` makes a call of size `n`, and `work(n)` counts what that must do.

    The function returns all that it computes, and changes only the arguments at the positions in
    `writes`. Numba's user would mark the loops over the variable `parallel` with `prange`.
    """

    function: Callable
    arguments: Callable
    size: int
    work: Callable[[int], Work]
    writes: tuple[int, ...] = ()
    parallel: str | None = None


LOOPS, ARRAYS = {}, {}


def _registering(table):
    def decorator(*fields, **named):
        def register(function):
            table[function.__name__] = Program(function, *fields, **named)
            return function

        return register

    return decorator


loops, arrays = _registering(LOOPS), _registering(ARRAYS)
