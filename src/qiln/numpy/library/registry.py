"""Enters a function of this package in the tracer's table of rules, as the form of NumPy's."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from qiln.numpy.base import as_count
from qiln.trace.core import Function, Unsupported, current, declare, is_number

_COUNTS = {"M", "N", "n", "k", "num", "reps", "repeats", "shift", "pad_width", "minlength", "ddof"}
_COUNTS |= {"shape", "dimensions", "indices_or_sections"}
"""NumPy's names for the parameters that count or place things. They arrive as Python's ints, since
arithmetic on a small or unsigned NumPy integer would wrap."""
_COUNTS_OR_ARRAYS = {"bins", "obj"}


def stands_for(
    *functions: Any,
    first: tuple[Any, ...] = (),
    always: bool = False,
    field: str = "implementation",
) -> Callable[[Function], Function]:
    """As `implements`, for plain Python that is traced like the user's. It goes in this `field`.

    The arguments in `first` go before the caller's, so that one function can stand for several.
    A call is left to NumPy if its arguments do not fit, or if `Unsupported` is raised at once.
    """

    def register(implementation: Function) -> Function:
        def run(*args: Any, **kwargs: Any) -> Any:
            try:
                bound = inspect.signature(implementation).bind(*first, *args, **kwargs)
            except TypeError:
                raise Unsupported from None
            for name, value in bound.arguments.items():
                if name in _COUNTS or (name in _COUNTS_OR_ARRAYS and is_number(value)):
                    bound.arguments[name] = as_count(value)
            return current().upcalls.interpret(implementation, bound.args, bound.kwargs)

        declare(*functions, always=always, **{field: run})
        return implementation

    return register


def may_be_transposed() -> bool:
    """If so, a linear function must take no shortcut that hides its linearity."""
    return current().derivatives.count > 0
