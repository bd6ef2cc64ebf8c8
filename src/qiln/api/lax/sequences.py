"""`lax.associative_scan`, which is written with the other loops.

>>> print(qiln.lax.associative_scan(np.maximum, np.array([1, 3, 2, 5])))
[1 3 3 5]
"""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from qiln.api import core
from qiln.api.core import Function, as_arrays, at, rank, type_text, unified
from qiln.api.lax.conditionals import differences, run
from qiln.api.lax.lax_loops import while_loop
from qiln.api.lax.misuse import misuse
from qiln.api.lax.stacking import common_size
from qiln.trace.calls import Direct, aware
from qiln.trace.core import active, integer

_UNEQUAL = "associative_scan got arrays with different sizes along its axis: {0} and {1}"


def _length(arrays: list[Any], axis: int) -> Any:
    if not arrays:
        raise ValueError("associative_scan got no arrays to scan over")
    for array in arrays:
        if not -rank(array) <= axis < rank(array):
            raise ValueError(f"associative_scan cannot scan axis {axis} of {type_text(array)}")
    if active.get() is not None:
        return integer(common_size([array.extents[axis] for array in arrays], _UNEQUAL))
    count, *others = (array.shape[axis] for array in arrays)
    for other in set(others) - {count}:
        raise ValueError(_UNEQUAL.format(count, other))
    return count


@aware
def associative_scan(fn: Function, elems: Any, reverse: bool = False, axis: int = 0) -> Any:
    """The running results of an associative `fn(a, b)` along an axis of a tree of arrays.

    `fn` gets many elements at once, along that axis. With `reverse`, the scan starts at the end.
    """
    if not callable(fn):
        raise TypeError("the function given to associative_scan must be callable")
    elems, axis = as_arrays(unified(elems)), operator.index(axis)
    given = core.values_in(elems, "the elements of associative_scan")
    count, order = _length(given, axis), slice(None, None, -1 if reverse else 1)

    def along(array: Any, key: Any) -> tuple[Any, ...]:
        return *[slice(None)] * (axis % rank(array)), key

    arrays = [run(np.copy, array[along(array, order)]) for array in given]

    def combine(first: Any, distance: Any) -> None:
        """From `first` on, every other multiple of the distance takes in the one before it."""
        places = run(np.arange, first, count, 2 * distance)
        left, right = (
            core.with_values(elems, [array[along(array, key)] for array in arrays])
            for key in (places - distance, places)
        )
        result = as_arrays(run(fn, left, right))
        for path, old, new in differences(right, result):
            rule = "the function of associative_scan must keep the type of its elements"
            misuse(TypeError(f"{rule}, but{at(path)} it takes {old} and gives {new}"))
        parts = [new for _, old, new in core.matched(right, result) if core.is_value(old)]
        for array, part in zip(arrays, parts, strict=True):
            array[along(array, places)] = part

    def up(distance: Any) -> Any:
        combine(2 * distance - 1, distance)
        return 2 * distance

    def down(distance: Any) -> Any:
        combine(3 * distance - 1, distance)
        return distance // 2

    # Brent and Kung's scan, in place. The first sweep completes the results at the powers of two,
    # and the second those between them. Each loops over the levels, so it suits every length.
    top = while_loop(Direct(lambda distance: 3 * distance <= count), Direct(lambda d: 2 * d), 1)
    while_loop(Direct(lambda distance: 2 * distance <= count), Direct(up), 1)
    while_loop(Direct(lambda distance: distance > 0), Direct(down), top // 2)
    return core.with_values(elems, [array[along(array, order)] for array in arrays])
