"""Makes a function of this package the implementation of NumPy's."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from qiln.trace.context import current
from qiln.trace.tracers import Function, Unsupported, implements


def stands_for(*functions: Any, always: bool = False) -> Callable[[Function], Function]:
    """Arguments that it lacks, or for which it raises `Unsupported` at once, are left to NumPy."""

    def register(implementation: Function) -> Function:
        def run(*args: Any, **kwargs: Any) -> Any:
            try:
                inspect.signature(implementation).bind(*args, **kwargs)
            except TypeError:
                raise Unsupported from None
            return current().interpret(implementation, args, kwargs)

        implements(*functions, always=always)(run)
        return implementation

    return register


def may_be_transposed() -> bool:
    """If so, a linear function must take no shortcut that hides its linearity."""
    return current().open_derivatives > 0
