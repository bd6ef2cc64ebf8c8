"""Tracks which arrays NumPy would hold in the other byte order.

A byte-swapped input is computed with as a native copy. That is right until the order shows, as in a
result's dtype, and then the inputs are left to Python. NumPy's copies, selections and
concatenations keep the order, and its arithmetic does not. So each new storage of such a dtype is
taken to be swapped, unless the call that made it says otherwise.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from qiln.ir import tree
from qiln.trace.core import (
    Array,
    Layouts,
    RunTime,
    Scalar,
    call_checked,
    current,
    implements,
    next_serial,
)
from qiln.trace.values.shared_arrays import INPUTS
from qiln.trace.values.unions import arrays_in

_ARITHMETIC = {"sum", "prod", "mean", "std", "var", "cumsum", "cumprod", "dot", "outer", "norm"}
_ARITHMETIC |= {"min", "max", "reduce", "accumulate", "astype"}


def show_byte_order(value: Any) -> None:
    """The user can see this value's byte order. If it may be swapped, Python gets the inputs."""
    trace = current()
    is_swapped = trace[Layouts].swapped and isinstance(value, Array) and value.storage.is_swapped
    if is_swapped and not (trace.needs_native or trace[Layouts].is_in_numpy):
        trace.fallback.leave_to_python(INPUTS)


def _may_be_swapped(value: Any) -> bool:
    if isinstance(value, Array):
        return value.storage.is_swapped
    return isinstance(value, RunTime) and not isinstance(value, Scalar)


@implements("note the byte order")
def _noting(function: Any, implementation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Calls a NumPy function's rule, and marks the new arrays in its result as NumPy would.

    The rule's own steps need not be NumPy's, so the order does not count as shown inside it.
    """
    layouts, serial = current()[Layouts], next_serial()
    before, layouts.is_in_numpy = layouts.is_in_numpy, True
    try:
        result = call_checked(implementation, args, kwargs)
    finally:
        layouts.is_in_numpy = before
    is_native = isinstance(function, np.ufunc) or function.__name__ in _ARITHMETIC
    keeps = not is_native and any(map(_may_be_swapped, tree.leaves((args, kwargs))))
    for array in arrays_in(result):
        # Only a storage that this call made is marked. One with links may be a view of another.
        if array.storage.serial > serial and not array.storage.links:
            array.storage.is_swapped = keeps and array.dtype in layouts.swapped
    return result
